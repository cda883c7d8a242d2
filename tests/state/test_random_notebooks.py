"""Random notebooks compute the same, whichever of their cells run on the ranks."""

import os

import pytest
from one_process import OneProcess
from random_notebooks import assert_same_as_plain

from nb_ddp.state import folding


# With two ranks that do the same, rank 1 must keep up by its routes alone.
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("seed", range(int(os.environ.get("NB_DDP_SEEDS", 12))))
@pytest.mark.parametrize("many", [folding.MANY, 2], ids=["as it is", "with tiny batches"])
def test_a_random_notebook(ranks, seed, many, monkeypatch):
    monkeypatch.setattr(folding, "MANY", many)
    assert_same_as_plain(OneProcess(1), OneProcess(ranks), "", ranks, seed)
