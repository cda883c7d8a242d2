"""Notes the random tensors that one training step makes, with the state that they came from."""

import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import xxhash

from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals.autograd import hide_from_compiler, may_use_tensors
from nb_ddp.model.notes import Draw
from nb_ddp.rank import stacks
from nb_ddp.rank.audit.context import AuditContext

_SHAPED_BY_DATA = {"rand_like", "randn_like", "randint_like"}
_FUNCTIONS = _SHAPED_BY_DATA | {"rand", "randn", "randint", "normal", "normal_", "uniform_"}
_FUNCTIONS |= {"bernoulli", "poisson"}
_TWISTER_WORDS = 624
_WORDS_OF_A_DECISION = 24
_MOST_EVENTS = 50_000
_MOST_DRAWS = 8


class NoiseAudit:
    """Watches one step's calls with `sys.setprofile`, so that torch's functions need no patch."""

    def __init__(self) -> None:
        self.context: AuditContext | None = None
        self._events = self._draws = 0
        self._before: tuple[bytes, ...] = ()
        self._numpy: tuple[bytes, int] | None = None
        self._watcher = self._watch
        self._set_compiler: Any = None

    def begin(self, context: AuditContext) -> None:
        is_useful = "noise" in context.checks and torch.distributed.get_world_size() > 1
        if not is_useful or sys.getprofile() is not None:
            return
        self._set_compiler = hide_from_compiler(self._watch.__code__)
        if self._set_compiler:
            self.context, self._events, self._draws = context, 0, 0
            self._numpy = _numpy_state()
            sys.setprofile(self._watcher)

    def end(self) -> None:
        self._see_numpy()
        self.context, self._before = None, ()
        if sys.getprofile() is self._watcher:
            sys.setprofile(None)

    def without_watching(self, call: Any, argument: Any) -> Any:
        """Runs the call unwatched.

        Loading has its own audit, and a forked worker would never stop.
        """
        if sys.getprofile() is not self._watcher:
            return call(argument)
        sys.setprofile(None)
        self._see_numpy()
        try:
            return call(argument)
        finally:
            self._numpy = _numpy_state()
            sys.setprofile(self._watcher)

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        self._events += 1
        is_draw = event[:2] == "c_" and function.__name__ in _FUNCTIONS
        if not (is_draw or self._events > _MOST_EVENTS):
            return
        compiler = self._set_compiler(None)
        try:
            if (context := self.context) and is_draw:
                with context.guard():
                    self._see(context, frame, event, function.__name__)
            if self._events > _MOST_EVENTS or self._draws >= _MOST_DRAWS:
                self.end()
        finally:
            self._set_compiler(compiler)

    def _see(self, context: AuditContext, frame: FrameType, event: str, function: str) -> None:
        before, self._before = self._before, ()
        if event == "c_call" and _is_input(frame, function, context):
            self._before = _states()
        elif event == "c_return" and before:
            states = enumerate(zip(before, _states(), strict=False))
            for place, (old, new) in states:
                # One number is a decision, such as which layer to skip, and the ranks may share it.
                if old != new and (place or function in _SHAPED_BY_DATA or not _is_one(old, new)):
                    self._draws += 1
                    digest = xxhash.xxh3_128_digest(old)
                    context.note(Draw(function, stacks.calling_line(), context.peers, digest))

    def _see_numpy(self) -> None:
        """Measures how far NumPy's stream has moved, since a profile function misses its calls."""
        context, old, self._numpy = self.context, self._numpy, None
        if context and context.has_loader and old and (new := _numpy_state()):
            words = new[1] - old[1] + _TWISTER_WORDS * (new[0] != old[0])
            if words > _WORDS_OF_A_DECISION:
                digest = xxhash.xxh3_128_digest(new[0], seed=new[1])
                context.note(Draw("numpy.random", None, context.peers, digest))


def _numpy_state() -> tuple[bytes, int] | None:
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state(legacy=False)["state"] if numpy else {}
    return (state["key"].tobytes(), state["pos"]) if "pos" in state else None


def _is_input(frame: FrameType, function: str, context: AuditContext) -> bool:
    """Whether this draw is noise that goes into the model, and not dropout or initial weights.

    In a cell with no DataLoader, a new random tensor is taken to be synthetic data.
    """
    module, code = frame.f_globals.get("__name__", ""), frame.f_code
    is_torchs = module.startswith("torch.") and not module.startswith("torch.distributions")
    if is_torchs or "drop" in getattr(code, "co_qualname", code.co_name).lower():
        return False
    return (context.has_loader or function in _SHAPED_BY_DATA) and may_use_tensors()


def _states() -> tuple[bytes, ...]:
    on_gpu = [runtime.random_state(torch)] if runtime.is_started(torch) else []
    return bytes(torch.get_rng_state().tolist()), *on_gpu


def _is_one(before: bytes, after: bytes) -> bool:
    """Whether the CPU's generator has advanced as far as drawing a single number would take it."""
    generator = torch.Generator("cpu")
    for make, times in (torch.rand, 1), (torch.rand, 2), (torch.randn, 1):
        generator.set_state(torch.frombuffer(bytearray(before), dtype=torch.uint8))
        make(times, generator=generator, dtype=torch.float32, device="cpu")
        if bytes(generator.get_state().tolist()) == after:
            return True
    return False


def augmentation_digest() -> Callable[[], bytes | None]:
    """Returns a function to call after loading a batch, which digests the random streams it used.

    A sample may seed a stream from its index, so the digest uses the seed that is there afterwards.
    """

    def read() -> list[tuple[Any, Any]]:
        words = random.getstate()[1]
        found = [(torch.get_rng_state().tolist(), torch.initial_seed()), (words, words[:-1])]
        if numpy := sys.modules.get("numpy.random"):
            state = numpy.get_state(legacy=False)
            key = state["state"].get("key", ())
            found.append(((list(key), state["state"].get("pos")), list(key)))
        return found

    before = read()

    def digest() -> bytes | None:
        pairs = list(zip(before, read(), strict=False))
        used = [new[1] for old, new in pairs if old[0] != new[0]]
        place = before[0][0] if pairs[0][0][0] != pairs[0][1][0] else None
        return xxhash.xxh3_128_digest(repr((used, place)).encode()) if used else None

    return digest
