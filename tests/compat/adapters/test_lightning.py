import pytest
from steps import assert_in_step, interrupt, set_up, trains

pytestmark = [pytest.mark.any_pool, pytest.mark.slow_on_gpus]
FIT = """%%ddp
trainer = L.Trainer(max_epochs=1, {}, **quiet)
trainer.fit(model, DataLoader(data, batch_size=4))
"""


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
@pytest.mark.parametrize(
    "settings", ["num_nodes=1", "strategy='ddp_notebook', devices=-1", "accelerator='gpu'"]
)
@pytest.mark.slow("strategy")
def test_a_trainer_takes_the_pool(nb, ranks, package, settings):
    set_up(nb, package)
    cell = trains(nb, FIT.format(settings))
    seen = nb.on_ranks("trainer.world_size, trainer.global_step, trainer.strategy.root_device.type")
    assert seen == [(ranks.count, 8 // ranks.count, ranks.device_type)] * ranks.count
    is_rehearsal = "gpu" in settings and ranks.kind == "cpu"
    assert ("runs on this pool's 2 CPU ranks" in cell.text) == is_rehearsal
    assert "stayed on the ranks" not in cell.text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("L.Trainer(devices=1)", "devices=1, but the pool has {pool}"),
        ("L.Fabric(devices=[0, 1, 2])", "devices=[0, 1, 2], but the pool has {pool}"),
        ("L.Trainer(num_nodes=2)", "num_nodes=2"),
        ("L.Trainer(strategy=L.pytorch.strategies.SingleDeviceStrategy())", "a separate copy"),
        ("L.Fabric(strategy=L.fabric.strategies.SingleDeviceStrategy())", "a separate copy"),
    ],
)
def test_unrelated_copies_are_refused(nb, ranks, source, words):
    words = words.format(pool="2 CPU ranks" if ranks.kind == "cpu" else f"{ranks.count} ranks")
    assert words in nb.fails(f"%%ddp\nimport lightning as L\n{source}", "RankError").traceback


def test_validate_checkpoint_and_resume(nb):
    set_up(nb, "lightning")
    nb.run("import copy; straight = copy.deepcopy(model); loader = DataLoader(data, batch_size=4)")
    nb.run("saver = L.pytorch.callbacks.ModelCheckpoint('resume', monitor='val_loss')")
    nb.run("""
        %%ddp
        L.Trainer(max_epochs=3, **quiet).fit(straight, loader)
        trainer = L.Trainer(max_epochs=1, callbacks=[saver], default_root_dir="resume")
        trainer.fit(model, loader, loader)
    """)
    nb.run("loaded = Net.load_from_checkpoint(saver.best_model_path, map_location='cpu')")
    assert nb.value("same(weights(loaded), weights(model))")
    nb.run("%%ddp\nscores = trainer.validate(model, loader)")
    assert nb.value("scores[0]['val_loss']") == pytest.approx(nb.value("mse(model(x), y).item()"))
    nb.run("""
        %%ddp
        model = Net()
        L.Trainer(max_epochs=3, **quiet).fit(model, loader, ckpt_path=saver.best_model_path)
    """)
    assert nb.value("same(weights(model), weights(straight))")


def test_a_kept_trainer_fits_on_with_the_kernels_changes(nb):
    trains(nb, set_up(nb, "lightning"))
    nb.run("model.layers[0].requires_grad_(False); frozen = weights(model.layers[0])")
    trains(nb, "%%ddp\ntrainer.fit_loop.max_epochs += 1\ntrainer.fit(model, DataLoader(data))")
    assert nb.value("same(frozen, weights(model.layers[0]))")


def test_a_strategy_a_bar_and_loggers_from_the_kernel_serve_every_run(nb, tmp_path):
    set_up(nb, "lightning")
    nb.run(f"""
        from lightning.pytorch import callbacks, loggers, strategies
        logger = [loggers.TensorBoardLogger("{tmp_path}"), loggers.CSVLogger("{tmp_path}", "csv")]
        quiet = dict(
            strategy=strategies.DDPStrategy(), callbacks=callbacks.TQDMProgressBar(), logger=logger
        )
    """)
    for _ in range(2):
        assert "stayed on the ranks" not in trains(nb, FIT.format("num_nodes=1")).text
    assert list(tmp_path.glob("lightning_logs/version_0/events.*"))


def test_only_rank_0_draws_a_bar(nb):
    set_up(nb, "lightning")
    nb.run("quiet['enable_progress_bar'] = True")
    cell = nb.run(FIT.format("num_nodes=1"))
    assert any("Epoch 0" in line for line in cell.lines(0))
    assert not any("Epoch" in line for line in cell.lines(1))


def test_it_fits_again_after_an_error_and_after_an_interrupt(nb):
    cell = set_up(nb, "lightning")
    nb.run("""
        class Trouble(L.Callback):
            def on_before_backward(self, trainer, module, loss):
                if trainer.global_step == 1 and trainer.global_rank == 1:
                    act()
    """)
    troubled = FIT.format("callbacks=[Trouble()]")
    nb.run("def act(): raise KeyError('label')")
    assert "rank 1 raised KeyError" in nb.fails(troubled, "RankError").traceback
    trains(nb, cell)
    nb.run("def act(): print('under way'); time.sleep(600)")
    for _ in range(2):  # Lightning ignores interrupts after the first
        interrupt(nb, troubled)
    trains(nb, cell)
    assert nb.value("'forward' not in vars(model)")


def test_an_interrupt_of_healthy_training_leaves_a_whole_step(nb):
    cell = set_up(nb, "lightning")
    nb.run("""
        import copy
        twin, loader = copy.deepcopy(model), DataLoader(data, batch_size=4)
        class Announce(L.Callback):
            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step == 5: print("under way")
    """)
    fit = "%%ddp\ntrainer = L.Trainer({}, **quiet)\ntrainer.fit({}, loader)"
    interrupt(nb, fit.format("max_epochs=-1, callbacks=[Announce()]", "model"))
    assert_in_step(nb)
    (steps,) = set(nb.on_ranks("int(trainer.optimizers[0].state[model.layers[0].bias]['step'])"))
    nb.run(fit.format(f"max_steps={steps}", "twin"))
    assert steps >= 5 and nb.value("same(weights(model), weights(twin))")
    trains(nb, cell)


def test_a_smoke_tested_module_travels_and_so_does_its_trainer(nb):
    set_up(nb, "lightning")
    nb.run("""
        import torchmetrics
        class Measured(Net):
            def __init__(self):
                super().__init__()
                self.error = torchmetrics.MeanAbsoluteError()
            def on_train_batch_end(self, output, batch, index):
                self.error(self(batch[0]), batch[1])
                self.log("error", self.error, on_epoch=True)
        class Data(L.LightningDataModule):
            def train_dataloader(self):
                return DataLoader(data, batch_size=4)
        model, module = Measured(), Data()
        trainer = L.Trainer(max_steps=1, accelerator="cpu", **quiet)
        trainer.fit(model, module)
    """)
    nb.run("trainer.fit_loop.epoch_loop.max_steps = trainer.fit_loop.max_epochs = 3")
    assert "4 on each of" in trains(nb, "%%ddp\ntrainer.fit(model, module)").text
    assert nb.value("trainer.global_step") == 3
    for _ in range(2):
        cell = trains(nb, "%%ddp\nL.Trainer(max_epochs=1, **quiet).fit(model, module)")
        assert "stayed on the ranks" not in cell.text


def test_predict_from_an_ordinary_cell_gives_all_rows_in_order(nb):
    set_up(nb, "lightning")
    nb.run("""
        class Echo(L.LightningModule):
            def predict_step(self, batch): return {"n": batch, "pair": (batch * 2, batch.tolist())}
        rows = DataLoader(range(11), 4)
        expected = repr(L.Trainer(accelerator="cpu", **quiet).predict(Echo(), rows))
    """)
    nb.run("%%ddp\ntrainer = L.Trainer(**quiet)")
    assert nb.value("repr(trainer.predict(Echo(), rows))") == nb.value("expected")


def test_fabric_leaves_plain_objects_and_works_after_an_error(nb, ranks):
    cell = set_up(nb, "fabric")
    trains(nb, cell)
    assert nb.value("type(opt).__name__, len(opt.state), len(loader)") == ("Adam", 4, 8)
    failing = "%%ddp\nloss = loss_on(model, 0, 1); 1 / (1 - rank); fabric.backward(loss)"
    nb.fails(failing, "RankError")
    trains(nb, "%%ddp\nfabric.backward(loss_on(model, rank, world_size)); opt.step()")
    trains(nb, cell)
    assert nb.on_ranks("len(loader)") == [8 // ranks.count] * ranks.count
