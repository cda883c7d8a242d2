"""A page that was closed or cut off catches up, and a new kernel finds a detached run."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jupyter_driver import DEADLINE, SETUP
from link import Link
from playwright.sync_api import expect

pytestmark = [pytest.mark.timeout(600), pytest.mark.slow]

TRAIN = """
    %%ddp
    print("training"); wait_for("first")
    accuracy = 98.6 if os.path.exists("second") else 83.3
    """
REPORT = """
    print("0%", end="", flush=True); print(f"\\r{accuracy}%")
    display("soon", display_id=True).update(f"shown {accuracy}")
    accuracy
    """
CHECK = "assert accuracy < 90, 'too good'\nprint('checked')"
CHATTY = """
    %%ddp
    for n in range(100): print(f"line {n} of rank {rank}")
    for step in range(10_000):
        if os.path.exists("first"): break
        print(f"step {step}"); nb_ddp.log(loss=1 / (1 + step)); time.sleep(0.2)
    """
FAILS = """
    %%ddp
    print("early"); wait_for("first")
    print("late")
    1 / rank
    """


@pytest.fixture
def link(server):
    with Link(server.url) as started:
        yield started


def output_of(page, index):
    return page.cell(index).locator(".jp-OutputArea")


def prompt_of(page, index):
    return page.cell(index).locator(".jp-InputPrompt")


def saved_cells(page, name):
    page.save()
    return json.loads((page.server.folder / name).read_text())["cells"]


def wait_until(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


def wait_until_idle(page):
    """Asks the server, so that it needs no open tab."""

    def is_idle():
        answer = page.page.request.get(f"{page.server.url}api/kernels?token={page.server.token}")
        return all(each["execution_state"] != "busy" for each in answer.json())

    wait_until(is_idle)


@pytest.mark.parametrize("back", ["after-the-end", "before-the-end", "after-an-edit"])
def test_the_cells_queued_behind_a_training_come_back(open_page, server, back):
    name = f"queued-{back}.ipynb"
    page = open_page(name, SETUP, TRAIN, REPORT, CHECK, "print('then', accuracy)")
    (server.folder / "first").touch()
    page.command("notebook:run-all-cells")
    expect(output_of(page, 4)).to_have_text("then 83.3")
    page.wait(4)
    page.save()
    (server.folder / "first").unlink()
    (server.folder / "second").touch()
    page.command("notebook:run-all-cells")
    expect(output_of(page, 1).locator(".nb-ddp-live")).to_contain_text("training")
    if back == "before-the-end":
        page.page.reload()
        expect(prompt_of(page, 1)).to_have_text("[*]:")
        page.save()
        (server.folder / "first").touch()
    else:
        if back == "after-an-edit":
            page.save()
        page.close_tab()
        (server.folder / "first").touch()
        wait_until_idle(page)
        if back == "after-an-edit":
            file = server.folder / name
            file.write_text(file.read_text().replace("'then'", "'at last'"))
        page.reopen()

    expect(output_of(page, 3)).to_contain_text("AssertionError: too good")
    expect(output_of(page, 4)).to_have_text("")
    expect(prompt_of(page, 3)).to_have_text("[9]:")
    page.look(f"queued-{back}")
    cells = saved_cells(page, name)
    assert [each["execution_count"] for each in cells] == [6, 7, 8, 9, None]
    stream, display, result = cells[2]["outputs"]
    assert (stream["text"], display["data"]) == (["98.6%\n"], {"text/plain": ["'shown 98.6'"]})
    assert (result["data"], result["execution_count"]) == ({"text/plain": ["98.6"]}, 8)
    assert [each["output_type"] for each in cells[3]["outputs"]] == ["error"]
    assert cells[4]["outputs"] == []
    assert ("at last" in cells[4]["source"][0]) == (back == "after-an-edit")


COUNTING = """for at in range(30):
    print("count", at); time.sleep(0.05)
    if at % 10 == 9: wait_for(["first", "second", "first"][at // 10])"""


@pytest.mark.parametrize("where", ["on the ranks", "queued behind them"])
def test_another_browser_gets_the_lines_before_and_after_it_came(open_page, server, where):
    cells = [f"%%ddp\n{COUNTING}"] if where == "on the ranks" else ["%%ddp\npass", COUNTING]
    first = open_page(name := f"counting{len(cells)}.ipynb", SETUP, *cells)
    first.command("notebook:run-all-cells")
    expect(output_of(first, len(cells))).to_contain_text("count 9")
    first.close_tab()
    (server.folder / "first").touch()
    time.sleep(2)
    output = output_of(page := open_page(name, is_busy=True), len(cells))
    expect(output).to_contain_text("count 19")
    (server.folder / "second").touch()
    expect(output).to_contain_text("count 29")
    expect(prompt_of(page, len(cells))).to_have_text(f"[{len(cells) + 1}]:")
    expect(output.locator(".nb-ddp-live")).to_have_count(0)
    assert re.findall(r"count (\d+)", output.inner_text()) == [*map(str, range(30))]
    first.reopen(), first.wait_for_kernel()


def test_a_flood_is_cut_and_edits_and_deletions_stand(open_page, server):
    flood = "for n in range(300_000): print(n)"
    bar = """
        for n in range(8): print(f"\\r{n} of 7", end="", flush=True); time.sleep(0.2)
        wait_for("second")
        """
    cells = (SETUP, TRAIN, "print('old text')", "print('deleted')", bar, flood, "print('last')")
    page = open_page("edited.ipynb", *cells)
    page.command("notebook:run-all-cells")
    expect(output_of(page, 1)).to_contain_text("training")
    page.page.reload()
    expect(output_of(page, 1).get_by_role("tab", name="rank 1")).to_be_visible()
    page.type(2, "print('new text')")
    page.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 3")
    page.command("notebook:delete-cell")
    (server.folder / "first").touch()
    expect(output_of(page, 3)).to_have_text("7 of 7")
    (server.folder / "second").touch()
    page.wait(5)
    _, _, edited, _, flooded, last = saved_cells(page, "edited.ipynb")
    assert edited["source"] == ["print('new text')"]
    assert edited["outputs"][0]["text"] == ["old text\n"]
    notice, text = flooded["outputs"]
    assert "has not kept this cell's earlier output" in notice["data"]["text/plain"][0]
    assert text["text"][-1] == "299999\n" and len(text["text"]) < 100_000
    assert last["outputs"][0]["text"] == ["last\n"]


@pytest.mark.parametrize("how", ["reopened", "saved-and-reloaded", "background", "second-tab"])
def test_a_page_opened_during_a_run_has_the_live_view(open_page, server, how):
    name = f"live-{how}.ipynb"
    flags = " --background" * (how == "background")
    page = first = open_page(name, SETUP, CHATTY.replace("%%ddp", f"%%ddp{flags}"))
    page.run(0)
    page.start(1).get_by_role("tab", name="rank 0").click()
    if how == "second-tab":
        page = open_page(name, app="notebooks", is_busy=True)
    elif how == "reopened":
        page.close_tab()
        page.reopen()
    else:
        page.save()
        page.page.reload()

    output = output_of(page, 1)
    output.get_by_role("tab", name="rank 1").click()
    panel = output.get_by_role("tabpanel")
    expect(panel).not_to_contain_text("of rank 0")
    panel.get_by_text("line 20 of rank 1").click(click_count=3)
    top = panel.evaluate("it => it.scrollTop")
    step = int(re.findall(r"step (\d+)", panel.inner_text())[-1])
    expect(panel).to_contain_text(f"step {step + 20}")
    assert page.page.evaluate("getSelection().toString().trim()") == "line 20 of rank 1"
    assert panel.evaluate("it => it.scrollTop") == top > 0
    expect(output.get_by_role("tab", selected=True)).to_have_attribute("data-key", "1")
    expect(output.get_by_role("img", name="Chart of loss")).to_have_count(1)
    expect(output.get_by_text("not finished")).to_be_hidden()
    page.look(f"live-{how}")
    if how == "second-tab":
        selected = output_of(first, 1).get_by_role("tab", selected=True)
        expect(selected).to_have_attribute("data-key", "0")
    if how == "reopened":
        output.get_by_role("button", name="To background").click()
        expect(output.locator(".nb-ddp-live")).to_contain_text("in the background")

    (server.folder / "first").touch()
    expect(output.locator(".nb-ddp-live")).to_have_count(0)
    expect(output).to_contain_text("✓")
    assert not re.search("model_id|not finished", json.dumps(saved_cells(page, name)))


@pytest.mark.parametrize("websockets", ["reset", "dead", "resumed"])
def test_a_cell_that_fails_while_the_connection_is_dead_shows_it(
    link, open_page, server, websockets
):
    name = f"asleep-{websockets}.ipynb"
    page = open_page(name, SETUP, FAILS, "print('queued')", "print('lost')", url=link.url)
    page.run(0)
    output = page.start(1)
    page.start(2)
    expect(output.locator(".nb-ddp-live")).to_contain_text("early")
    link.sleep()
    page.start(3)
    (server.folder / "first").touch()
    page.page.wait_for_timeout(20_000)
    assert "late" not in output.inner_text()
    expect(prompt_of(page, 1)).to_have_text("[*]:")
    link.wake(websockets)
    woke = time.monotonic()

    expect(output).to_contain_text("ZeroDivisionError")
    print(f"caught up in {time.monotonic() - woke:.1f} s")
    for index, count in (1, "2"), (2, " "), (3, " "):
        expect(prompt_of(page, index)).to_have_text(f"[{count}]:")
    page.look(f"asleep-{websockets}")
    saved = json.dumps(saved_cells(page, name)[1]["outputs"])
    assert "RankError" in saved and "late" in saved and "not finished" not in saved
    expect(page.run(3)).to_have_text("lost")


@pytest.mark.parametrize("flags", ["", "--background"])
def test_a_run_that_outlasts_a_dead_connection_goes_on_in_its_cell(link, open_page, server, flags):
    stages = f"""
        %%ddp {flags}
        print("early"); wait_for("first")
        print("meanwhile"); wait_for("second")
        """
    name = f"outlasts{flags}.ipynb"
    page = open_page(name, SETUP, stages, "print('queued')", url=link.url)
    page.run(0)
    output = page.start(1)
    page.start(2)
    expect(output.locator(".nb-ddp-live")).to_contain_text("early")
    link.sleep()
    (server.folder / "first").touch()
    page.page.wait_for_timeout(5000)
    link.wake("dead")
    expect(output.get_by_role("tabpanel")).to_contain_text("meanwhile")
    (server.folder / "second").touch()
    expect(output.locator(".nb-ddp-live")).to_have_count(0)
    page.wait(1), page.wait(2)
    cells = saved_cells(page, name)
    assert [each["execution_count"] for each in cells] == [1, 2, 3]
    assert str(cells[1]["outputs"]).count("✓") == 1 and "not finished" not in str(cells)
    assert cells[2]["outputs"][0]["text"] == ["queued\n"]


def test_a_prompt_whose_answer_was_lost_is_asked_again(link, open_page, server):
    asks = "import getpass\nprint(len(getpass.getpass('secret?')), 'letters'); wait_for('first')"
    page = open_page("asks.ipynb", SETUP, asks, url=link.url)
    page.run(0)
    output = page.start(1)
    output.locator("input").fill("lost")
    page.page.wait_for_timeout(3000)  # so that the page is sure of having heard the prompt
    link.sleep()
    output.locator("input").press("Enter")
    page.page.wait_for_timeout(1000)
    link.wake("reset")
    again = page.cell(1).locator(".nb-ddp-prompt input")
    again.fill("hunter2")
    again.press("Enter")
    expect(output).to_contain_text("7 letters")
    expect(again).to_have_count(0)
    (server.folder / "first").touch()
    page.wait(1)
    assert "hunter2" not in str(saved_cells(page, "asks.ipynb"))


def test_a_kernel_that_holds_the_gil_keeps_its_connection(open_page):
    holds = "import ctypes\nctypes.PyDLL(None).sleep(14)\nprint('done')"
    page = open_page("gil.ipynb", "%load_ext nb_ddp", holds)
    page.run(0)
    page.page.evaluate(
        """() => jupyterapp.shell.currentWidget.sessionContext.connectionStatusChanged
            .connect(() => window.hasReconnected = true)"""
    )
    expect(page.run(1)).to_have_text("done")
    assert page.page.evaluate("window.hasReconnected") is None


def use_kernel(page, name, **env):
    """Changes to a kernel whose environment is not the server's."""
    folder = Path(page.server.env["JUPYTER_DATA_DIR"], "kernels", name)
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": name, "language": "python", "env": env}
    (folder / "kernel.json").write_text(json.dumps(spec))
    change = """async name => {
        await jupyterapp.serviceManager.kernelspecs.refreshSpecs();
        await jupyterapp.shell.currentWidget.sessionContext.changeKernel({ name });
    }"""
    page.page.evaluate(change, name)
    page.wait_for_kernel()


def test_the_sidebar_leaves_no_error_in_a_kernel_that_lacks_nb_ddp(open_page, tmp_path):
    (tmp_path / "nb_ddp.py").write_text(f"open('{tmp_path}/asked', 'w'); raise ImportError")
    page = open_page("lacking.ipynb", "import sys; hasattr(sys, 'last_value')")
    use_kernel(page, "lacking", PYTHONPATH=str(tmp_path))
    page.command("nb_ddp:show")
    wait_until((tmp_path / "asked").exists)
    expect(page.run(0)).to_have_text("[1]:False")


def test_a_detached_run_is_shown_after_a_restart_with_nothing_loaded(open_page, server, tmp_path):
    untouched = """
        import sys
        print(len(In), [it for it in sys.modules if it.startswith(("torch", "nb_ddp"))])
        %who
        """
    detached = TRAIN.replace("%%ddp", "%%ddp --detach")
    page = open_page("outlives.ipynb", SETUP, detached, untouched)
    runs = {"NB_DDP_RUNS": str(tmp_path)}
    use_kernel(page, "apart", **runs)
    page.command("nb_ddp:show")
    page.run(0)
    expect(page.sidebar).to_contain_text("Ready")
    page.restart_kernel()
    expect(page.sidebar).to_contain_text("The kernel was restarted, and its pool ended with it.")

    page.run(0)
    page.run(1)
    expect(page.sidebar).to_contain_text("detached as")
    run = re.search(r"detached as (\w+)", page.sidebar.inner_text())[1]
    try:
        page.restart_kernel()
        listed = re.compile(rf"Run {run} \(2 CPU ranks.*: running.*%ddp attach {run}")
        expect(page.sidebar).to_contain_text(listed)
        expect(page.sidebar).to_contain_text(f"Run {run} is detached, and outlives it.")
        expect(page.sidebar).not_to_contain_text("ended with it")
        expect(page.sidebar).to_contain_text("collects it. Run %load_ext nb_ddp first.")
        page.look("outlives")
        expect(page.run(2)).to_have_text("2 []\nsys")
        expect(prompt_of(page, 2)).to_have_text("[1]:")

        page.page.reload()
        page.wait_for_kernel()
        page.command("nb_ddp:show")
        expect(page.sidebar).to_contain_text(listed)
        (server.folder / "first").touch()
        expect(page.sidebar).to_contain_text("finished, not collected")
    finally:
        stop = f"from nb_ddp.keeper import listing; listing.stop(listing.find('{run}'))"
        subprocess.run(
            [sys.executable, "-c", stop], env=server.env | runs, check=True, timeout=DEADLINE
        )
