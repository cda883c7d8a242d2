"""One library's global generator, and the extra generators that are used with it during a cell."""

import contextlib
import pickle
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from nb_ddp.base.raw import bytes_at
from nb_ddp.compat.internals.autograd import is_in_backward
from nb_ddp.rank.randomness.purposes import Purpose

_REMEMBERED_STATES = 512
_SEED_BYTES = 8
_DECIDE_THE_DRAWS = (
    *("is_split", "is_seeded", "has_drawn_own"),
    *("_cells", "_origin", "_peer", "_own_at_first"),
)


class Stream(ABC):
    def __init__(self) -> None:
        self.is_split = False
        self.is_seeded = False
        """Whether a cell has seeded it.

        It then acts as under torchrun, until the kernel sets it.
        """
        self.has_drawn_own = False
        self._is_in_cell = False
        self._cells = 0
        self._origin = b""
        self._peer = 0
        self._generators: dict[Purpose, Any] = {}
        self._handed_out: deque[tuple[Any, bool, dict[Purpose, Any]]]
        self._handed_out = deque(maxlen=_REMEMBERED_STATES)

    @abstractmethod
    def _global_state(self) -> bytes: ...

    @abstractmethod
    def _make(self, seed: int) -> Any: ...

    @abstractmethod
    def _read(self, generator: Any) -> Any: ...

    @abstractmethod
    def _write(self, generator: Any, state: Any) -> None: ...

    def _as_bytes(self, state: Any) -> bytes:
        return pickle.dumps(state)

    def note_written(self) -> None:
        """Notes that the kernel has set the global generator's state."""
        self.is_seeded, self._cells = False, 0

    def begin(self, peer: int) -> None:
        self._is_in_cell, self.is_split, self.has_drawn_own = True, not self.is_seeded, False
        self._cells += 1
        self._origin, self._peer, self._generators = self._global_state(), peer, {}

    def end(self) -> None:
        self._is_in_cell = self.is_split = False

    def join(self, peer: int) -> None:
        """From now on, draws the same noise as the other ranks with that peer number."""
        self._peer = peer
        self._generators.pop("own", None)

    def _seed_for(self, purpose: Purpose) -> int:
        common = xxhash.xxh3_64_intdigest(self._origin + purpose.encode(), self._cells)
        return (common + 0x9E3779B1 * self._peer * (purpose == "own")) % 2**32

    def generator(self, purpose: Purpose) -> Any:
        if purpose not in self._generators:
            self.has_drawn_own = True
            self._generators[purpose] = self._make(self._seed_for(purpose))
        return self._generators[purpose]

    def read(self) -> tuple[dict[str, Any], dict[Purpose, Any]]:
        """All that it holds beside the global generator."""
        facts = {name: getattr(self, name) for name in _DECIDE_THE_DRAWS if hasattr(self, name)}
        return facts, {name: self._read(each) for name, each in self._generators.items()}

    def write(self, facts: dict[str, Any], states: dict[Purpose, Any]) -> None:
        vars(self).update(facts)
        self._generators = {name: self._make(0) for name in states}
        for name, each in self._generators.items():
            self._write(each, states[name])

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """For our own use of the global generator's state."""
        was, self._is_in_cell = self._is_in_cell, False
        try:
            yield
        finally:
            self._is_in_cell = was

    def note_seed(self) -> None:
        if self._is_in_cell:
            self.is_seeded, self.is_split = True, False

    def note_read(self, state: Any) -> None:
        """Saves the extra generators too, since restoring this state must repeat every draw."""
        if self._is_in_cell:
            others = {name: self._read(each) for name, each in self._generators.items()}
            self._handed_out.appendleft((state, self.is_seeded, others))

    def note_set(self, state: Any) -> None:
        if not self._is_in_cell:
            return
        found = next((it for it in self._handed_out if it[0] is state), None)
        if found is None and not is_in_backward():
            content = self._as_bytes(state)
            found = next((it for it in self._handed_out if self._as_bytes(it[0]) == content), None)
            if found is None:
                self.note_seed()
        if found:
            _, self.is_seeded, others = found
            self.is_split = not self.is_seeded
            self._generators = {it: self._generators.get(it) or self._make(0) for it in others}
            for name, each in self._generators.items():
                self._write(each, others[name])


class PythonStream(Stream):
    """Python's global generator serves the draws that all ranks share."""

    def _global_state(self) -> bytes:
        return pickle.dumps(random.getstate())

    def _make(self, seed: int) -> Any:
        return random.Random(seed)

    def _read(self, generator: Any) -> Any:
        return generator.getstate()

    def _write(self, generator: Any, state: Any) -> None:
        generator.setstate(state)


class NumpyStream(Stream):
    """NumPy's global generator serves the shared draws, since scikit-learn uses it directly."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = module

    def _global_state(self) -> bytes:
        state = self._module.get_state(legacy=False)["state"]
        return repr(
            [it.tobytes() if hasattr(it, "shape") else it for it in state.values()]
        ).encode()

    def _make(self, seed: int) -> Any:
        return self._module.RandomState(seed)

    def _read(self, generator: Any) -> Any:
        return generator.get_state()

    def _write(self, generator: Any, state: Any) -> None:
        generator.set_state(state)


class TorchStream(Stream):
    """In a cell, the global generator gives the rank's own noise, as fused kernels use no other."""

    def __init__(self, default: torch.Generator) -> None:
        super().__init__()
        self.default = default
        self._own_at_first = b""

    def _global_state(self) -> bytes:
        return self._as_bytes(torch.default_generator.get_state()) + self._own_state()

    def _own_state(self) -> bytes:
        return self._as_bytes(self.default.get_state())

    def _as_bytes(self, state: Any) -> bytes:
        on_cpu = state.cpu()
        return bytes(bytes_at(on_cpu.data_ptr(), on_cpu.numel()))

    def _make(self, seed: int) -> Any:
        return torch.Generator(self.default.device).manual_seed(seed)

    def _read(self, generator: Any) -> Any:
        return generator.get_state()

    def _write(self, generator: Any, state: Any) -> None:
        generator.set_state(state)

    def begin(self, peer: int) -> None:
        super().begin(peer)
        self._own_at_first = b""
        if self.is_split:
            self._generators["shared"] = self._make(0).set_state(self.default.get_state())
            self.join(peer)

    def join(self, peer: int) -> None:
        super().join(peer)
        if not self.is_split:
            return
        self.has_drawn_own |= self._own_at_first not in (b"", self._own_state())
        self.default.manual_seed(self._seed_for("own"))
        if self.default.device.type == "cpu":  # libraries seed samplers with `initial_seed()`
            state = bytearray(self._own_state())
            state[:_SEED_BYTES] = self._origin[:_SEED_BYTES]
            self.default.set_state(torch.frombuffer(state, dtype=torch.uint8))
        self._own_at_first = self._own_state()

    def end(self) -> None:
        if self.is_split:
            self.has_drawn_own |= self._own_at_first != self._own_state()
            self.default.set_state(self.generator("shared").get_state())
        super().end()

    def shared_seed(self) -> int:
        return int(self.generator("shared").initial_seed())

    def is_global(self, generator: Any) -> bool:
        """Compares states, since torch passes kernels another object for the same generator."""
        return generator is None or self._as_bytes(generator.get_state()) == self._own_state()

    def for_a_shard(self) -> Any:
        """The generator for a draw that fills this rank's shard of a DTensor.

        On a GPU, DTensor has moved the global generator to the shard's offset in a shared stream.
        """
        shared = self.generator("shared")
        if self.default.device.type == "cpu":
            return shared
        generator = self._make(shared.initial_seed())
        generator.set_offset(shared.get_offset() + self.default.get_offset())
        return generator
