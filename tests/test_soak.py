import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.timeout(400)
def test_a_short_soak():
    soak = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/soak.py"))["soak"]
    result = soak(ranks=2, cells=24, seed=1)
    assert result.faults == []
    assert len(result.kinds) >= 7
    assert [descriptors for descriptors, _ in result.growth().values() if descriptors > 0] == []


@pytest.mark.timeout(400)
def test_a_short_soak_of_long_runs():
    soak = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/soak_long_runs.py"))[
        "soak"
    ]
    result = soak(runs=16, seed=0)
    assert result.faults == []
    assert sum("kill" in kind for kind in result.kinds) >= 2
