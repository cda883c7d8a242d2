"""Each command that a message advises works when it is pasted at that moment."""

import ast
import re
import sys
import time
from pathlib import Path

import pytest
from notebook_driver import survivors

import nb_ddp

COMMAND = re.compile(
    r"`((?:%%?ddp|%config |%env |nb-ddp |import sys; |(?:[\w\0]+ = )?nb_ddp\.\w+\()[^`]*)`"
)
# These need no particular moment, and their messages need a GPU, another host, or a damaged torch.
AT_ANY_TIME = re.compile(
    r"%config DDP\.\w+( = .*)?|%env \S+|%%ddp( --[a-z]+)?"
    r"|%ddp (restart|stop|doctor|ls|logs|off|wait)"
)
# The message explains a spelling, or says what is not exported.
EXAMPLES = {"%ddp", "%ddp on", "%ddp run", "%ddp run --gpus 2 train.py --lr 3", "nb-ddp stop"}
EXAMPLES |= {"%ddp logs 1 --save out.log", "%ddp start --hosts a,b"}
NO_MESSAGE = "compat/patches.py", "model/options.py"
TRAINING = """opt = torch.optim.SGD((net := nn.Linear(1, 1)).parameters())
for count in range({steps}):
    net(torch.ones(1)).backward(); opt.step(); time.sleep(0.02)
"""


def advice_in_source():
    """Each command with the words around it, in which a NUL stands for a value."""
    package = Path(nb_ddp.__file__).parent
    for file in package.rglob("*.py"):
        tree = ast.parse(file.read_text())
        inner = [it.value for it in ast.walk(tree) if isinstance(it, ast.Expr)]
        inner += [
            it for each in ast.walk(tree) if type(each) is ast.JoinedStr for it in each.values
        ]
        skipped = set(map(id, inner))
        for node in () if str(file).endswith(NO_MESSAGE) else ast.walk(tree):
            if id(node) not in skipped and isinstance(node, ast.Constant | ast.JoinedStr):
                parts = (getattr(each, "value", None) for each in getattr(node, "values", [node]))
                words = "".join(it if type(it) is str else "\0" for it in parts)
                for found in COMMAND.finditer(words):
                    yield found[1], words[max(0, found.start() - 15) : found.end() + 15]


class User:
    """Reads what a cell shows, and pastes a command from it."""

    def __init__(self, nb, followed):
        self.nb, self._followed = nb, followed

    def pastes(self, cell, beginning, body=""):
        shown = (each["content"].get("data", {}).get("text/plain", "") for each in cell.messages)
        said = "\n".join([cell.text, cell.traceback, *shown])
        found = [it for it in COMMAND.finditer(said) if it[1].startswith(beginning)]
        assert found, said
        same = (it for it in found if it[1] == found[0][1])
        self._followed += [said[max(0, it.start() - 120) : it.end() + 60] for it in same]
        command = found[0][1].replace("nb-ddp", f"!{Path(sys.executable).with_name('nb-ddp')}")
        return self.nb.run(f"{command}\n{body}")


def test_each_command_is_one_that_exists(nb):
    for command in {it for it, _ in advice_in_source() if it.startswith("%config DDP.")}:
        assert nb.value(f"hasattr(nb_ddp.settings.DDP, {command[12:].split()[0]!r})")
    known = set(re.findall(r"%ddp (\w+)", nb.value("get_ipython().find_line_magic('ddp').__doc__")))
    assert {it.split()[1] for it, _ in advice_in_source() if it.startswith("%ddp ")} <= known


def values_that_differ(user, nb):
    said = nb.run("%%ddp\ntotal = rank + 1")
    assert user.pastes(said, "nb_ddp.gather").result == "[1, 2]"
    nb.run("filled = [None, None]")
    user.pastes(nb.run("%%ddp\nfilled[rank] = rank"), "filled =")
    assert nb.value("filled") == [0, 1]
    said = nb.fails("nb_ddp.merge('total')", "StateError")
    assert user.pastes(said, "nb_ddp.gather").result == "[1, 2]"


def errors(user, nb):
    nb.run("hidden = 5")
    said = nb.fails("%%ddp\nprint(eval('hid' + 'den'))", "RankError")
    user.pastes(said, "%%ddp --in", "seen = eval('hid' + 'den')")
    assert nb.on_ranks("seen") == [5, 5]
    said = nb.fails("%%ddp\nraise [KeyError, ValueError][rank]", "RankError")
    assert "Error" in user.pastes(said, "import sys").result
    said = nb.fails("nb_ddp.map(lambda it: 1 // (3 - it), range(4))", "RankError")
    assert "1" in user.pastes(said, "import sys").result


def what_stayed(user, nb):
    user.pastes(nb.run("%%ddp --no-out\nleft = 3"), "%ddp pull")
    assert nb.value("left") == 3
    nb.run("box = {'inner': [1]}")
    nb.run("%%ddp --no-out\nbox['inner'] = [2]")
    nb.run("box['inner'].append(5)")
    user.pastes(nb.run("%%ddp --no-out\nbox"), "%ddp pull box")
    assert nb.value("box") == {"inner": [2]}
    nb.run("""
        class Trainer: pass
        def train():
            net = DDP(nn.Linear(1, 1)); net(torch.ones(1)).backward()
            torch.optim.SGD(net.parameters()).step()
        trainer = Trainer()
    """)
    assert "trained model" in user.pastes(nb.run("%%ddp\ntrain()"), "%ddp pull").text
    said = nb.run("%%ddp\ntrainer.model = nn.Linear(1, 1); trainer.rest = (it for it in 'a')")
    assert "trainer.model as" in user.pastes(said, "%ddp pull trainer").text
    user.pastes(nb.fails("%ddp stop", "StateError"), "%ddp stop --discard")
    assert "No pool" in nb.run("%ddp status").text


def a_torn_step(user, nb):
    nb.run("""
        model = nn.Linear(1, 1)
        class Tearing(torch.optim.SGD):
            def step(self):
                model.weight.data.fill_(7); print("under way"); time.sleep(600)
        opt = Tearing(model.parameters())
    """)

    def tear():
        cell = nb.start("%%ddp\nDDP(model)(torch.ones(1)).backward(); opt.step()")
        nb.wait(nb.wait(cell, until="[rank 0] under way"), until="[rank 1] under way")
        return cell

    def stopped():
        cell = tear()
        nb.interrupt()
        return nb.wait(cell)

    def with_a_dead_rank():
        pid = nb.on_ranks("os.getpid()")[1]
        cell = tear()
        nb.descendants()[[it.pid for it in nb.descendants()].index(pid)].kill()
        return nb.wait(cell)

    for provoke in stopped, lambda: stopped() and nb.run("model"), with_a_dead_rank:
        nb.run("model.weight.data.fill_(1);")
        user.pastes(provoke(), "%ddp pull")
        assert nb.value("model.weight.item()") == 7


def a_long_log(user, nb):
    said = nb.run("%%ddp\nfor at in range(30_000): print(f'line {at:20}')")
    said = user.pastes(said, "%ddp logs")
    hidden = re.search(r"([\d,]+) lines not shown above.*\nline +(\d+)\n", said.text)
    user.pastes(said, "%ddp logs 0 --save")
    lines = (nb.folder / "rank0.log").read_text().splitlines()
    assert lines[int(hidden[1].replace(",", ""))].split() == ["line", hidden[2]]


def the_background(user, nb):
    nb.run(f"%%ddp --background\n{TRAINING.format(steps=10**6)}")
    cell = nb.wait(nb.start("count"), until="After an interrupt")
    nb.interrupt()
    assert user.pastes(nb.wait(cell), "nb_ddp.peek").result.isdigit()
    assert "stopped" in user.pastes(cell, "%ddp cancel").text


def detached_runs(user, nb, make):
    def abandoned(source, before=""):
        (other := make()).run(before)
        other.run(f"%%ddp --cpus 2 --detach\n{source}")
        other.kill()
        return newest()

    def newest():
        return re.findall(r"(?m)^(\w{6}) ", nb.run("%ddp ls").text)[-1]

    name = abandoned("time.sleep(600)")
    user.pastes(nb.fails(f"%ddp rm {name}", "UsageError"), "nb-ddp stop")
    assert "Deleted" in nb.run(f"%ddp rm {name}").text
    name = abandoned("found = 4")
    user.pastes(nb.fails("%ddp attach", "UsageError"), "%ddp attach")
    assert nb.value("found") == 4
    other = make()
    other.run("%%ddp --cpus 2 --detach --out first\ntime.sleep(2); first, second = 1, 2")
    other.kill()
    said = user.pastes(make().run("%reload_ext nb_ddp\n%ddp ls"), "%ddp attach")
    user.pastes(said, "%ddp pull")
    assert nb.value("first, second") == (1, 2)

    (nb.folder / "shapes.py").write_text("class Square: pass")
    before = f"import sys; sys.path.append({str(nb.folder)!r}); import shapes"
    name = abandoned("square = shapes.Square()", before)
    (nb.folder / "shapes.py").rename(nb.folder / "moved.py")
    said = nb.fails(f"%ddp attach {name}", "StateError")
    (nb.folder / "moved.py").rename(nb.folder / "shapes.py")
    nb.run("import importlib; importlib.invalidate_caches()")
    user.pastes(said, "%ddp attach")
    assert nb.value("type(square).__name__") == "Square"

    (other := make()).run("%%ddp --cpus 2 --detach\nprint('last words'); time.sleep(600)")
    time.sleep(3)
    processes = [other.process, *other.descendants()]
    for each in processes:
        each.kill()
    assert not survivors(processes, within=10)
    assert (
        "last words"
        in user.pastes(nb.fails(f"%ddp attach {newest()}", "StateError"), "nb-ddp").text
    )


def checkpoints(user, nb):
    dying = "    if count == 100 and rank and os.path.exists('doom'): os.remove('doom'); os.abort()"
    source = f"%%ddp\n{TRAINING.format(steps=110)}{dying}"
    nb.run("%config DDP.checkpoint_every = 0.1")
    askings = "%ddp ls", "%ddp resume none"
    for ask in lambda it: it, *(lambda _, it=each: nb.attempt(it) for each in askings):
        (nb.folder / "doom").touch()
        said = ask(nb.fails(source, "RankError"))
        assert "Going on from step" in user.pastes(said, "%ddp resume").text
        assert nb.value("count") == 109


MOMENTS = (
    values_that_differ,
    errors,
    a_torn_step,
    a_long_log,
    the_background,
    checkpoints,
    what_stayed,
)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.feature("map", "checkpoint")
def test_each_piece_of_advice_works_when_it_is_pasted(new_notebook, tmp_path):
    def make():
        return new_notebook(env={"NB_DDP_RUNS": str(tmp_path)})

    follow_all_advice(make(), make)


def follow_all_advice(nb, make):
    """`make` gives another kernel, with the same folder of runs."""
    user = User(nb, followed := [])
    for moment in MOMENTS:
        nb.run("%ddp restart --cpus 2 --discard")
        moment(user, nb)
    detached_runs(user, nb, make)
    untried = []
    for command, words in advice_in_source():
        pattern = re.compile(".*".join(map(re.escape, words.split("\0"))), re.DOTALL)
        is_tried = any(map(pattern.search, followed))
        untried += [words] * (
            not (is_tried or AT_ANY_TIME.fullmatch(command) or command in EXAMPLES)
        )
    assert not untried, untried
