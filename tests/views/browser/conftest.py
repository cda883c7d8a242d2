"""One server and one browser for all pages."""

import pytest


@pytest.fixture(scope="session")
def server(tmp_path_factory, browser, wheel):
    from jupyter_driver import Server, install_wheel

    folder = tmp_path_factory.mktemp("jupyter")
    started = Server(folder, install_wheel(wheel, folder))
    yield started
    started.close()


@pytest.fixture(scope="session")
def browser():
    from jupyter_driver import chromium

    with chromium() as launched:
        yield launched


@pytest.fixture
def open_page(server, browser):
    """Opens a new notebook of these cells, in a JupyterLab workspace of its own by default."""
    from jupyter_driver import Page

    pages = []
    for gate in ("first", "second"):
        (server.folder / gate).unlink(missing_ok=True)

    def make(name, *sources, app="lab", **options):
        if sources:
            server.write(name, *sources)
        place = f"lab/workspaces/{name.partition('.')[0]}/tree" if app == "lab" else app
        pages.append(Page(browser, server, f"{place}/{name}", **options))
        return pages[-1]

    yield make
    for page in pages:
        page.close()
