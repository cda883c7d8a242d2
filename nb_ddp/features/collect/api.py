"""The function that the user calls."""

import sys
from typing import Any

from nb_ddp.errors import PreflightError


def collect(values: Any, loader: Any) -> Any:
    """On every rank: all ranks' values in the data set's order, without the sampler's padding.

    `values` has an entry for each sample of this rank's latest pass over `loader`. It is a tensor,
    an array or a list, a list of batches of those, or a dict or a tuple of such columns.
    """
    if (module := sys.modules.get("nb_ddp.features.collect.rank")) is None:
        raise PreflightError("nb_ddp.collect is for the ranks. Call it in a %%ddp cell.")
    return module.Collector.current.collect(values, loader)
