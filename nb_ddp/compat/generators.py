"""Explicit random generators of Python, NumPy or torch, such as one from `default_rng(0)`."""

import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import xxhash

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat import random_streams


def among(objects: Iterable[Any]) -> list[Any]:
    """The generators among these objects, each once, without the libraries' global generators."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    kinds: tuple[type, ...] = (random.Random, *([torch.Generator] if torch else ()))
    kinds += (numpy.Generator, numpy.RandomState) if numpy else ()
    found = {id(each): each for each in objects if issubclass(type(each), kinds)}
    for each in vars(random)["_inst"], torch and torch.default_generator:
        found.pop(id(each), None)
    return [
        each
        for each in found.values()
        if not (isinstance(each, random.SystemRandom) or (numpy and random_streams.is_numpys(each)))
    ]


def draw_seed(generator: Any) -> int:
    if hasattr(generator, "manual_seed"):
        torch = sys.modules["torch"]
        return int(torch.randint(1 << 31, (), generator=generator, device=generator.device))
    return int(generator.random() * 2**31)


def seed(generator: Any, number: int) -> None:
    if bits := getattr(generator, "bit_generator", None):
        bits.state = type(bits)(number % 2**32).state
    else:
        (getattr(generator, "manual_seed", None) or generator.seed)(number % 2**32)


def _state(generator: Any) -> tuple[Any, Callable[[Any], object]]:
    """The generator's state, and the function that sets that state."""
    if bits := getattr(generator, "bit_generator", None):
        return bits.state, functools.partial(setattr, bits, "state")
    if isinstance(generator, random.Random):
        return generator.getstate(), generator.setstate
    return generator.get_state(), generator.set_state


def read(generator: Any) -> Any:
    return _state(generator)[0]


def write(generator: Any, state: Any) -> None:
    _state(generator)[1](state)


def saved(generator: Any) -> Callable[[], object]:
    """Saves the generator's state, and returns a function that restores it."""
    return functools.partial(write, generator, read(generator))


def fingerprint(generator: Any) -> int:
    state = read(generator)
    is_tensor = hasattr(state, "data_ptr")
    content = bytes_at(state.data_ptr(), len(state)) if is_tensor else pickle.dumps(state)
    return xxhash.xxh3_64_intdigest(content)


@dataclass
class Sent:
    """A generator that has come from the kernel."""

    generator: Any
    state: int
    """The generator's fingerprint when it was last checked."""
    is_seeded: bool = False
    """Whether a cell has seeded the generator on the ranks."""
    batches: int = 0


def sent_among(objects: dict[int, Any]) -> dict[int, Sent]:
    """The CPU generators among these objects. A DataLoader's worker must not touch a GPU's."""
    ids = {id(it) for it in among(objects.values()) if str(getattr(it, "device", "cpu")) == "cpu"}
    return {key: Sent(it, fingerprint(it)) for key, it in objects.items() if id(it) in ids}
