"""Notebooks that use other libraries print the same with `%%ddp` as in a plain kernel."""

from pathlib import Path

import pytest
from notebook_driver import Notebook

pytestmark = pytest.mark.slow

TEXT = Path(__file__).with_name("awkward_notebooks.txt").read_text()
NOTEBOOKS = dict(each.split("\n", 1) for each in TEXT.split("=== ")[1:])


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    pair = [Notebook(tmp_path_factory.mktemp("awkward")) for _ in range(2)]
    pair[1].run("%ddp start --cpus 2")
    yield pair
    for each in pair:
        each.close()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_prints_the_same(kernels, name):
    plain, ours = kernels
    printed = []
    for source in NOTEBOOKS[name].split("\n---\n"):
        expected, got = plain.run(source.removeprefix("%%ddp\n")), ours.run(source)
        lines = got.lines(1) if source.startswith("%%ddp") else got.text.splitlines()
        assert lines == expected.text.splitlines(), got.text
        printed += lines
    assert printed
