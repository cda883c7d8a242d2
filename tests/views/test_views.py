"""What a real kernel sends to a front end for a %%ddp cell."""

import contextlib
import queue
import re
import sys
import time

import pytest
from notebook_driver import DEADLINE, PRELUDE, Notebook
from saved_output import outputs, saved

WIDGET = "application/vnd.jupyter.widget-view+json"
GATE = "while not os.path.exists('gate'): time.sleep(0.02)\n"


@pytest.fixture(scope="module", params=["newest", "colab", "ipykernel6"])
def kernel(request, tmp_path_factory):
    is_own = request.param == "newest"
    python = sys.executable if is_own else request.getfixturevalue("hosted_python")(request.param)
    prelude = PRELUDE + "%ddp start --cpus 2"
    notebook = Notebook(tmp_path_factory.mktemp("views"), None, prelude, python, front_end=True)
    try:
        notebook.run("%%ddp\npass")  # a kernel's first may have notices
        assert notebook.value("__import__('ipykernel').version_info[0]") == (7 if is_own else 6)
        yield notebook
    finally:
        notebook.close()


@pytest.fixture
def nb(kernel):
    kernel.front_end = True
    kernel.run("%ddp start --cpus 2")
    (kernel.folder / "gate").unlink(missing_ok=True)
    return kernel


def until(nb, cell, find):
    """Reads the kernel's messages until `find` makes something of one."""
    end = time.monotonic() + DEADLINE
    while time.monotonic() < end:
        with contextlib.suppress(queue.Empty):
            message = nb.client.get_iopub_msg(timeout=0.2)
            if cell:
                nb._take(cell, message)
            if found := find(message["content"].get("data", {})):
                return found
    raise AssertionError("the message never came")


def widget_says(nb, cell, name, words):
    return until(nb, cell, lambda d: words in str(s := d.get("state", {}).get(name)) and s)


def answer(nb, text):
    request = nb.client.get_stdin_msg(timeout=DEADLINE)["content"]
    if text is not None:
        nb.client.input(text)
    return request


def test_a_widget_shows_the_run_and_gives_way_to_html(nb):
    cell = nb.start(
        f"%%ddp\nprint('same')\nprint('mine', rank)\nif rank == 0:\n  {GATE}dist.barrier()"
    )
    widget_says(nb, cell, "status", "rank 1  waits for rank 0 in barrier")
    widget, so_far = outputs(cell)
    assert WIDGET in widget and "not finished at" in so_far["text/html"]
    (nb.folder / "gate").touch()
    html, lines = saved(nb.wait(cell))
    assert lines[0] == "[ranks 0-1] same"
    assert sorted(lines[1:3]) == ["[rank 0] mine 0", "[rank 1] mine 1"]
    assert "<script" not in html and "<style" not in html


def test_a_silent_cell_takes_one_line(nb):
    html, lines = saved(nb.run("%%ddp\nquiet = 1"))
    assert len(lines) == 1 and "2 CPU ranks (gloo)" in lines[0] and "back: quiet" in lines[0]
    assert "<pre" not in html and "<details" not in html


def test_the_failing_rank_is_in_front(nb):
    cell = nb.fails("%%ddp\nprint('from', rank)\ndist.barrier()\nif rank: 1 / 0", "RankError")
    html, lines = saved(cell)
    front = html.partition("<details")[0]
    assert "from 1" in front and "from 0" not in front and "from 0" in html
    assert "rank 1 failed" in lines[-1]


def test_what_ranks_print_stays_text(nb):
    source = "%%ddp\nprint('\\x1b[31m<script>alert(1)</script>')\nos.write(1, b'\\xff\\xfe!\\n');"
    html, lines = saved(nb.run(source))
    assert '<span style="color:#e5484d">&lt;script&gt;alert(1)&lt;/script&gt;</span>' in html
    assert "<script" not in html and "[ranks 0-1] ��!" in lines


def test_displays_keep_their_place_among_the_lines(nb):
    nb.run("from IPython.display import HTML, clear_output, display as show")
    source = """
        %%ddp --ranks 1
        import pandas, matplotlib.pyplot as plt
        print("gone"); show(HTML("<i>gone</i>")); clear_output(wait=True)
        print("one"); display(pandas.DataFrame({"column": [7]})); print("two")
        handle = show(HTML("<b>old</b>"), display_id=True)
        plt.plot([1, 2]); plt.show(); print("three")
        handle.update(HTML("<b>new</b>"))
        plt.plot([3, 1]);
        """
    html, _ = saved(nb.run(source))
    order = re.findall(r">(gone|one|column|two|old|new|three)<|(image/png)", html)
    assert ["".join(each) for each in order] == [
        *("one", "column", "two", "new", "image/png", "three", "image/png")
    ]
    nb.front_end = False
    cell = nb.run(source)
    kinds = [max(each, key=lambda kind: kind != "text/plain") for each in outputs(cell)]
    assert [k for k in kinds if k != "text/plain"] == ["text/html"] * 2 + ["image/png"] * 2
    assert cell.lines(1)[-3:] == ["one", "two", "three"]


def test_logged_numbers_are_charted_live_and_kept(nb):
    loop = "for i in range(3): nb_ddp.log(loss=torch.tensor(i + rank * 10.0, requires_grad=True))"
    cell = nb.start(f"%%ddp\n{loop}\n{GATE}nb_ddp.log(step=2, accuracy=0.5)")
    widget_says(nb, cell, "charts", "Chart of loss 7")
    (nb.folder / "gate").touch()
    assert "Chart of accuracy 0.5" in saved(nb.wait(cell))[0]
    nb.run("%%ddp\npass")
    history = nb.value("nb_ddp.history()")
    assert [row["loss"] for row in history] == [0, 10, 1, 11, 2, 12]
    assert history[-1] == {"step": 2, "rank": 1, "loss": 12.0, "accuracy": 0.5}
    error = nb.fails("%%ddp\nnb_ddp.log(loss=torch.ones(2))", "RankError")
    assert "takes one number as `loss`" in error.traceback


def test_input_prompts_in_the_notebook_and_is_no_hang(nb):
    source = "if rank: print(input('name? '), len(__import__('getpass').getpass()))\ndist.barrier()"
    cell = nb.start(f"%%ddp\n{source}")
    assert answer(nb, "Ada") == {"prompt": "[rank 1] name? ", "password": False}
    assert answer(nb, "secret") == {"prompt": "[rank 1] Password: ", "password": True}
    assert "[rank 1] Ada 6" in saved(nb.wait(cell))[1] and cell.error is None
    nb.front_end = False
    assert "EOFError" in nb.fails(f"%%ddp\n{source}", "RankError").traceback


def test_breakpoints_on_two_ranks_take_turns(nb):
    cell = nb.start("%%ddp\nmine = 40 + rank\nbreakpoint()\ndist.barrier()")
    visits = {"[rank 0] (Pdb) ": ["c", "p mine"], "[rank 1] (Pdb) ": ["c", "p mine"]}
    for _ in range(4):
        nb.client.input(visits[answer(nb, None)["prompt"]].pop())
    nb.wait(cell)
    assert cell.error is None and "40" in cell.lines(0) and "41" in cell.lines(1)
    # Since Python 3.13, pdb stops at the call itself.
    assert (
        f"-> {'breakpoint()' if sys.version_info >= (3, 13) else 'dist.barrier()'}" in cell.lines(1)
    )


@pytest.mark.parametrize(
    "call", ["pdb.set_trace()", "__import__('IPython.core.debugger').core.debugger.set_trace()"]
)
def test_a_debugger_answers_before_its_next_prompt_and_quits_quietly(nb, call):
    cell = nb.start(f"%%ddp\nimport pdb\nif rank: {call}\nstayed = 1\ndist.barrier()")
    answer(nb, "p 6 * 7")
    nb.wait(cell, until="[rank 1] 42")
    answer(nb, "q")
    assert nb.wait(cell).error == "BdbQuit" and "bdb.py" not in cell.traceback
    assert "quit in the debugger on rank 1" in saved(cell)[0] and "failed" not in saved(cell)[0]
    assert nb.on_ranks("rank") == [0, 1]


@pytest.mark.parametrize("call", ["input()", "breakpoint()"])
def test_an_interrupt_ends_a_prompt(nb, call):
    pids = nb.on_ranks("os.getpid()")
    cell = nb.start(f"%%ddp\nif rank: {call}\ndist.barrier()")
    answer(nb, None)
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt", cell.traceback
    assert nb.on_ranks("os.getpid()") == pids


@pytest.mark.slow("colab")
@pytest.mark.parametrize("command", ["%debug", "%ddp debug 1"])
def test_after_a_hang_debug_opens_the_line_at_which_a_rank_waited(nb, command):
    source = "def wait(mine): DDP(nn.Linear(1, 1))\nif rank: wait('here')"
    nb.fails(f"%%ddp\n{source}", "HangError")
    cell = nb.start(command)
    assert answer(nb, "p mine")["prompt"] == "[rank 1] (Pdb) "
    answer(nb, "where"), answer(nb, "q")
    assert "'here'" in nb.wait(cell).lines(1) and "/nb_ddp/" not in cell.text, cell.text


def test_debug_is_ipythons_own_after_an_ordinary_cells_error(nb):
    (
        nb.fails("%%ddp\n1 / 0", "RankError"),
        nb.fails("(lambda local: 1 / 0)(77)", "ZeroDivisionError"),
    )
    cell = nb.start("%debug")
    assert answer(nb, "p local")["prompt"] == "ipdb> "
    answer(nb, "q")
    assert "77" in nb.wait(cell).text


def test_lines_that_all_ranks_share_count_once(nb):
    cell = nb.run("%%ddp\nfor step in range(1000): print(f'step {step:4} has loss 0.25')")
    assert [str(each).count("has loss") for each in saved(cell)] == [1000, 1000]


def test_the_footer_names_all_ranks_that_raised(nb):
    assert "ranks 0-1 failed" in saved(nb.fails("%%ddp\n1 / 0", "RankError"))[0]


def test_debug_opens_the_failed_ranks_frames(nb):
    nb.fails("%%ddp\ndef divide(by): return 1 / by\ndivide(1 - rank)", "RankError")
    for command in ("%debug", "%ddp debug", "%ddp debug 1"):
        cell = nb.start(command)
        assert answer(nb, "p by, rank")["prompt"] == "[rank 1] (Pdb) "
        answer(nb, "where")
        answer(nb, "q")
        assert "(0, 1)" in nb.wait(cell).lines(1) and cell.error is None
        assert "-> divide(1 - rank)" in cell.lines(1) and "cell.py" not in cell.text
    assert "no exception" in nb.run("%ddp debug 0").text
    assert "one of ranks 0-1" in nb.fails("%ddp debug 7", "UsageError").text
    nb.run("%%ddp\npass")
    assert "nothing to debug" in nb.fails("%ddp debug", "UsageError").text


def matches(nb, code, cursor=None):
    """What the text would be after each completion."""
    reply = nb.client.complete(code, cursor, reply=True, timeout=DEADLINE)["content"]
    return [code[: reply["cursor_start"]] + each for each in reply["matches"]]


def completes(nb, code, ending):
    return code + ending in matches(nb, code)


def inspect(nb, code, cursor=None, detail=0):
    reply = nb.client.inspect(code, cursor, detail, reply=True, timeout=DEADLINE)["content"]
    return re.sub(r"\x1b\[[\d;]*m", "", reply["data"].get("text/plain", ""))


@pytest.mark.slow("colab")
def test_flags_and_commands_complete(nb):
    for code, wanted in {
        "%%ddp --g": "%%ddp --gpus",
        "\n%%ddp --cpus 2 --no-": "\n%%ddp --cpus 2 --no-out",
        "# nb_ddp: --pl": "# nb_ddp: --plain",
        "%ddp rest": "%ddp restart",
        "x = 1\n%ddp on --ti": "x = 1\n%ddp on --timeout",
        "%ddp doctor --self": "%ddp doctor --selftest",
    }.items():
        assert matches(nb, code) == [wanted]
    assert matches(nb, "%%ddp --g\nprint(1)", 9) == ["%%ddp --gpus"]
    assert completes(nb, "%ddp ", "off") and completes(nb, "# nb_ddp: ", "--gpus")
    assert completes(nb, "# nb_ddp: -", "-gpus") and completes(nb, "%%ddp ", "--gpus")
    assert not matches(nb, "%ddp start --no-")
    nb.run("gpu_count = 2")
    assert completes(nb, "%%ddp --gpus {gpu_c", "ount")
    assert completes(nb, "%%ddp --in gpu_c", "ount")


def test_what_lives_on_the_ranks_completes_and_is_described(nb):
    nb.run("both = 'the kernel has text'")
    nb.run("""
        %%ddp --no-out
        class Box:
            "A box of the ranks."
            def open(self, lid=3): "Lifts the lid."
            @property
            def hangs(self): dist.barrier()
        stayed_behind, both = Box(), torch.zeros(2, 5)
        net = nn.Sequential(nn.Linear(2, 3))
        if rank: stayed_on_one = [rank]
        """)
    assert completes(nb, "%%ddp\nprint(stayed_", "behind")
    assert completes(nb, "%ddp pull stayed_b", "ehind")
    assert completes(nb, "# nb_ddp:\nstayed_", "on_one")
    assert completes(nb, "%%ddp\nworld_", "size") and not completes(nb, "world_", "size")
    assert completes(nb, "stayed_behind.o", "pen")
    assert completes(nb, "%%ddp\nstayed_on_one.app", "end")
    assert completes(nb, "%%ddp\nprint(net[0].weight.requires_g", "rad")
    assert completes(nb, "%%ddp\ndevice.ty", "pe")
    assert not matches(nb, "%%ddp\nstayed_behind.hangs.")

    assert "A box of the ranks." in inspect(nb, "stayed_behind")
    call = inspect(nb, "%%ddp\nstayed_behind.open(max(1, 2), ")
    assert "stayed_behind.open(lid=3)" in call and "Lifts the lid." in call
    assert "def open(self" in inspect(nb, "%%ddp\nBox.open", detail=1)
    assert "(2, 5), torch.float32" in inspect(nb, "%%ddp\nboth + 1", 8)
    assert "rank 1" in inspect(nb, "%%ddp\nstayed_on_one")
    nb.run("both = 'newer text'")
    assert "newer text" in inspect(nb, "%%ddp\nboth")
    for code in ("%%ddp", "%%ddp --gpus 2\nx", "# nb_ddp: --gpus 2"):
        assert "Run this cell on every rank" in inspect(nb, code, 4)
    assert "Manage the pool" in inspect(nb, "%ddp status", 3)
    assert nb.on_ranks("rank") == [0, 1]


def test_a_slow_description_is_given_up_and_costs_no_rank(nb):
    slow = "class Slow:\n  def __repr__(self):\n    " + GATE + "    return 'late'\nslow = Slow()"
    pids = nb.on_ranks("os.getpid()")
    nb.run(f"%%ddp --no-out\n{slow}")
    assert "late" not in inspect(nb, "%%ddp\nslow")
    (nb.folder / "gate").touch()
    assert nb.on_ranks("os.getpid()") == pids


def test_the_sidebar_is_fed_while_the_kernel_is_busy_and_can_stop_the_pool(nb):
    def snapshot(cell, test):
        return until(nb, cell, lambda data: "nb_ddp" in data and test(s := data["nb_ddp"]) and s)

    bar = "from tqdm import tqdm\nbar = tqdm(total=4, initial=1)"
    cell = nb.start(f"%%ddp --no-out\n{bar}\nif rank == 0: time.sleep(600)\ndist.barrier()")
    state = snapshot(cell, lambda s: (r := s["pool"]["ranks"][0])["isStraggler"] and r["usage"])
    slow, waiting = state["pool"]["ranks"]
    assert slow["place"]["text"] == "line 4: if rank == 0: time.sleep(600)"
    assert slow["place"]["count"] == state["run"]["count"] > 0
    assert slow["progress"] == 0.25 and "1/4" in slow["output"][-1]
    assert slow["usage"][-1]["ram"] > 50 << 20
    assert re.fullmatch(r"waits for rank 0 in barrier #\d+", waiting["detail"])
    nb.interrupt()
    nb.wait(cell)

    comms = nb.client.comm_info("nb_ddp", reply=True, timeout=DEADLINE)["content"]["comms"]
    count = nb.value("len(In)")
    for request, words in (("doctor", "torch"), ("stop", "Fetched from rank 0")):
        content = {"comm_id": next(iter(comms)), "data": {"request": request}}
        nb.client.shell_channel.send(nb.client.session.msg("comm_msg", content))
        state = snapshot(None, lambda s: s["report"])
        assert words in state["report"]["text"]
    assert state["pool"] is None and nb.value("len(In)") == count + 1


@pytest.mark.slow("colab")
def test_logs_outlive_a_crash_and_a_rehearsal_is_announced(nb):
    cell = nb.fails("%%ddp --gpus 2\nif rank: print('last words'); os._exit(3)", "RankError")
    if not nb.value("torch.cuda.is_available()"):
        assert re.search(r"font-weight:bold\">REHEARSAL", saved(cell)[0])
    assert nb.run("%ddp logs 1").text.endswith("last words\n")
    assert "are gone" in nb.fails("%ddp debug", "UsageError").text
