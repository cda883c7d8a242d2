"""The output under a cell. Most tests share a page, and bring their own cell."""

import base64
import json
import re

import pytest
from jupyter_driver import SETUP, Page, Server
from playwright.sync_api import expect

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="class")
def shared(server, browser):
    server.write("output.ipynb", SETUP, "")
    page = Page(browser, server, "lab/workspaces/output/tree/output.ipynb")
    page.run(0)
    yield page
    page.close()


@pytest.fixture
def page(shared, server):
    (server.folder / "first").unlink(missing_ok=True)
    yield shared
    finish(shared)


def start(page, source):
    page.type(1, source)
    return page.start(1)


def finish(page):
    (page.server.folder / "first").touch()
    page.wait(1)


def pictures(output):
    return output.locator("img:visible")


class TestOnOnePage:
    def test_a_selection_outlasts_moving_bars_and_equal_bars_keep_their_lines(self, page):
        output = start(
            page,
            """
            %%ddp
            print("copy this line")
            import torch.distributed as dist
            for n in range(40):
                dist.barrier()
                print(f"\\rstep {n} {'same' if n % 4 else rank}", end="")
                time.sleep(0.1)
            """,
        )
        panel = output.get_by_role("tabpanel")
        expect(panel.get_by_text("step")).to_have_count(2)
        panel.get_by_text("copy this line").click(click_count=3)
        seen = panel.evaluate(
            """async (panel) => {
                const [texts, heights] = [new Set(), new Set()];
                while (texts.size < 4 && panel.isConnected) {
                    texts.add(panel.innerText);
                    heights.add(panel.clientHeight);
                    await new Promise(requestAnimationFrame);
                }
                return [getSelection().toString().trim(), heights.size, [...texts]];
            }"""
        )
        assert seen[:2] == ["copy this line", 1] and len(seen[2]) == 4
        assert any(text.count("same") == 2 for text in seen[2])
        expect(output.get_by_text("not finished")).to_be_hidden()

    def test_the_panel_follows_figures_and_each_fits(self, page):
        output = start(
            page,
            """
            %%ddp --ranks 0
            import matplotlib.pyplot as plt
            for epoch in range(4):
                plt.figure(figsize=(6, 9)); plt.plot([0, epoch]); plt.show()
                print("after epoch", epoch); time.sleep(0.4)
            wait_for("first")
            """,
        )
        panel = output.get_by_role("tabpanel")
        expect(panel.get_by_text("after epoch 3")).to_be_in_viewport(ratio=0.9)
        expect(pictures(panel).last).to_be_in_viewport(ratio=0.99)
        page.look("figures")

    def test_a_photo_is_scaled_and_pushes_out_nothing(self, page):
        output = start(
            page,
            """
            %%ddp --ranks 0
            import io, IPython.display as shown, PIL.Image
            display(PIL.Image.new("RGB", (40, 30), "red"))
            photo = PIL.Image.frombytes("RGB", (3900, 2600), os.urandom(3900 * 2600 * 3))
            photo.save(file := io.BytesIO(), "jpeg", quality=98)
            display(shown.Image(file.getvalue()))
            display(shown.HTML("x" * (9 << 20)))
            del photo, file
            """,
        )
        page.wait(1)
        expect(output).to_contain_text("A display of 9.0 MiB is not shown: the limit is 8.0 MiB")
        widths = "all => Promise.all(all.map((it) => it.decode().then(() => it.naturalWidth)))"
        assert pictures(output).evaluate_all(widths) == [40, 1600]
        page.look("photo")

    def test_an_error_has_the_editors_line(self, page):
        expect(start(page, "%%ddp\npass\n1 / 0")).to_contain_text("line 3: 1 / 0")

    def test_ticks_are_distinct_and_readable(self, page):
        output = start(
            page,
            """
            %%ddp
            for n in range(101): nb_ddp.log(step=1_000_000 + n, accuracy=0.9999 + n * 2e-7)
            """,
        )
        page.wait(1)
        svg = base64.b64decode(pictures(output).get_attribute("src").partition(",")[2]).decode()
        ticks = re.findall(">([^<]+)</text>", svg)
        assert len(set(ticks)) == len(ticks) and {"0.999910", "1,000,040"} <= set(ticks)
        page.look("ticks")

    def test_a_last_figure_comes_once_and_markdown_and_maths_are_set(self, page):
        output = start(
            page,
            r"""
            %%ddp
            import matplotlib.pyplot as plt
            from IPython.display import Markdown, Math
            display(Markdown("**bold** and $a_1 + a_2$"), Math(r"\frac{1}{2}"))
            print("from $5 to $6")
            wait_for("first")
            figure = plt.figure(figsize=(2, 1)); plt.plot([1, 2])
            figure
            """,
        )
        for place in (output.get_by_role("tabpanel"), output):
            expect(place.locator("strong:visible")).to_have_text("bold")
            expect(place.locator("mjx-container:visible")).to_have_count(2)
            expect(place.get_by_text("from $5 to $6").first).to_be_visible()
            page.look("maths")
            finish(page)
        expect(pictures(output)).to_have_count(1)

    @pytest.mark.slow
    def test_pdb_answers_at_each_prompt_and_quits_quietly(self, page):
        output = start(page, "%%ddp\nimport pdb\nif rank: pdb.set_trace()\nprint('went on')")
        for command in ("p 6 * 7", "q"):
            expect(output.get_by_role("textbox")).to_have_count(1)
            output.get_by_role("textbox").fill(command)
            output.get_by_role("textbox").press("Enter")
            expect(output).to_contain_text(re.compile(r"p 6 \* 7\s*\[rank 1\] 42"))
        page.wait(1)
        expect(output).to_contain_text("quit in the debugger on rank 1")
        expect(output).not_to_contain_text(re.compile("failed|bdb"))
        page.look("pdb")

    @pytest.mark.slow
    def test_a_run_whose_kernel_was_restarted_is_marked_and_keeps_its_output(self, shared, server):
        page = shared
        output = start(page, "%%ddp\nprint('so far'); nb_ddp.log(loss=3); time.sleep(600)")
        expect(output.locator("img[alt='Chart of loss 3']")).to_have_count(2)  # one is hidden
        page.save()
        file = server.folder / "output.ipynb"
        (server.folder / "saved-early.ipynb").write_text(file.read_text())
        page.restart_kernel()
        check_ended(output)
        page.look("ended")
        page.save()
        assert "widget-view" not in json.dumps(json.loads(file.read_text())["cells"])
        page.page.reload()
        check_ended(output)
        page.command("docmanager:open", path="saved-early.ipynb")
        page.page.wait_for_function("jupyterapp.shell.currentWidget.context.path[0] === 's'")
        check_ended(page.cell(1).locator(".jp-OutputArea"))


def check_ended(output):
    expect(output).to_contain_text("ended with its kernel")
    expect(output.get_by_text("so far")).to_be_visible()
    expect(output.get_by_role("img", name="Chart of loss 3")).to_be_visible()
    assert not re.search("running|model not found|not finished", output.inner_text())


@pytest.mark.parametrize("lacking", ["anywidget", "@jupyter-widgets/jupyterlab-manager"])
@pytest.mark.slow("@")
def test_a_page_that_cannot_draw_the_widget_has_live_output(server, browser, tmp_path, lacking):
    """As with a server in another environment, which lacks our extension too."""
    settings = tmp_path / "JUPYTER_CONFIG_DIR/labconfig"
    settings.mkdir(parents=True)
    disabled = {"disabledExtensions": dict.fromkeys([lacking, "nb_ddp"], True)}
    (settings / "page_config.json").write_text(json.dumps(disabled))
    bare = Server(tmp_path, {"PYTHONPATH": server.env["PYTHONPATH"]})
    try:
        stages = "%%ddp\nprint('one'); wait_for('first')\nprint('two'); wait_for('second')"
        bare.write("bare.ipynb", SETUP, stages)
        page = Page(browser, bare, "lab/tree/bare.ipynb")
        page.run(0)
        output = page.start(1)
        for words, gate in (("one", "first"), ("two", "second")):
            expect(output.locator("pre", has_text=words)).to_be_visible()
            expect(output.get_by_text("not finished at")).to_be_visible()
            assert not re.search("error|widget|model", output.inner_text(), re.IGNORECASE)
            page.look(f"bare-{lacking[:3]}")
            (bare.folder / gate).touch()
        expect(output).to_contain_text("✓")
        page.close()
    finally:
        bare.close()
