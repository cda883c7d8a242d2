"""What the page says of bars, long logs, values, the time of a step, and the debugger."""

import json
import re
import time
from pathlib import Path

import pytest
from jupyter_driver import SETUP, Page
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

GAP = r"(\d+)\s+... ([\d,]+) lines not shown.*\s+line (\d+)"
JOB = """
    import torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.utils.data import DataLoader, Dataset
    from tqdm.auto import tqdm
    class Slow(Dataset):
        def __len__(self): return 50
        def __getitem__(self, at): time.sleep(0.06); return torch.ones(8) * at
    model = torch.nn.Linear(8, 1)
    def train(batches, pause=0):
        net = DDP(model); opt = torch.optim.SGD(net.parameters(), 1e-9)
        for x in batches:
            time.sleep(pause); opt.zero_grad(); net(x + rank).sum().backward(); opt.step()
    """


@pytest.fixture(scope="module")
def page(server, browser):
    server.write("truth.ipynb", SETUP + JOB, "", "")
    page = Page(browser, server, "lab/workspaces/truth/tree/truth.ipynb")
    page.run(0)
    page.command("notebook:hide-cell-code")
    yield page
    page.close()


def run(page, source, index=1):
    page.type(index, source)
    return page.run(index)


def visible_lines(output):
    return [it.strip() for it in output.inner_text().splitlines() if it.strip()]


def saved_lines(page, name):
    page.save()
    outputs = json.loads((page.server.folder / name).read_text())["cells"][1]["outputs"]
    (saved,) = (it["data"]["text/plain"] for it in outputs if it["data"])
    return re.findall(r"line (\d+)", "".join(saved))


@pytest.mark.parametrize("say", ["print", "tqdm.write"])
def test_lines_stand_above_nested_bars_in_order_and_once(page, say):
    source = f"""
        %%ddp
        for epoch in tqdm(range(3), desc="epochs"):
            for at in tqdm(range(2 + rank), leave=False, mininterval=0):
                time.sleep(0.05)
                if at == 1: {say}(f"halfway {{epoch}}")
            {say}(f"epoch {{epoch}}")
        """
    lines = visible_lines(run(page, source))
    page.look(f"bars-{say}")
    expected = [f"{words} {epoch}" for epoch in range(3) for words in ("halfway", "epoch")]
    assert lines[:7] == ["all", *expected]
    bars = lines[7 : lines.index("rank 0")]
    assert bars and all("3/3" in it or it in ("0", "1", "all") for it in bars) and "3/3" in bars[-1]


BARS = {
    "three levels that all stay": (
        """from tqdm import trange
        for _ in trange(2, desc="outer"):
            for _ in trange(2, desc="middle"):
                for _ in trange(5, desc="inner", mininterval=0): time.sleep(0.02)""",
        {"outer": 1, "middle": 2, "inner": 4},
    ),
    "fixed positions": (
        """import tqdm as plain
        for _ in plain.tqdm(range(3), desc="outer", position=0):
            for _ in plain.tqdm(range(3), desc="inner", position=1, leave=False):
                time.sleep(0.1)""",
        {"outer": 1, "inner": 0},
    ),
    "the notebook's own bars": (
        """import tqdm.notebook as widgets
        for _ in widgets.tqdm(range(2), desc="outer"):
            for _ in widgets.tqdm(range(3), desc="inner", leave=False): time.sleep(0.1)""",
        {"outer": 1, "inner": 0},
    ),
    "a logger that writes through the bar": (
        """import logging, tqdm.contrib.logging as through
        with through.logging_redirect_tqdm():
            for at in tqdm(range(3), desc="outer", mininterval=0): logging.warning(f"said {at}")""",
        {"outer": 1, "said": 3},
    ),
    "a frame's bar, and one that is updated by hand": (
        """import pandas as pd
        tqdm.pandas(desc="inner"); pd.Series(range(9)).progress_apply(lambda _: time.sleep(0.03))
        with tqdm(total=3, desc="outer") as bar:
            for at in range(3): bar.set_postfix(at=at); bar.update(); print("said", at)""",
        {"outer": 1, "inner": 1, "said": 3},
    ),
}


@pytest.mark.parametrize("shape", BARS)
@pytest.mark.feature("auto")
def test_each_bar_and_each_line_appears_once(page, shape):
    source, counts = BARS[shape]
    lines = visible_lines(run(page, f"\n        %%ddp --auto\n        {source}"))
    page.look(f"bars-{shape}")
    assert {name: sum(name in it for it in lines[:-1]) for name in counts} == counts, lines
    bars = [it for it in lines if "%|" in it]
    assert all(it.count("100%|") == it.count("%|") == 1 and "said" not in it for it in bars), lines


def test_a_thousand_equal_lines_are_all_saved_and_a_longer_log_says_where_it_is_cut(page):
    run(page, "%%ddp\nfor at in range(1000): print(f'line {at:04} of the training')")
    assert saved_lines(page, "truth.ipynb") == [f"{it:04}" for it in range(1000)]
    shown = run(page, "%%ddp\nfor at in range(9000): print(f'line {at}')").inner_text()
    last, hidden, first = re.search(GAP, shown).groups()
    assert int(first) - int(last) - 1 == int(hidden.replace(",", ""))


def test_the_footer_is_one_line_that_opens(page):
    output = run(page, "%%ddp\ntrain(torch.ones(40, 8), 0.08); done = True")
    (line,) = visible_lines(output)
    assert re.fullmatch(r"✓ 2 CPU ranks \(gloo\) · [\d.]+ s", line)
    page.look("footer")
    output.get_by_text("2 CPU ranks").click()
    for words in "back: model, done", "steps/s", "share of the time":
        expect(output.get_by_text(words)).to_be_visible()
    page.look("footer-open")


def test_a_value_that_differs_is_labelled(page):
    output = run(page, "%%ddp\n10 + rank")
    expect(output.get_by_text("value is rank 0's, and differs on rank 1")).to_be_visible()
    expect(output.locator("code")).to_have_text("11")
    page.look("value")
    assert "differs" not in run(page, "%%ddp\nobject()").inner_text()


def test_ordinary_news_is_not_red_and_a_failure_is_named_once(page):
    run(page, "%%ddp --background\ntime.sleep(3)")
    output = run(page, "%ddp wait\n%ddp restart", 2)
    expect(output).to_contain_text("has finished")
    expect(output.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)
    shown = run(page, "%%ddp\nraise ValueError('no' + ' good')").inner_text()
    assert "ranks 0-1 failed" in shown and "ranks 0-1 raised" in shown


def test_slow_loaders_are_blamed_and_get_workers(page):
    late = "DataLoader(Slow(), 2, num_workers=1, worker_init_fn=lambda _: time.sleep(0.12 * rank))"
    output = run(page, f"%%ddp\ntrain({late})")
    for words in "The loader is the bottleneck", "Loading mostly waits", "share of the time":
        expect(output.get_by_text(words)).to_be_visible()
    assert "straggler" not in output.inner_text()
    page.look("loader")


@pytest.mark.feature("profile")
def test_the_profile_has_pythons_time_and_keeps_its_columns_in_a_narrow_pane(page):
    page.page.set_viewport_size({"width": 640, "height": 900})
    try:
        output = run(page, "%%ddp --profile\ntrain(torch.ones(14, 8), 0.1)")
        cells = output.get_by_role("row", name="Python and waiting").get_by_role("cell")
        expect(cells).to_have_text(["Python and waiting", *[re.compile(r"^1\d\d\.\d")] * 2])
        page.look("profile")
        pane, last = output.bounding_box(), cells.last.bounding_box()
        assert last["x"] + last["width"] <= pane["x"] + pane["width"] < 640
    finally:
        page.page.set_viewport_size({"width": 1400, "height": 900})


def debug(page, magic, rank, *exchanges):
    page.type(2, magic)
    output = page.start(2)
    for command, answer in *exchanges, ("q", ""):
        expect(output.locator("input")).to_have_count(1)
        expect(output).to_contain_text(f"[rank {rank}] (Pdb)")
        output.locator("input").fill(command)
        output.locator("input").press("Enter")
        expect(output).to_contain_text(answer)
    page.wait(2)
    assert "nb_ddp/" not in output.inner_text()


def test_the_debugger_opens_the_users_frame_on_the_rank_that_failed_or_waited(page):
    failed = run(page, "%%ddp\ndef work(own): 1 / (1 - own); dist.barrier()\nwork(rank)")
    assert "differs" not in failed.inner_text()
    debug(page, "%debug", 1, ("p [own]", "[1]"), ("w", "work(rank)"))
    page.look("debugger")
    debug(page, "%ddp debug 0", 0, ("p [own]", "[0]"), ("w", "work(rank)"))
    page.look("debugger-waiting")


def test_after_a_hang_the_debugger_opens_the_rank_that_waited(page):
    hung = run(page, "%%ddp\ndef wait(own): dist.barrier()\nif rank: wait(5)")
    expect(hung).to_contain_text("HangError")
    debug(page, "%ddp debug", 1, ("p [own]", "[5]"), ("w", "wait(5)"))


@pytest.mark.parametrize("pause", [0, 4])
def test_a_wait_shows_a_failure_once(page, pause):
    run(page, "%%ddp --background\ntime.sleep(2); 1 / rank")
    time.sleep(pause)
    shown = run(page, "%ddp wait", 2).inner_text()
    page.look(f"wait-{pause}")
    assert shown.count("division by zero") == 1 and "has failed with" not in shown


@pytest.mark.parametrize("ending", ["pass", "1 / rank"])
def test_an_attached_run_counts_its_hidden_lines_and_tells_its_end_once(page, new_notebook, ending):
    (page.server.folder / "attached").unlink(missing_ok=True)
    (other := new_notebook()).run(f"""
        %%ddp --cpus 2 --detach
        for at in range(30_000): print(f"line {{at}}")
        while not os.path.exists({str(page.server.folder / "attached")!r}): time.sleep(0.05)
        {ending}
    """)
    name = other.value("nb_ddp.api.session().background.record.detached_as")
    other.kill()
    page.type(1, f"%ddp attach {name}")
    expect(output := page.start(1)).to_contain_text("line 29999")
    time.sleep(1)
    (page.server.folder / "attached").touch()
    page.wait(1)
    expect(output.locator(".nb-ddp-live")).to_have_count(0)
    page.look(f"attached-{len(ending)}")
    last, hidden, first = re.search(GAP, shown := output.inner_text()).groups()
    assert int(first) - int(last) - 1 == int(hidden.replace(",", ""))
    assert shown.count("division by zero") == (ending != "pass")
    assert "Waiting" not in shown and "has finished" not in shown
    expect(page.page.locator(".nb-ddp-status")).to_have_text("DDP: 2 idle")


def test_lines_that_eight_ranks_share_count_once(open_page):
    source = "%%ddp --cpus 8\nfor at in range(1000): print(f'line {at:04} of the training')"
    page = open_page("eight.ipynb", "%load_ext nb_ddp", source)
    page.run(0), page.run(1)
    assert saved_lines(page, "eight.ipynb") == [f"{it:04}" for it in range(1000)]


def test_a_rehearsal_is_explained_once_and_ends_no_footer(open_page):
    page = open_page("rehearsal.ipynb", "%load_ext nb_ddp", *["%%ddp --gpus 2\nmade = 1"] * 2)
    page.run(0), page.run(1)
    (line,) = visible_lines(page.run(2))
    page.look("rehearsal")
    assert re.fullmatch(r"✓ 2 CPU ranks \(gloo\) · [\d.]+ s", line)
    assert "so the cell runs on 2 CPU ranks" in page.cell(1).inner_text()


def test_the_fix_in_the_tour_of_failures_has_no_warning(open_page):
    example = json.loads((Path(__file__).parents[3] / "examples/failures.ipynb").read_text())
    sources = ["".join(it["source"]) for it in example["cells"] if it["cell_type"] == "code"]
    page = open_page("failures.ipynb", *sources)
    outputs = [page.run(at) for at in range(len(sources))]
    page.look("failures")
    for output, words in zip(
        outputs[1:], ["KeyError", "HangError", "done", "Warning"], strict=True
    ):
        output.scroll_into_view_if_needed()
        expect(output).to_contain_text(words)
    assert "Warning" not in outputs[3].text_content()
