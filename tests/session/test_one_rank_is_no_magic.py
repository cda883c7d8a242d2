"""Random notebooks compute the same with `%%ddp --cpus 1` on some cells as in a plain kernel."""

import contextlib
import os

import pytest
from notebook_driver import Notebook
from random_notebooks import assert_same_as_plain

SEEDS = range(int(os.environ.get("NB_DDP_SEEDS", 12)))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with contextlib.closing(Notebook(tmp_path_factory.mktemp("plain"))) as notebook:
        yield notebook


# With two ranks that do the same, rank 1 must keep up by its routes alone. With a tiny limit, most
# results are fetched only when an ordinary cell reads them.
@pytest.fixture(scope="module", params=[(1, 1 << 30), (1, 150), (2, 1 << 30)], ids=str)
def mixed(request, tmp_path_factory):
    ranks, limit = request.param
    with contextlib.closing(Notebook(tmp_path_factory.mktemp("mixed"))) as notebook:
        notebook.run(f"%ddp start --cpus {ranks}\n%config DDP.return_limit = {limit}")
        yield notebook, ranks


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow("(1,")
def test_a_random_notebook(plain, mixed, seed):
    notebook, ranks = mixed
    assert_same_as_plain(plain, notebook, f"--cpus {ranks}", ranks, seed)
