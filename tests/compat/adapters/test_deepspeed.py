"""DeepSpeed's ZeRO stages. `scripts/test_versions.sh libraries` installs it."""

from importlib.util import find_spec

import pytest
from sharding_recipes import RECIPES
from test_frameworks_that_shard import check, pytestmark  # noqa: F401

if not find_spec("deepspeed"):
    pytest.skip("scripts/test_versions.sh libraries runs them", allow_module_level=True)


@pytest.mark.parametrize("name", [each for each in RECIPES if each.startswith("deepspeed")])
def test_it_runs_as_a_script_does_and_again_and_after_an_interrupt(nb, ranks, tmp_path, name):
    check(nb, ranks, tmp_path, name)
