"""These tests run as `scripts/simulated.sh pytest tests/simulator`."""

from pathlib import Path

import pytest

from simulator import faults


def pytest_collection_modifyitems(items):
    reason = "it needs the simulated GPUs: scripts/simulated.sh pytest tests/simulator"
    for item in items:
        if Path(__file__).parent in item.path.parents and not faults.is_simulated():
            item.add_marker(pytest.mark.skip(reason=reason))
