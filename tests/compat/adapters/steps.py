"""What the framework tests do again and again."""

from recipes import RECIPES

HELPERS = """
def weights(model):
    return [each.detach().cpu().clone() for each in model.parameters()]
def same(first, second):
    return len(first) == len(second) > 0 and all(map(torch.equal, first, second))
"""


def set_up(nb, name):
    """Runs a recipe's kernel part, and returns its cell."""
    nb.run(RECIPES[name].setup)
    return f"%%ddp\n{RECIPES[name].cell}"


def trains(nb, cell):
    """Runs a cell that must change the kernel's `model`, and leave it equal to every rank's."""
    nb.run("before = weights(model)")
    ran = nb.run(cell)
    assert ran.warnings == [], ran.warnings
    assert not nb.value("same(before, weights(model))")
    assert_in_step(nb)
    return ran


def assert_in_step(nb):
    values = "[getattr(p, 'full_tensor', p.detach)().tolist() for p in model.parameters()]"
    digest = f"hash(tuple(torch.cat([torch.tensor(v).flatten() for v in {values}]).tolist()))"
    theirs = nb.on_ranks(digest)
    assert len(theirs) > 1 and set(theirs) == {nb.value(digest)}


def interrupt(nb, cell):
    """Stops a cell once it has printed "under way"."""
    running = nb.wait(nb.start(cell), until="under way")
    nb.interrupt()
    nb.wait(running)
    assert running.error == "KeyboardInterrupt", running.text + running.traceback
    assert "the pool is ready" in running.traceback
    return running
