"""All advice works when it is read off the page, and pasted into a cell."""

import ast
import re
import textwrap
import time

import psutil
import pytest
from notebook_driver import PRELUDE, Cell, Notebook
from playwright.sync_api import expect
from test_advice import follow_all_advice

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.feature("map", "checkpoint")]

# The page sets a command as code. This gives it its backticks again, and opens what is folded.
READ = """index => {
    const cell = jupyterapp.shell.currentWidget.content.widgets[index];
    const area = cell.outputArea.node, marks = [];
    area.querySelectorAll("details.nb-ddp-footer").forEach(it => it.open = true);
    for (const code of area.querySelectorAll("code")) {
        marks.push(new Text("`"), new Text("`"));
        code.before(marks.at(-2));
        code.after(marks.at(-1));
    }
    const text = area.innerText;
    marks.forEach(it => it.remove());
    return { text, outputs: cell.model.outputs.toJSON() };
}"""


class OnThePage(Notebook):
    """The driver's notebook, whose cells are typed and read in Chromium."""

    def __init__(self, page):
        self._page, self.folder = page, page.server.folder
        self.run(PRELUDE)
        self._pid = self.value("os.getpid()")

    @property
    def process(self):
        return psutil.Process(self._pid)

    def start(self, source):
        self._page.type(0, source)
        self._page.page.evaluate(
            "jupyterapp.shell.currentWidget.content.widgets[0].model.clearExecution()"
        )
        self._output = self._page.start(0)
        return Cell(textwrap.dedent(source))

    def wait(self, cell, until=None, deadline=None):
        if until:
            expect(self._output).to_contain_text(until.rpartition("] ")[2])
            time.sleep(0.5)
        else:
            self._page.wait(0)
            expect(self._output.locator(".nb-ddp-live")).to_have_count(
                int(bool(re.match("%%ddp.*--background", cell.message_id)))
            )
        shown = self._page.page.evaluate(READ, 0)
        cell.text = shown["text"]
        for each in shown["outputs"]:
            if each["output_type"] == "error":
                cell.error = each["ename"]
            elif each["output_type"] == "execute_result":
                cell.result = each["data"]["text/plain"]
        if not cell.error and cell.text.startswith("UsageError"):
            cell.error = "UsageError"
        return cell

    def value(self, expression):
        return ast.literal_eval(self.run(f"({expression})").result)

    def interrupt(self):
        self._page.command("notebook:interrupt-kernel")


def test_each_piece_of_advice_works_when_it_is_pasted(open_page, new_notebook, tmp_path):
    page = open_page("advice.ipynb", f"%env NB_DDP_RUNS={tmp_path}")
    page.run(0)
    follow_all_advice(OnThePage(page), lambda: new_notebook(env={"NB_DDP_RUNS": str(tmp_path)}))
