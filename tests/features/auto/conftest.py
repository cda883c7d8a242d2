import oracle
import pytest
from notebook_driver import Notebook


@pytest.fixture(scope="module")
def auto_notebook(tmp_path_factory):
    """Its own, since the oracle's cells start CUDA in the kernel."""
    notebook = Notebook(tmp_path_factory.mktemp("auto"), prelude=oracle.PRELUDE)
    yield notebook
    notebook.close()
