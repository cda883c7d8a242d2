import shutil

import pytest
import twins
from notebook_driver import Notebook


@pytest.fixture(scope="module")
def twin_notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    notebook = Notebook(folder, env={"NB_DDP_RUNS": str(folder / "runs")}, prelude=twins.PRELUDE)
    yield notebook
    notebook.close()


@pytest.fixture
def kernel(twin_notebook):
    """One with a folder of checkpoints of its own, which is empty."""
    shutil.rmtree(twin_notebook.folder / "runs", ignore_errors=True)
    return twin_notebook
