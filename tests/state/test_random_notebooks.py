"""Random notebooks compute the same, whichever of their cells run on the ranks."""

import os

import pytest
from one_process import OneProcess
from random_notebooks import assert_same_as_plain


# With two ranks that do the same, rank 1 must keep up by its routes alone.
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("seed", range(int(os.environ.get("NB_DDP_SEEDS", 12))))
def test_a_random_notebook(ranks, seed):
    assert_same_as_plain(OneProcess(1), OneProcess(ranks), "", ranks, seed)
