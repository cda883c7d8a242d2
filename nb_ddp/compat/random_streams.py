"""The global random streams of Python, NumPy, torch and this process's GPU, as plain data."""

import random
import sys
from collections.abc import Callable, Collection
from typing import Any

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat.accelerators import runtime

State = dict[str, Any]


def _of_numpy(module: Any) -> Any:
    name, keys, *rest = module.get_state()
    return name, keys.tobytes(), *rest


def _set_numpy(module: Any, state: Any) -> None:
    module.set_state((state[0], list(memoryview(state[1]).cast("I")), *state[2:]))


def _of_torch(torch: Any) -> bytes:
    state = torch.get_rng_state()
    return bytes(bytes_at(state.data_ptr(), len(state)))


def _set_torch(torch: Any, state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


STREAMS: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "random": ("random", lambda _: random.getstate(), lambda _, it: random.setstate(it)),
    "numpy random": ("numpy.random", _of_numpy, _set_numpy),
    "torch random": ("torch", _of_torch, _set_torch),
    "gpu random": ("torch", runtime.random_state, runtime.set_random_state),
}
"""Each stream's module, and the functions that take that module to get and to set the state."""


def read() -> State:
    """The states of the streams whose library is imported, and the GPU's if it is initialized."""
    has_gpu = runtime.is_started(sys.modules["torch"])
    return {
        name: get(sys.modules[module])
        for name, (module, get, _) in STREAMS.items()
        if module in sys.modules and (has_gpu or name != "gpu random")
    }


def write(state: State) -> None:
    for name, (module, _, put) in STREAMS.items():
        if name in state and module in sys.modules:
            put(sys.modules[module], state[name])


def seed(*ingredients: int) -> None:
    """Seeds every stream. Calls that differ only in the last ingredient get different streams."""
    number, torch = hash(ingredients[:-1]) + 0x9E3779B1 * ingredients[-1], sys.modules["torch"]
    random.seed(number % 2**32)
    torch.default_generator.manual_seed(number % 2**32)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(~number % 2**32)  # torch uses the same algorithm, so the seed must differ
    runtime.seed(torch, number % 2**32)


def advance(names: Collection[str]) -> None:
    """Draws once from each named stream, so that the ranks get different noise in the next cell.

    The ranks derive their noise from these streams. A GPU's noise derives from the CPU's stream
    too.
    """
    if "random" in names:
        random.random()
    if "numpy random" in names and (numpy := sys.modules.get("numpy.random")):
        numpy.random()
    if {"torch random", "gpu random"} & {*names} and (torch := sys.modules.get("torch")):
        torch.rand((), device="cpu")


def is_numpys(generator: Any) -> bool:
    """Whether this is NumPy's global generator."""
    return generator is sys.modules["numpy.random"].mtrand._rand
