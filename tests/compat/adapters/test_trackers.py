def test_the_kernel_reads_rank_0s_tensorboard_events_between_cells(nb, tmp_path):
    first = nb.run(f"""
        %%ddp
        from torch.utils.tensorboard import SummaryWriter
        if rank == 0:
            writer = SummaryWriter("{tmp_path}")
            writer.add_scalar("loss", 2.0, 0)
    """)
    assert "stayed on the ranks" not in first.text
    nb.run("%%ddp\nif rank == 0: writer.add_scalar('loss', 1.0, 1)")
    nb.run("from tensorboard.backend.event_processing.event_accumulator import EventAccumulator")
    events = f"EventAccumulator('{tmp_path}').Reload().Scalars('loss')"
    assert nb.value(f"[event.value for event in {events}]") == [2, 1]
    nb.run("%%ddp\nif rank == 0: writer.close()")


def test_an_offline_wandb_run_on_rank_0_spans_cells(nb, tmp_path):
    for _ in range(2):
        first = nb.run(f"""
            %%ddp
            import wandb
            if rank == 0:
                run = wandb.init(mode="offline", dir="{tmp_path}")
                run.log({{"first cell": 2.0}})
        """)
        assert "stayed on the ranks" not in first.text
        nb.run("%%ddp\nif rank == 0: wandb.log({'second cell': 1.0}); run.finish()")
    logs = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert [b"first cell" in log and b"second cell" in log for log in logs] == [True, True]
    assert nb.value("'WANDB_SERVICE' not in os.environ")
