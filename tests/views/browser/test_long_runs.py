"""Runs in the background, and a tab that was closed during a run."""

import json

import pytest
from jupyter_driver import SETUP, button
from playwright.sync_api import expect

pytestmark = pytest.mark.timeout(600)

ASKS_AND_FAILS = """
    %%ddp
    print("early"); wait_for("first")
    if rank == 0: print("hello", input("name?"))
    wait_for("second")
    1 / rank
    """
LONG = """
    %%ddp
    nb_ddp.log(loss=2); print("early"); wait_for("first")
    nb_ddp.log(loss=1); print("later"); wait_for("second")
    answer = 42
    """


def outputs_on_disk(server, name, index):
    return json.dumps(json.loads((server.folder / name).read_text())["cells"][index]["outputs"])


@pytest.mark.slow
def test_a_cell_that_was_never_saved_comes_back_with_its_prompt_and_error(open_page, server):
    page = open_page("closed.ipynb", SETUP)
    page.run(0)
    page.command("notebook:insert-cell-below")
    page.type(1, ASKS_AND_FAILS)
    expect(page.start(1)).to_contain_text("early")
    page.close_tab()
    (server.folder / "first").touch()
    page.reopen()
    cell = page.cell(1)
    expect(cell.get_by_text("early", exact=True).locator("visible=true")).to_be_visible()
    prompt = cell.get_by_label("[rank 0] name?")
    expect(prompt).to_be_visible()
    page.look("reopened-prompt")
    prompt.fill("<b>ada</b>")
    prompt.press("Enter")
    expect(cell).to_contain_text("hello <b>ada</b>")
    expect(prompt).to_have_count(0)
    page.save()
    page.close_tab()
    (server.folder / "second").touch()
    page.reopen()
    expect(cell.locator(".jp-OutputArea")).to_contain_text("ZeroDivisionError")
    page.look("reopened-error")
    page.save()
    saved = outputs_on_disk(server, "closed.ipynb", 1)
    assert "RankError" in saved and "hello" in saved
    assert "widget-view" not in saved and "not finished" not in saved

    page.command("notebook:clear-all-cell-outputs")
    page.save()
    page.close_tab()
    page.reopen()
    expect(page.page.locator(".nb-ddp-status")).to_be_visible()  # the kernel has answered
    page.run(0)
    expect(cell.locator(".jp-OutputArea-child")).to_have_count(0)


def test_a_run_goes_to_the_background_and_a_detached_one_outlasts_a_restart(open_page, server):
    detached = LONG.replace("%%ddp", "%%ddp --detach")
    page = open_page("long.ipynb", SETUP, LONG, "6 * 8", "answer", detached, "%ddp attach")
    page.command("nb_ddp:show")
    page.run(0)
    output = page.start(1)
    output.get_by_role("button", name="To background").click()
    expect(page.run(2)).to_contain_text("48")
    (server.folder / "first").touch()
    expect(output.locator(".nb-ddp-live")).to_contain_text("later")
    expect(output.locator(".nb-ddp-live")).to_contain_text("in the background")
    expect(page.sidebar).to_contain_text("in the background")
    page.look("background")
    (server.folder / "second").touch()
    expect(output).to_contain_text("✓")
    expect(page.run(3)).to_contain_text("42")
    page.save()
    assert "widget-view" not in outputs_on_disk(server, "long.ipynb", 1)

    (server.folder / "second").unlink()
    page.start(1)
    button(page, "Send the run to the background").click()
    page.wait(1)
    button(page, "Interrupt the ranks").click()
    expect(output).to_contain_text("the cell was stopped")

    output = page.run(4)
    expect(output).to_contain_text("detached as")
    page.restart_kernel()
    expect(output).to_contain_text("outlives its kernel")
    page.type(0, "%load_ext nb_ddp")
    expect(page.run(0)).to_contain_text("%ddp attach")
    expect(page.sidebar).to_contain_text("%ddp attach")
    page.look("uncollected")
    output = page.start(5)
    expect(output.locator(".nb-ddp-live")).to_contain_text("later")
    expect(page.sidebar).to_contain_text("detached as")
    page.look("attached")
    (server.folder / "second").touch()
    page.wait(5)
    expect(page.run(3)).to_contain_text("42")
    page.look("collected")


@pytest.mark.slow
def test_a_run_belongs_to_its_notebook_though_that_was_renamed_after_it_started(open_page, server):
    page = open_page("Untitled.ipynb", SETUP, "%%ddp --detach\nanswer = 42", "%ddp wait")
    page.run(0)
    page.page.evaluate("jupyterapp.shell.currentWidget.context.rename('named.ipynb')")
    page.run(1)
    page.run(2)
    page.restart_kernel()
    page.type(1, "%ddp attach")
    page.type(2, "answer + 1")
    page.type(0, "%load_ext nb_ddp")
    other = open_page("Untitled.ipynb", "%load_ext nb_ddp", "%ddp attach")
    other.run(0)
    expect(other.run(1)).to_contain_text("no run is from")
    page.start(0)
    page.start(1)
    expect(page.start(2)).to_contain_text("43")


@pytest.mark.slow
@pytest.mark.feature("checkpoint")
def test_a_killed_run_is_offered_and_its_chart_goes_on(open_page):
    before = (
        "import os, time, torch\nmodel = torch.nn.Linear(4, 1)\n%config DDP.checkpoint_every = 1"
    )
    train = """
        %%ddp --cpus 2
        net = torch.nn.parallel.DistributedDataParallel(model)
        opt = torch.optim.SGD(net.parameters(), 0.01)
        for step in range(150):
            opt.zero_grad(); (loss := (net(torch.randn(8, 4)) - 3).square().mean()).backward()
            opt.step(); nb_ddp.log(loss=loss); time.sleep(0.04)
            if step == 100 and rank and not os.path.exists("died"):
                open("died", "w").close(); os.kill(os.getpid(), 9)
        """
    count = "len(nb_ddp.history())"
    page = open_page("resumed.ipynb", "%load_ext nb_ddp", before, train, "%ddp resume", count)
    page.command("nb_ddp:show")
    page.run(0), page.run(1)
    expect(page.run(2)).to_contain_text("goes on from the checkpoint of step")
    expect(page.sidebar).to_contain_text("has a checkpoint of step")
    page.restart_kernel()
    expect(page.run(0)).to_contain_text("seconds ago")
    expect(page.sidebar).to_contain_text("has a checkpoint of step")
    page.look("resumable")
    page.run(1)
    expect(page.run(3)).to_contain_text("Going on from step")
    expect(page.run(4)).to_contain_text("300")
    expect(page.sidebar).not_to_contain_text("has a checkpoint")
    page.look("resumed")
