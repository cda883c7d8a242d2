"""Drives real JupyterLab and Notebook 7 in Chromium."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import textwrap
import time

import nbformat
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

DEADLINE = 90
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
SETUP = """
    %load_ext nb_ddp
    %ddp start --cpus 2
    import os, time, nb_ddp
    def wait_for(name):
        while not os.path.exists(name): time.sleep(0.02)
    """
expect.set_options(timeout=DEADLINE * 1000)


def install_wheel(wheel, folder):
    """Installs it apart. Returns the environment in which it is used."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    site = folder / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True, timeout=100)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "JUPYTER_PATH": str(site / "share" / "jupyter")}


@contextlib.contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        if not (path or os.path.exists(playwright.chromium.executable_path)):
            pytest.skip("they need Chromium on PATH, or its path in CHROMIUM")
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


class Server:
    """One server has both JupyterLab and Notebook 7."""

    def __init__(self, folder, env):
        self.folder = folder / "notebooks"
        self.folder.mkdir()
        self.token = secrets.token_hex()
        homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        self.env = {**os.environ, **{name: str(folder / name) for name in homes}, **env}
        self.env["JUPYTER_TOKEN"] = self.token
        self.env.pop("PYTEST_CURRENT_TEST", None)
        settings = folder / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        (settings / "themes.jupyterlab-settings").write_text('{"adaptive-theme": true}')
        flags = [
            *(
                "--no-browser",
                "--allow-root",
                "--ip=127.0.0.1",
                "--port=0",
                "--expose-app-in-browser",
            ),
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        self.log = folder / "server.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *flags]
            self.process = psutil.Popen(
                command, cwd=self.folder, env=self.env, stderr=log, stdout=log
            )
        info, end = (
            folder / f"JUPYTER_RUNTIME_DIR/jpserver-{self.process.pid}.json",
            time.time() + DEADLINE,
        )
        while not (info.exists() and info.read_text().endswith("}")):
            if time.time() > end or self.process.poll() is not None:
                self.close()
                raise AssertionError(self.log.read_text())
            time.sleep(0.1)
        self.url = json.loads(info.read_text())["url"]

    def write(self, name, *sources):
        cells = [nbformat.v4.new_code_cell(textwrap.dedent(each).strip()) for each in sources]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / name)

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [self.process, *self.process.children(recursive=True)]
            self.process.terminate()
            for survivor in psutil.wait_procs(processes, timeout=15)[1]:
                survivor.kill()


class Page:
    def __init__(
        self, browser, server, path, width=1400, height=900, scale=1, url=None, is_busy=False
    ):
        self.server = server
        size = {"width": width, "height": height}
        self.page = browser.new_context(viewport=size, device_scale_factor=scale).new_page()
        self.page.set_default_timeout(DEADLINE * 1000)
        self.page.on("dialog", lambda dialog: dialog.accept())  # about unsaved changes
        self._address = f"{url or server.url}{path}?token={server.token}"
        self.page.goto(self._address)
        self.sidebar = self.page.locator(".nb-ddp-sidebar")
        if not is_busy:
            self.wait_for_kernel()

    def close_tab(self):
        self.page.goto("about:blank")

    def reopen(self):
        self.page.goto(self._address)

    def wait_for_kernel(self):
        self.page.wait_for_function(
            """() => {
                const notebook = window.jupyterapp?.shell.currentWidget;
                const kernel = notebook?.sessionContext?.session?.kernel;
                return kernel?.connectionStatus === "connected" && kernel.status === "idle";
            }"""
        )
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.ready")

    def command(self, name, **args):
        self.page.evaluate("([n, a]) => void jupyterapp.commands.execute(n, a)", [name, args])

    def cell(self, index):
        return self.page.locator(".jp-Notebook:visible .jp-Cell").nth(index)

    def start(self, index):
        self.page.evaluate("i => jupyterapp.shell.currentWidget.content.activeCellIndex = i", index)
        self.command("notebook:run-cell")
        return self.cell(index).locator(".jp-OutputArea")

    def run(self, index):
        output = self.start(index)
        self.wait(index)
        return output

    def wait(self, index):
        self.page.wait_for_function(
            """i => {
                const { model } = jupyterapp.shell.currentWidget.content.widgets[i];
                return model.executionCount && model.executionState !== "running";
            }""",
            arg=index,
        )

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def rank(self, number):
        return self.sidebar.locator(".nb-ddp-rank").nth(number)

    def other(self, name):
        return self.sidebar.get_by_role("listitem", name=name)

    def type(self, index, source):
        """Replaces a cell's text."""
        script = """([i, text]) => jupyterapp.shell.currentWidget.content.widgets[i]
            .model.sharedModel.setSource(text)"""
        self.page.evaluate(script, [index, textwrap.dedent(source).strip()])

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def line_at_cursor(self):
        script = "getSelection().anchorNode.parentElement.closest('.cm-line').innerText"
        return self.page.evaluate(script)

    def look(self, name):
        """With SCREENSHOTS set to a folder, a picture for a person to check."""
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{name}.png")

    def close(self):
        self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        self.page.context.close()


def button(page, name):
    return page.sidebar.get_by_role("button", name=name)


def ranks_of(page):
    expect(page.rank(1)).to_contain_text("pid")
    expect(page.rank(0)).to_contain_text("pid")
    return [psutil.Process(int(pid)) for pid in re.findall(r"pid (\d+)", page.sidebar.inner_text())]


def are_gone(processes):
    return not psutil.wait_procs(processes, timeout=DEADLINE)[1]
