"""Which tests a run takes, by their markers. `pyproject.toml` describes each marker."""

from importlib import metadata

from simulator import faults

from nb_ddp.model import features

TORCH = tuple(map(int, metadata.version("torch").split(".")[:2]))


def is_marked(item, name):
    """A marker with arguments holds for the cases whose ids begin with one of them."""
    case = item.callspec.id if hasattr(item, "callspec") else ""
    return any(not mark.args or case.startswith(mark.args) for mark in item.iter_markers(name))


def is_slow(item, on_gpus):
    is_slow_here = on_gpus and is_marked(item, "slow_on_gpus")
    return is_slow_here or is_marked(item, "slow") or "[ipykernel6" in item.nodeid


def is_for_gpus(item):
    is_for_a_pool = is_marked(item, "any_pool") or is_marked(item, "gpu_pool")
    return is_for_a_pool or item.path.parent.name in ("gpu", "simulator")


def is_taken(item, on_gpus, is_quick):
    needed = {name for mark in item.iter_markers("feature") for name in mark.args}
    return (
        (is_for_gpus(item) if on_gpus else not is_marked(item, "gpu_pool"))
        and not (is_marked(item, "real_gpu") and (faults.is_simulated() or not on_gpus))
        and not (is_quick and is_slow(item, on_gpus))
        and not (TORCH < (2, 8) and is_marked(item, "from_torch_2_8"))
        and not (TORCH >= (2, 15) and is_marked(item, "before_torch_2_15"))
        and needed <= set(features.REGISTERED)
    )
