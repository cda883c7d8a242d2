"""The sidebar's buttons and links. Most tests share a page, and bring their own cells."""

import re
from pathlib import Path

import pytest
from jupyter_driver import SETUP, Page, are_gone, button, ranks_of
from playwright.sync_api import expect
from simulator import faults

pytestmark = pytest.mark.timeout(600)

# WCAG's contrast of each visible text. A canvas blends the translucent colours.
LEGIBILITY = """sidebar => {
    const canvas = document.createElement("canvas").getContext("2d");
    const paint = colour => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(it => it / 255)
            .map(it => it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = it => {
        if (it !== sidebar) behind(it.parentElement);
        return paint(getComputedStyle(it).backgroundColor);
    };
    const hasText = it => [...it.childNodes].some(each => each.nodeValue?.trim());
    const shown = [...sidebar.querySelectorAll("*")].filter(it => hasText(it) && it.offsetWidth);
    return shown.map(it => {
        const { color, fontSize } = getComputedStyle(it), both = [behind(it), paint(color)];
        return {
            text: it.innerText, contrast: Math.max(...both) / Math.min(...both),
            size: parseFloat(fontSize), isCode: it.matches("pre, .nb-ddp-place"),
        };
    });
}"""


@pytest.fixture(scope="class")
def shared(server, browser):
    server.write("sidebar.ipynb", SETUP, "", "", "", "")
    page = Page(browser, server, "lab/workspaces/sidebar/tree/sidebar.ipynb")
    page.command("nb_ddp:show")
    yield page
    page.close()


@pytest.fixture
def page(shared, server):
    (server.folder / "first").unlink(missing_ok=True)
    shared.run(0)
    return shared


def run(page, index, source):
    page.type(index, source)
    return page.run(index)


def start(page, index, source):
    page.type(index, source)
    return page.start(index)


def follow(page, within, link, cell):
    """Clicks a link that must lead to that cell, and returns the line at the cursor."""
    within.get_by_role("button", name=link).click()
    expect(page.cell(cell).locator(".cm-content")).to_be_focused()
    return page.line_at_cursor()


def dialog(page):
    return page.page.locator(".jp-Dialog")


class TestOnOnePage:
    def test_doctor_says_what_it_needs_and_formats_its_report(self, shared):
        doctor = button(shared, "Doctor")
        expect(doctor).to_be_disabled()
        expect(doctor).to_have_attribute("title", re.compile("run %load_ext nb_ddp first"))
        expect(shared.sidebar).to_contain_text("Doctor needs that too")
        shared.run(0)
        ranks_of(shared)
        expect(shared.sidebar).to_contain_text("Ready")
        doctor.click()
        report = shared.sidebar.get_by_role("status")
        expect(report.locator("b", has_text="sidebar")).to_be_visible()
        expect(report.locator("code", has_text="--gpus N")).to_be_visible()
        assert "`" not in report.inner_text()
        shared.look("doctor")
        button(shared, "Dismiss").click()

    @pytest.mark.feature("profile")
    def test_where_the_time_goes(self, page, server):
        training = """
            %%ddp --profile
            import os, time, torch
            net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
            opt = torch.optim.SGD(net.parameters(), 1e-3)
            for step, _ in enumerate(torch.utils.data.DataLoader(range(9999))):
                time.sleep(0.03 * rank)
                opt.zero_grad(); net(torch.rand(512, 256) + rank).mean().backward(); opt.step()
                is_done = torch.tensor(float(step > 70 and os.path.exists("first")))
                torch.distributed.all_reduce(is_done)
                if is_done: break
            """
        cell = start(page, 1, training)
        waits_long = re.compile(r"steps/s.*data \d+%.*computing \d+%.*other ranks [4-9]\d%")
        expect(page.rank(0)).to_contain_text(waits_long)
        expect(cell.locator(".nb-ddp-summary")).to_contain_text("steps/s")
        expect(cell.locator(".nb-ddp-live .nb-ddp-shares")).to_contain_text(
            re.compile("rank 1.*share of the time: ■ data / ■ computing / ■ other ranks")
        )
        expect(page.rank(1)).to_have_attribute("data-straggler", "true")
        expect(page.rank(0)).to_have_attribute("data-straggler", "false")
        page.rank(1).get_by_role("button", name="rank 1").click()
        for theme in "Dark", "Light":
            page.page.emulate_media(color_scheme=theme.lower())
            expect(page.page.locator(f"body[data-jp-theme-name$={theme}]")).to_have_count(1)
            expect(page.page.locator("#jupyterlab-splash")).to_have_count(0)
            page.look(f"pace-{theme}")
            texts = page.sidebar.evaluate(LEGIBILITY)
            assert len(texts) > 20 and [it for it in texts if it["contrast"] < 4.5] == []
            assert min(it["size"] for it in texts if it["isCode"]) >= 12
        page.rank(1).get_by_role("button", name="rank 1").click()
        (server.folder / "first").touch()
        expect(cell.locator(".nb-ddp-live")).to_have_count(0)
        expect(cell).to_contain_text("Rank 1 is a straggler, mostly at line 6: time.sleep")
        picture = cell.get_by_alt_text("The ranks on one clock, over 5 steps")
        assert picture.evaluate("it => it.decode().then(() => it.naturalWidth)") > 0
        cell.locator(".nb-ddp-shares").scroll_into_view_if_needed()
        page.look("profile")

    def test_the_stack_keeps_the_users_frames_and_folds_a_librarys(self, page, server):
        deep = """
            # nb_ddp:
            import copy
            class Slow:
                def __deepcopy__(self, memo): wait_for("first")
            def nest(n, it): return nest(n - 1, [it]) if n else copy.deepcopy(it)
            nest(20, Slow());
            """
        start(page, 1, deep)
        page.rank(1).get_by_role("button", name="rank 1").click()
        stack = page.rank(1).locator(".nb-ddp-inside")
        expect(stack).to_contain_text(
            re.compile(r"line 6: nest.*\(21 times\).*41 library.*wait_for")
        )
        expect(stack.get_by_text("copy.py").first).to_be_hidden()
        stack.get_by_text("41 library frames").click()
        expect(stack.get_by_text("copy.py").first).to_be_visible()
        page.look("stack")
        assert follow(page, stack, "line 6: nest", cell=1) == "nest(20, Slow());"
        page.rank(1).get_by_role("button", name="rank 1").click()
        (server.folder / "first").touch()
        page.wait(1)

    def test_a_line_is_found_in_a_file_behind_a_tab_and_after_an_edit(self, page, server):
        (server.folder / "tools").mkdir()
        (server.folder / "tools/naps.py").write_text("def nap(wait):\n\n    wait('first')\n")
        source = "%%ddp\nfrom tools import naps\nnaps.nap(wait_for)"
        start(page, 1, source)
        page.type(1, source.replace("\n", "\n# one\n# two\n", 1))
        page.rank(1).get_by_role("button", name="rank 1").click()
        stack = page.rank(1).locator(".nb-ddp-inside")
        stack.get_by_role("button", name=re.compile("^naps.py, line 3, in nap")).click()
        expect(page.page.locator(".jp-FileEditor .cm-content")).to_be_focused()
        assert page.line_at_cursor().strip() == "wait('first')"
        page.look("file")
        assert follow(page, stack, "line 3: naps.nap", cell=1) == "naps.nap(wait_for)"
        page.rank(1).get_by_role("button", name="rank 1").click()
        (server.folder / "first").touch()
        page.wait(1)
        page.page.evaluate(
            "[...jupyterapp.shell.widgets('main')].find(it => it.title.label == 'naps.py').close()"
        )

    def test_a_line_from_before_a_call_that_holds_the_gil_is_said_to_be_old(self, page, server):
        holds = """
            %%ddp
            while not os.path.exists("first"): time.sleep(0.02)
            import ctypes
            ctypes.PyDLL(None).system(b"until [ -e second ]; do sleep 0.1; done" * rank)
            """
        start(page, 1, holds)
        expect(page.rank(1)).to_contain_text("line 2: while not")
        expect(page.rank(1)).not_to_contain_text("No answer")
        (server.folder / "first").touch()
        expect(page.rank(1)).to_contain_text("holds the GIL. Its line and stack are from before.")
        page.look("gil")
        (server.folder / "second").touch()
        page.wait(1)
        expect(page.rank(1)).not_to_contain_text("No answer")
        (server.folder / "second").unlink()

    def test_stop_asks_before_it_loses_a_variable_and_keeps_the_rest(self, page):
        made = "precious = 42 + rank; stream = (n for n in ())"
        output = start(page, 1, f"%%ddp --no-out\n{made}\nprint('made')\ntime.sleep(600)")
        expect(output).to_contain_text("made")
        ranks = ranks_of(page)
        button(page, "Stop the pool").click()
        expect(dialog(page).locator("code")).to_have_text("stream")
        expect(output).to_contain_text("You pressed Stop: the sidebar shows what happens")
        expect(output).not_to_contain_text("the pool is ready")
        page.look("question")
        dialog(page).get_by_role("button", name="Cancel").press("Escape")
        expect(dialog(page)).to_have_count(0)
        expect(page.sidebar).to_contain_text("Ready")

        # Now the question comes first, and the cell goes on until it is answered.
        output = start(page, 1, "%%ddp\nprint('again')\ntime.sleep(600)")
        expect(output).to_contain_text("again")
        button(page, "Stop the pool").click()
        lose = dialog(page).get_by_role("button", name="Stop and lose it")
        expect(lose).to_be_visible()
        expect(page.sidebar).to_contain_text("Running cell")
        lose.click()
        expect(page.sidebar).to_contain_text("The pool of 2 CPU ranks (gloo) was stopped.")
        expect(page.sidebar).to_contain_text("Lost with the ranks: the newest stream.")
        expect(page.sidebar).not_to_contain_text("%load_ext")
        page.look("stopped")
        assert are_gone(ranks)
        expect(run(page, 2, "__import__('nb_ddp').gather('precious')")).to_contain_text("[42, 43]")

    @pytest.mark.slow
    def test_a_double_click_restarts_once_and_the_loss_is_told(self, page, server):
        run(page, 1, "%%ddp --no-out\nspare = 1\nstream = (n for n in ())")
        count = """
            import nb_ddp.session.pools as pools, unittest.mock
            pools.Pool = unittest.mock.Mock(wraps=pools.Pool)
            """
        run(page, 2, count)
        button(page, "Restart the pool").dblclick()
        expect(dialog(page)).to_contain_text(re.compile(r"stream \(.*generator"))
        dialog(page).get_by_role("button", name="Restart and lose it").click()
        told = "was restarted. Lost with the ranks: the newest stream."
        expect(page.sidebar).to_contain_text(told)
        ranks = ranks_of(page)
        expect(run(page, 2, "pools.Pool.call_count, spare")).to_contain_text("(1, 1)")
        expect(page.sidebar).to_contain_text(told)
        button(page, "Restart the pool").dblclick(delay=150)
        assert are_gone(ranks)
        ranks_of(page)
        expect(run(page, 2, "pools.Pool.call_count, spare")).to_contain_text("(2, 1)")

    @pytest.mark.slow
    def test_stop_acts_before_the_next_cell_and_can_be_cancelled(self, page, server):
        ranks = ranks_of(page)
        start(page, 1, "wait_for('first')")
        button(page, "Stop the pool").click()
        expect(page.sidebar).to_contain_text("“Stop” waits for the running cell")
        page.page.reload()
        page.page.locator(".nb-ddp-status").click()
        expect(page.sidebar).to_contain_text("“Stop” waits for the running cell")
        page.look("pending")
        button(page, "Cancel").click()
        expect(page.sidebar).not_to_contain_text("waits for")
        (server.folder / "first").touch()
        page.wait_for_kernel()
        expect(run(page, 2, "%%ddp\nos.getpid()")).to_contain_text(str(ranks[0].pid))

        (server.folder / "first").unlink()
        expect(start(page, 1, "print('ordinary'); wait_for('first')")).to_contain_text("ordinary")
        gone = f"[os.path.exists(f'/proc/{{pid}}') for pid in {[each.pid for each in ranks]}]"
        queued = start(page, 2, f"%%ddp --cpus 2\n{gone}")
        button(page, "Stop the pool").click()
        expect(page.sidebar).to_contain_text("“Stop” waits for the running cell")
        assert (
            page.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus")
            == "busy"
        )
        (server.folder / "first").touch()
        expect(queued).to_contain_text("[False, False]")
        expect(page.sidebar).to_contain_text("Ready")

    def test_a_rank_that_is_killed_in_a_cell_is_told(self, page):
        expect(start(page, 1, "%%ddp\nprint('in')\ntime.sleep(600)")).to_contain_text("in")
        expect(page.rank(1)).to_contain_text("line 3")
        ranks_of(page)[1].kill()
        expect(page.sidebar).to_contain_text("was replaced: rank 1 was killed by SIGKILL.")
        page.look("killed")
        page.wait(1)

    @pytest.mark.slow
    def test_a_line_leads_to_the_cell_that_ran_and_not_an_old_one_of_its_number(self, shared):
        page = shared
        page.restart_kernel()
        page.run(0)
        run(page, 1, "def rest():\n    time.sleep(600)")
        page.restart_kernel()
        page.run(0)
        run(page, 3, "def rest():\n    time.sleep(600)")
        start(page, 4, "%%ddp\nrest()")
        line = follow(page, page.rank(0), "Cell In[2], line 2, in rest", cell=3)
        assert line.strip() == "time.sleep(600)"


def test_the_pool_of_a_closed_notebook_is_listed_and_can_be_stopped(open_page, server):
    server.write("stays.ipynb", "1")
    page = open_page("closed.ipynb", SETUP, "%%ddp\nweights = (n for n in ())")
    page.command("nb_ddp:show")
    page.run(0)
    page.run(1)
    ranks = ranks_of(page)
    page.save()
    page.command("application:close")
    expect(page.other("closed.ipynb")).to_contain_text("2 CPU ranks (gloo) · idle")

    # A page that has never had it open finds it too.
    page = open_page("stays.ipynb")
    page.command("nb_ddp:show")
    expect(page.other("closed.ipynb")).to_contain_text("2 CPU ranks (gloo) · idle")
    page.look("others")
    button(page, "Stop the pool of closed.ipynb").click()
    expect(dialog(page)).to_contain_text("Stop the pool of closed.ipynb?")
    dialog(page).get_by_role("button", name="Stop and lose it").click()
    expect(page.other("closed.ipynb")).to_contain_text("stopped. Lost with the ranks: the newest w")
    page.look("other-stopped")
    assert are_gone(ranks)


@pytest.mark.gpu_pool
@pytest.mark.slow
def test_the_gauges_show_each_ranks_own_card(open_page, server):
    for card in range(4) if faults.is_simulated() else ():
        Path(server.env["SIMULATED_MACHINE"], f"busy-{card}").write_text(f"7{card}")
    fill = """
        %%ddp --gpus 2
        import torch
        block = torch.empty((rank + 1) * 128 << 20, dtype=torch.uint8, device=device)
        time.sleep(600)
        """
    page = open_page("gauges.ipynb", "%load_ext nb_ddp\nimport time", fill)
    page.command("nb_ddp:show")
    page.run(0)
    page.start(1)
    gauge = r"physical (\d).*GPU 7\1" if faults.is_simulated() else r"GPU \d+"
    expect(page.sidebar).to_contain_text("2 GPU ranks")
    for rank in (0, 1):
        expect(page.rank(rank)).to_contain_text("line 4")
        expect(page.rank(rank)).to_contain_text(re.compile(rf"cuda:{rank}.*{gauge}%\s*VRAM"))
    page.page.wait_for_function(
        """() => {
            const text = document.querySelector(".nb-ddp-sidebar").innerText;
            const [first, second] = [...text.matchAll(/VRAM (\\d+) MiB/g)].map((it) => +it[1]);
            return first >= 128 && Math.abs(second - first - 128) < 32;
        }"""
    )
    page.look("gauges")


@pytest.mark.gpu_pool
@pytest.mark.slow_on_gpus
def test_a_stop_says_that_it_waits_for_a_slow_step(open_page):
    train = """
        %%ddp --gpus 2
        net = torch.nn.parallel.DistributedDataParallel(model.to(device))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(99):
            loss = net(torch.full((1,), 1.0 + rank, device=device))
            if step == 3: torch.cuda._sleep(10**10); print("slow")
            loss.backward(); optimizer.step(); loss.item()
        """
    page = open_page(
        "slow.ipynb", "%load_ext nb_ddp\nimport torch; model = torch.nn.Linear(1, 1)", train
    )
    page.command("nb_ddp:show")
    page.run(0)
    page.start(1)
    expect(page.cell(1).locator(".jp-OutputArea")).to_contain_text("slow")
    page.command("notebook:interrupt-kernel")
    for place in page.cell(1), page.sidebar:
        expect(place).to_contain_text("is finishing a step")
    page.look("slow-step")
    expect(page.cell(1)).to_contain_text("Every variable is still there")


@pytest.mark.gpu_pool
@pytest.mark.own_cards
@pytest.mark.slow
def test_a_cell_says_that_it_makes_room_on_the_gpu(open_page):
    prepare = """
        %load_ext nb_ddp
        import torch
        size = torch.cuda.mem_get_info()[1] // 8 // 4 // 64
        model = torch.nn.ParameterList(torch.ones(size, device="cuda") for _ in range(64))
        %ddp start --gpus 2
        """
    page = open_page("room.ipynb", prepare, "%%ddp\npass")
    page.run(0), page.start(1)
    expect(page.cell(1)).to_contain_text("making room on the GPU")
    page.look("room")
    page.wait(1)
