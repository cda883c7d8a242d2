"""What cannot leave the ranks is used from ordinary cells, through a handle."""

import pytest
from long_runs import eventually

pytestmark = pytest.mark.any_pool

ENGINE = """%%ddp
import threading
class Engine:
    def __init__(self):
        self.lock, self.settings, self.steps = threading.Lock(), {"rate": 1}, 0
        self.weights = torch.ones(1 << 20, device=device)
    def __getitem__(self, key): return {"rank": rank, "lock": self.lock}[key]
    def __del__(self): open(f"freed{rank}", "w").close()
    def total(self, number, scale=1):
        self.steps += 1
        print("adding on", rank)
        dist.all_reduce(found := torch.tensor([number * self.settings["rate"]], device=device))
        return found.item() * scale
    def numbers(self): yield from range(3)
    def fail(self): return 1 / rank
    def hang(self): rank or dist.barrier()
    def wait(self): print("waiting", flush=True); time.sleep(60)
engine = Engine()
"""


@pytest.fixture
def nb(nb, ranks):
    nb.run("engine = 'older'")
    nb.run(ENGINE.replace("%%ddp", f"%%ddp {ranks.flag}"))
    for each in nb.folder.glob("freed*"):
        each.unlink()
    return nb


def test_attributes_items_and_calls_give_values_or_handles(nb, ranks):
    assert nb.run("print(engine.steps, engine['rank'])").text == "0 0\n"
    assert nb.value("repr(engine.lock), repr(engine['lock'])[:22]")[0].startswith(
        f"<lock `engine.lock`, on {ranks.count} "
    )
    cell = nb.run("found = engine.total(2, scale=10)")
    assert nb.value("found") == 20 * ranks.count and cell.lines(1) == ["adding on 1"]
    assert nb.value("list(engine.numbers()), hasattr(engine, 'nothing')") == ([0, 1, 2], False)
    assert "total" in nb.value("dir(engine)") and nb.on_ranks("engine.steps") == [1] * ranks.count
    nb.fails("engine['nothing']", "KeyError")
    assert "Do that in a %%ddp" in nb.fails("torch.save(engine, 'e.pt')", "TypeError").traceback


def test_changes_through_a_handle_reach_every_rank(nb, ranks):
    nb.run("engine.steps = 7; engine.settings['rate'] = 3")
    nb.run("pass")
    assert nb.value("engine.total(1)") == 3 * ranks.count
    assert nb.on_ranks("engine.steps, engine.settings") == [(8, {"rate": 3})] * ranks.count


def test_a_call_has_a_cells_errors_hang_proofs_and_interrupt(nb, ranks):
    assert "rank 0 raised ZeroDivisionError" in nb.fails("engine.fail()", "RankError").traceback
    assert "will never join" in nb.fails("engine.hang()", "HangError").traceback
    cell = nb.wait(nb.start("engine.wait()"), until="waiting")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt"
    assert nb.value("engine.total(1)") == ranks.count


def test_a_handle_passes_back_and_outlasts_its_name(nb, ranks):
    assert nb.value("nb_ddp.run(lambda it: it['rank'], engine)") == list(range(ranks.count))
    nb.run("kept, lock = [engine], engine.lock; del engine; kept[0].steps")
    nb.run("%%ddp\nengine = Engine(); kept[0].steps = 5; is_same = lock is kept[0].lock")
    assert nb.value("kept[0].steps, engine.steps, is_same") == (5, 0, True)


def test_deleting_the_name_frees_the_object_on_every_rank(nb, ranks):
    nb.run("engine.total(1), engine.settings;")
    assert not list(nb.folder.glob("freed*"))
    nb.run("del engine")
    eventually(lambda: len(list(nb.folder.glob("freed*"))) == ranks.count)


def test_a_cell_that_deletes_the_name_ends_its_handle(nb, ranks):
    nb.run("engine.total(1), engine.settings;")
    nb.run("%%ddp\ndel engine")
    assert "engine" not in nb.value("list(globals())")
    eventually(lambda: len(list(nb.folder.glob("freed*"))) == ranks.count)


def test_a_handle_says_when_its_pool_has_gone(nb):
    nb.run("%ddp restart --discard")
    assert nb.value("repr(engine)") == "<Engine `engine`, lost with its pool>"
    for source in "engine.steps", "%%ddp\nengine.steps":
        assert "their pool has ended" in nb.fails(source, "StateError").traceback


def test_a_sharded_model_runs_on_the_ranks_and_is_fetched_only_for_other_uses(nb):
    nb.run("model, x = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 2)), torch.randn(3, 40)")
    nb.run("%config DDP.return_limit = 1000")
    nb.run("""%%ddp
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        fully_shard(model.to(device), mesh=init_device_mesh(device.type, (world_size,)))
        with torch.no_grad(): model[0].weight.mul_(2)
        """)
    cell = nb.run("def score(): return model(x).cpu()\nmodel.eval(); there = score()")
    assert "fetched" not in cell.text
    assert "fetched" in nb.run("model(x).sum().backward()").text
    nb.run("torch.testing.assert_close(score(), there)")


def test_deleting_a_handle_keeps_a_trained_model_that_no_variable_holds(nb):
    nb.run("""%%ddp
        def main():
            net = DDP(nn.Linear(2, 2).to(device))
            net(torch.ones(1, 2, device=device)).sum().backward()
        main()
        """)
    nb.run("del engine")
    assert "the trained model" in nb.run("%ddp pull").text


def test_listing_attributes_does_not_wait_for_a_run_in_the_background(nb):
    nb.run("part = engine.lock")
    nb.run("%%ddp --background\ntime.sleep(600)")
    assert nb.value("dir(part)") == []
    nb.attempt("%ddp cancel")
    assert "acquire" in nb.value("dir(part)")


def test_a_large_model_is_fetched_for_a_call_whose_graph_may_be_needed(nb):
    nb.run("%config DDP.return_limit = 1000")
    nb.run("%%ddp\nmodel = nn.Linear(40, 40)")
    assert "fetched" not in nb.run("with torch.no_grad(): there = model(torch.ones(40))").text
    assert "fetched" in nb.run("here = model(torch.ones(40))").text
    assert nb.value("here.requires_grad and torch.allclose(here, there)")
