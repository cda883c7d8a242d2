import pytest
from recipes import DATA
from steps import HELPERS, assert_in_step, interrupt, set_up, trains

STEP = "%%ddp\nstep()"
ROWS = {2: [3, 2], 4: [2, 2, 1, 0]}  # of the first layer, by the number of ranks


@pytest.mark.any_pool
def test_f4_the_kernel_has_every_row_and_the_ranks_keep_shards(nb, ranks):
    trains(nb, set_up(nb, "fsdp"))
    assert nb.value("[tuple(p.shape) for p in model.parameters()]") == [(5, 3), (5,), (1, 5), (1,)]
    assert nb.on_ranks("len(model[0].weight.to_local())") == ROWS[ranks.count]
    assert set(nb.on_ranks("model[0].weight.device.type")) == {ranks.device_type}
    nb.run("%%ddp\nwith torch.no_grad(): out = model(x.to(device)).cpu()")
    assert nb.value("torch.allclose(model(x), out)")
    moment = "opt.state[model[0].weight]['exp_avg']"
    assert nb.on_ranks(f"{moment}.full_tensor().tolist()")[0] == nb.value(f"{moment}.tolist()")
    assert "back" not in nb.run("%%ddp\nmodel.training").text
    trains(nb, STEP)


@pytest.mark.any_pool
def test_a_change_to_another_ranks_shard_alone_comes_back(nb, ranks):
    nb.run(set_up(nb, "fsdp"))
    nb.run("%%ddp\nif rank == 1: model[0].bias.to_local().detach().fill_(7)")
    owners = [rank for rank, rows in enumerate(ROWS[ranks.count]) for _ in range(rows)]
    assert nb.value("(model[0].bias == 7).tolist()") == [rank == 1 for rank in owners]


@pytest.mark.parametrize("name", ["fsdp", "tensor_parallel"])
@pytest.mark.any_pool
def test_the_kernels_changes_reach_the_shards(nb, name):
    nb.run(set_up(nb, name))
    for change in (
        "for p in model.parameters(): p.data.normal_()",
        "model[0].weight.data = torch.randn_like(model[0].weight)",
        "model(x).sum().backward(); opt.step()",
    ):
        nb.run(f"{change}\nmeant = weights(model)")
        assert_in_step(nb)
        assert nb.value("same(meant, weights(model))")
        trains(nb, STEP)
    nb.run("calls = []; model.register_forward_pre_hook(lambda *_: calls.append(1), prepend=True)")
    trains(nb, STEP)
    assert nb.value("calls") == [1]


@pytest.mark.any_pool
def test_a_cell_that_undoes_the_kernels_change_comes_back(nb):
    nb.run(set_up(nb, "fsdp"))
    nb.run("%%ddp\nsaved = model[0].bias.detach().clone()")
    nb.run("model[0].bias.data.zero_();")
    nb.run("%%ddp\nwith torch.no_grad(): model[0].bias.copy_(saved)")
    assert nb.value("torch.equal(model[0].bias, saved) and bool(saved.all())")


@pytest.mark.any_pool
def test_the_size_limit_counts_the_whole_and_it_is_fetched_when_read(nb, ranks):
    nb.run("%config DDP.return_limit = 200_000")
    cell = nb.run("""
        %%ddp
        from torch.distributed.fsdp import fully_shard
        with torch.device("meta"):
            model = fully_shard(nn.Linear(256, 256))
        model.to_empty(device=device)
        for each in model.parameters(): each.to_local().detach().fill_(rank)
    """)
    assert "stayed on the ranks: model" in cell.text
    assert "fetched from rank 0: model" in nb.run("rows = model.weight.mean(1).tolist()").text
    assert nb.value("rows") == [row * ranks.count // 256 for row in range(256)]


def test_what_cannot_be_joined_is_named_and_stays(nb):
    cell = nb.run("""
        %%ddp
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
        def spread(placement):
            mesh = init_device_mesh("cpu", (2,))
            return DTensor.from_local(torch.full((2, 1), rank + 1.0), mesh, [placement])
        partial, columns, lonely = spread(Partial()), spread(Shard(1)), spread(Shard(0))
        everywhere = columns.redistribute(placements=[Replicate()]) + 0
        if rank == 1: del lonely
        in_flight = partial.redistribute(placements=[Replicate()], async_op=True).to_local()
    """)
    assert nb.value("columns.tolist(), everywhere.tolist()") == ([[1, 2], [1, 2]],) * 2
    assert "partial sum" in cell.text and "has only its own shard" in cell.text
    assert nb.value("{type(it).__name__ for it in (partial, lonely, in_flight)}") == {"Handle"}
    assert nb.value("partial.full_tensor().tolist(), lonely.ndim") == ([[3], [3]], 2)
    assert "has only its own shard" in nb.fails("nb_ddp.gather('columns')", "StateError").traceback


@pytest.mark.parametrize("name", ["fsdp", "tensor_parallel", "zero", "subgroup"])
@pytest.mark.any_pool
@pytest.mark.slow_on_gpus("subgroup", "tensor", "zero")
def test_a_stop_half_way_through_a_step_leaves_no_trace(nb, name):
    cell = set_up(nb, name)
    nb.run(cell)
    nb.run(STEP)
    nb.run("expected = weights(model); del model")
    nb.run(set_up(nb, name))
    stop = """%%ddp
def stop(*_):
    if rank == 1: {}
hook = model[1].register_{}_hook(stop)
try: step()
finally: hook.remove()
"""
    failed = nb.fails(stop.format("1 / 0", "forward"), "RankError")
    assert "Every variable is still there" in failed.traceback, failed.text + failed.traceback
    interrupt(nb, stop.format("print('under way'); time.sleep(600)", "forward"))
    if name != "tensor_parallel":  # its backward pass does not communicate, so rank 0 would step
        nb.fails(stop.format("1 / 0", "full_backward_pre"), "RankError")
    trains(nb, STEP)
    assert nb.value("same(expected, weights(model))")


@pytest.mark.any_pool
def test_sharding_again_with_other_options_is_refused(nb):
    nb.run(set_up(nb, "fsdp"))
    refusal = nb.fails("%%ddp\nfully_shard(model, reshard_after_forward=False)", "RankError")
    assert "sharded already" in refusal.traceback and "--fresh" in refusal.traceback


def test_a_change_that_the_shards_cannot_take_works_in_a_fresh_pool(nb):
    nb.run(set_up(nb, "fsdp")), nb.run("model.double();")
    assert "use `--fresh`" in nb.fails("%%ddp\nmodel", "StateError").traceback
    assert "float64" in nb.run("%%ddp --fresh\nprint(model[0].weight.dtype)").text


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_model_under_the_first_fsdp_comes_back_whole_and_is_wrapped_again(nb, use_orig_params):
    set_up(nb, "fsdp")
    nb.run("import copy; twin = copy.deepcopy(model)")
    step = (
        "net(x[{}]).mean().backward(); torch.optim.SGD(net.parameters(), 1).step(); net.zero_grad()"
    )
    wrap = f"""
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
policy = ModuleWrapPolicy([nn.Linear])
net = FSDP(model, auto_wrap_policy=policy, device_id=device, use_orig_params={use_orig_params})"""
    for first in wrap, "", wrap, "net = DDP(model)":
        assert nb.run(f"%%ddp\n{first}\n{step.format('rank::2')}").warnings == []
        nb.run(step.format(":").replace("net", "twin"))
        nb.run("torch.testing.assert_close(model.state_dict(), twin.state_dict())")
        assert nb.value("vars(model[0]).keys() == vars(twin[0]).keys()")
        nb.run("for each in model, twin: each[0].weight.data.mul_(0.5)")
        nb.run("for each in model, twin: each[2].weight.data = each[2].weight.data + 1")


@pytest.mark.slow
def test_fsdp2_over_tensor_parallel_and_over_replicas(new_notebook):
    nb = new_notebook()
    nb.run(HELPERS)
    nb.run(DATA + "    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))")
    nb.run("import copy; hybrid, alone = copy.deepcopy(model), copy.deepcopy(model)")
    nb.run("def step(m): mse(m(x), y).backward(); torch.optim.SGD(m.parameters(), 0.1).step()")
    nb.run("""
        %%ddp --cpus 4
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tensor"], plan)
        step(fully_shard(model, mesh=mesh["data"]))
        step(fully_shard(hybrid, mesh=mesh))
    """)
    nb.run("step(alone); torch.testing.assert_close(weights(hybrid), weights(alone))")
    nb.run("torch.testing.assert_close(weights(model), weights(alone))")


@pytest.mark.any_pool
def test_zero_keeps_its_state_on_the_ranks(nb):
    assert "stayed on the ranks" not in trains(nb, set_up(nb, "zero")).text
    assert sum(nb.on_ranks("len(opt.optim.state)")) == 4
    assert "each rank holds a part of its state" in nb.run("opt").result


@pytest.mark.any_pool
def test_distributed_checkpoint(nb, tmp_path):
    nb.run(set_up(nb, "fsdp"))
    nb.run(f"""
        %%ddp
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        state = dict(zip(("model", "optim"), get_state_dict(model, opt)))
        dcp.save(state, checkpoint_id="{tmp_path}")
        step()
    """)
    nb.run("expected = weights(model)")
    trains(nb, STEP)
    cell = f"""
        %%ddp
        dcp.load(state, checkpoint_id="{tmp_path}")
        set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["optim"])
        step()
    """
    trains(nb, cell)
    assert nb.value("same(expected, weights(model))")


@pytest.mark.slow
def test_when_a_rank_dies_the_kernel_keeps_its_last_whole_model(new_notebook):
    nb = new_notebook()
    nb.run(HELPERS + "%ddp start --cpus 2")
    cell = set_up(nb, "fsdp")
    nb.run(cell)
    nb.run("last = weights(model)")
    death = nb.fails("%%ddp\nstep(); dist.barrier()\nif rank == 1: os._exit(3)", "RankError")
    assert "Also lost: the newest model" in death.traceback
    assert nb.value("same(last, weights(model))")
    trains(nb, cell)
