"""The installed wheel in JupyterLab and Notebook 7, as a user sees it."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_driver import DEADLINE, SETUP, are_gone, button, ranks_of
from playwright.sync_api import expect

pytestmark = pytest.mark.timeout(600)

STAGED = """
    %%ddp
    import torch.distributed as dist
    print("on every rank")
    print(f"<script>window.pwned = 1</script> from {rank}")
    nb_ddp.log(loss=1 + rank)
    if rank == 0: wait_for("first")
    dist.barrier()
    if rank == 1: wait_for("second")
    dist.barrier()
    print("the end")
    """
FORGETS_A_PARAMETER = """
    %%ddp
    import torch
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    scale = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
    for _ in range(20):
        optimizer.zero_grad()
        (model(torch.ones(2, 4) + rank) * scale).square().mean().backward()
        optimizer.step()
    total = rank + 1
    wait_for("seen")
    print("the end")
    """
SLOW_TO_END = """
    import signal
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("deaf")
    time.sleep(600)
    """


@pytest.mark.parametrize("app", ["lab", "notebooks"])
@pytest.mark.slow("notebooks")
def test_watching_a_run_and_stopping_it(open_page, server, app):
    page = open_page(f"watch-{app}.ipynb", SETUP, STAGED, app=app)
    page.command("nb_ddp:show")
    expect(page.sidebar).to_contain_text("%load_ext nb_ddp")
    page.run(0)
    output = page.start(1)

    expect(page.rank(0)).to_contain_text("straggler")
    expect(page.rank(1)).to_contain_text("waits for rank 0 in barrier")
    expect(page.rank(1)).to_contain_text(re.compile(r"CPU \d+%\s*RAM \d+ MiB"))
    expect(page.sidebar).to_contain_text("2 CPU ranks (gloo)")
    expect(page.sidebar).to_contain_text("Running cell [2]")
    expect(output).to_contain_text("waits for rank 0 in barrier")
    expect(output.get_by_role("img", name="Chart of loss 1.5")).to_be_visible()
    expect(page.cell(1).locator(".cm-line span", has_text="import").first).to_have_css(
        "color", "rgb(0, 128, 0)"
    )

    panel = output.get_by_role("tabpanel")
    expect(panel).to_contain_text("<script>window.pwned = 1</script> from 1")
    assert panel.inner_text().count("on every rank") == 1
    output.get_by_role("tab", name="rank 1").click()
    expect(panel).not_to_contain_text("from 0")
    page.page.keyboard.press("ArrowLeft")
    expect(panel).to_contain_text("from 0")
    expect(panel).not_to_contain_text("from 1")

    page.rank(0).get_by_role("button", name="rank 0").press("Enter")
    expect(page.rank(0).locator("pre")).to_contain_text("</script> from 0")
    for link, cell, text in (("line 6: if rank", 1, '"first"'), ("in wait_for", 0, "while not")):
        page.rank(0).get_by_role("button", name=link).first.click()
        expect(page.cell(cell).locator(".cm-content")).to_be_focused()
        assert text in page.line_at_cursor()

    (server.folder / "first").touch()
    expect(page.rank(1)).to_contain_text("straggler")
    expect(page.rank(0)).to_contain_text("waits for rank 1 in barrier")
    if app == "lab":
        expect(page.page.locator(".nb-ddp-status")).to_have_text("DDP: 1 running, 1 waiting")

    ranks = ranks_of(page)
    button(page, "Interrupt").click()
    expect(output).to_contain_text("KeyboardInterrupt")
    expect(page.sidebar).to_contain_text("Ready")
    page.start(1)
    expect(page.rank(1)).to_contain_text("straggler")
    button(page, "Stop the pool").click()
    expect(page.sidebar).to_contain_text("This notebook has no pool")
    assert are_gone(ranks)
    assert page.page.evaluate("window.pwned") is None


@pytest.mark.slow
def test_an_audit_warns_while_the_cell_runs(open_page, server):
    page = open_page("audit.ipynb", SETUP, FORGETS_A_PARAMETER)
    page.run(0)
    output = page.start(1)
    expect(output).to_contain_text("scale has drifted apart")
    expect(output).not_to_contain_text("the end")
    page.look("audit-running")

    (server.folder / "seen").touch()
    page.wait(1)
    expect(output).to_contain_text("total differs between ranks")
    assert output.inner_text().count("has drifted apart") == 1
    page.look("audit-ended")


@pytest.mark.slow
def test_a_reload_catches_up_and_a_restart_or_death_is_told(open_page, server):
    cells = (SETUP, STAGED, "len(In)", "os.kill(os.getpid(), 9)", SLOW_TO_END)
    page = open_page("reload.ipynb", *cells)
    page.command("nb_ddp:show")
    page.run(0)
    output = page.start(1)
    expect(output).to_contain_text("waits for rank 0")
    page.save()
    page.page.reload()
    expect(page.page.locator(".nb-ddp-status")).to_have_text("DDP: 1 running, 1 waiting")
    page.page.locator(".nb-ddp-status").click()
    expect(page.rank(1)).to_contain_text("waits for rank 0 in barrier")
    for gate in ("first", "second"):
        (server.folder / gate).touch()
    expect(page.sidebar).to_contain_text("Ready")
    expect(output).to_contain_text("the end")

    button(page, "Doctor").click()
    expect(page.sidebar.get_by_role("status")).to_contain_text("torch")
    ranks = ranks_of(page)
    page.command("apputils:activate-command-palette")
    page.page.locator(".lm-CommandPalette-input").fill("Restart the pool")
    page.page.locator(".lm-CommandPalette-item", has_text="Restart the pool").click()
    assert are_gone(ranks)
    expect(page.sidebar).not_to_contain_text(f"pid {ranks[0].pid}")
    ranks_of(page)
    expect(page.run(2)).to_contain_text("4")  # the sidebar added nothing to the history

    page.start(3)
    expect(page.sidebar).to_contain_text("The kernel died")
    expect(page.rank(0)).to_have_count(0)
    page.page.locator(".jp-Dialog").get_by_role("button").last.click()
    page.wait_for_kernel()
    page.start(0)
    ranks = ranks_of(page)
    # This kernel goes on telling of its pool for seconds after the restart was asked for.
    expect(page.start(4)).to_contain_text("deaf")
    page.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(page.sidebar).to_contain_text("The kernel was restarted")
    expect(page.rank(0)).to_have_count(0)
    assert are_gone(ranks)


@pytest.mark.slow
def test_a_forgotten_pool_is_found_and_stopped(open_page, server):
    server.write("other.ipynb", "1")
    page = open_page("forgotten.ipynb", SETUP)
    page.command("nb_ddp:show")
    page.run(0)
    ranks = ranks_of(page)
    expect(page.sidebar).to_contain_text("Ready")
    ranks[1].kill()
    expect(page.rank(1)).to_have_attribute("data-state", "dead")
    expect(page.sidebar).to_contain_text("Broken: rank 1")
    page.command("docmanager:open", path="other.ipynb")
    expect(page.sidebar).to_contain_text("This notebook has no pool")
    button(page, "Stop the pool of forgotten.ipynb").click()
    expect(page.other("forgotten.ipynb")).to_contain_text("was stopped")
    assert are_gone(ranks)


@pytest.mark.slow
def test_ranks_are_grouped_by_host(open_page, cluster):
    on_desk = shlex.join(cluster.desk.enter(with_pids=False))
    (cluster.root / "bin").mkdir()
    cluster.script("bin/ssh", f'exec {on_desk} {shutil.which("ssh")} "$@"')
    setup = f"%load_ext nb_ddp\nimport os\nos.environ['PATH'] = '{cluster.root}/bin:/usr/bin:/bin'"
    page = open_page("hosts.ipynb", setup, "%ddp start --hosts a,b --cpus 1")
    page.command("nb_ddp:show")
    page.run(0)
    page.run(1)
    for rank, host in enumerate("ab"):
        rows = page.sidebar.get_by_role("list", name=f"Ranks on {host}").get_by_role("listitem")
        expect(rows).to_have_text([re.compile(rf"rank {rank}\s*idle.*RAM \d+ MiB")])
    page.sidebar.get_by_text("b · idle").click()
    expect(page.rank(1)).to_be_hidden()
    button(page, "Stop the pool").click()
    expect(page.sidebar).to_contain_text("This notebook has no pool")
    cluster.assert_no_process_is_left(within=10)


@pytest.mark.slow
def test_floods_prompts_and_failures_and_the_saved_notebook(open_page, server, browser):
    flood = """
        %%ddp
        for n in range(1_000_000): print(f"{rank}: {n}")
        wait_for("first")
        """
    failing = """
        %%ddp
        import torch.distributed as dist
        for step in range(20): nb_ddp.log(loss=rank + 1 / (1 + step))
        print(f"\\x1b[32mgreen\\x1b[0m $1 and $2 <script>window.pwned = 1</script> from {rank}")
        try:
            if rank == 1: raise ValueError(input("why? "))
            time.sleep(600)
        except KeyboardInterrupt:
            wait_for("second")
        """
    page = open_page("saved.ipynb", SETUP, failing, flood)
    page.run(0)
    output = page.start(2)
    output.get_by_role("tab", name="rank 1").click()
    expect(output.get_by_role("tabpanel")).to_contain_text("1: 999999")
    (server.folder / "first").touch()
    page.wait(2)

    output = page.start(1)
    expect(output).to_contain_text("[rank 1] why?")
    output.get_by_role("tab", name="All").click()
    output.get_by_role("textbox").fill("because")
    output.get_by_role("textbox").press("Enter")
    expect(output.get_by_role("tab", selected=True)).to_have_attribute("data-state", "failed")
    (server.folder / "second").touch()
    page.wait(1)
    page.save()
    file = server.folder / "saved.ipynb"
    assert file.stat().st_size < 1_000_000 and "rate exceeded" not in server.log.read_text()

    # Any edit makes it untrusted, and the copy has no kernel that knows the run.
    copy = file.with_name("copy.ipynb")
    copy.write_text(file.read_text().replace("import os, time", "import time, os"))
    page.command("docmanager:open", path="copy.ipynb")
    page.page.wait_for_function(
        "jupyterapp.shell.currentWidget.context.path === 'copy.ipynb' "
        "&& jupyterapp.shell.currentWidget.content.widgets[1]?.model.trusted === false"
    )
    check_saved(page.cell(1))
    assert page.page.evaluate("window.pwned") is None

    command = [sys.executable, "-m", "nbconvert", "--to", "html", copy]
    subprocess.run(command, check=True, timeout=DEADLINE, env=server.env)
    exported = browser.new_page()
    exported.route(re.compile("^https?:"), lambda route: route.abort())
    exported.goto(copy.with_suffix(".html").as_uri())
    check_saved(exported.locator(".jp-Cell").nth(1))
    expect(exported.locator("body")).to_contain_text("0: 999999")
    exported.close()


def check_saved(cell):
    output = cell.locator(".jp-OutputArea")
    line = output.get_by_text("$1 and $2 <script>window.pwned = 1</script> from 1").first
    expect(line).to_be_visible()
    expect(line.get_by_text("green")).to_have_css("color", "rgb(47, 158, 87)")
    expect(output).to_contain_text("ValueError: because")
    chart = output.get_by_role("img", name="Chart of loss 0.55")
    expect(chart).to_be_visible()
    assert chart.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    output.get_by_text("rank 0", exact=True).first.click()
    expect(output.get_by_text("</script> from 0").last).to_be_visible()


@pytest.mark.feature("auto")
def test_the_quickstart_prints_like_an_ordinary_cell(open_page):
    example = json.loads((Path(__file__).parents[3] / "examples/quickstart.ipynb").read_text())
    sources = ["".join(it["source"]) for it in example["cells"] if it["cell_type"] == "code"]
    page = open_page("quickstart.ipynb", *sources)
    for index in range(3):
        page.run(index)
    output = page.start(3)
    expect(output).to_contain_text("epoch 1", timeout=120_000)
    output.scroll_into_view_if_needed()
    page.look("quickstart-running")
    page.wait(3)
    expect(output).to_contain_text("230 model calls split among 2 ranks")
    assert output.inner_text().count("epoch 9") == 1
    expect(output.locator("[title='rank 0']")).to_have_count(0)
    page.run(4)
    page.look("quickstart")


@pytest.mark.slow
@pytest.mark.feature("auto")
def test_a_trainer_draws_its_table_once_and_a_handle_says_what_it_is(open_page):
    notebook = (Path(__file__).parents[2] / "features/auto/trainers/classifier.py").read_text()
    page = open_page(
        "trainer.ipynb",
        "%load_ext nb_ddp\n" + notebook.partition("# %%")[0],
        "%%ddp --auto\ntrainer.train()",
        "%%ddp --auto\nother = hf.Trainer(model, settings, eval_dataset=rows)",
        "print(other.evaluate()['eval_loss'])\nother",
    )
    for index in range(3):
        page.run(index)
    expect(page.run(3)).to_contain_text("<Trainer `other`, on 2 CPU ranks")
    page.look("trainer")
    expect(page.cell(1).locator("table")).to_have_count(1)
    expect(page.cell(1).locator("table")).to_contain_text("Accuracy")
