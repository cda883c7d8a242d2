"""Watches a cell for mistakes that raise no error. The kernel compares the ranks' notes."""

import contextlib
import faulthandler
import itertools
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves

from nb_ddp.compat import patches
from nb_ddp.compat.accelerators import runtime
from nb_ddp.model.protocol import Observations
from nb_ddp.state import tensor_digest

_MOST_FILES = 1000
_WORDS_AT_ONCE = 1 << 18


class Observer:
    def __init__(
        self, device: torch.device, stacks: int, on_training: Callable[[Any], None]
    ) -> None:
        self.notes = Observations()
        self._device = device
        self._stacks = stacks
        self._on_training = on_training
        self._checks: frozenset[str] = frozenset()
        self._passes: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._batches: dict[int, list[bytes | torch.Tensor]] = {}
        self._foreign_before: dict[int, int] = {}
        patches.DDP_FORWARD.wrap(self._before_forward)
        # Compiled code must call the wrapper as it is, and not trace it.
        patches.DDP_FORWARD.replace(torch._disable_dynamo)
        patches.SAMPLER.wrap(self._sample)
        patches.DATA_PARALLEL.wrap(self._data_parallel)
        patches.SAVE.wrap(self._save)
        patches.EXIT.wrap(self._exit)
        self._pid = os.getpid()
        sys.addaudithook(self._audit)

    def begin_cell(self, checks: frozenset[str]) -> None:
        self.notes, self._checks = Observations(), checks
        self._batches = {}

    def end_cell(self) -> Observations:
        self._checks = frozenset()
        with contextlib.suppress(RuntimeError):  # the GPU has failed
            for step, parts in self._batches.items():
                values = [each if isinstance(each, bytes) else each.item() for each in parts]
                self.notes.batches[step] = xxhash.xxh3_128_digest(repr(values).encode())
        self._batches = {}
        self.notes.written = {path: found for path in self.notes.written if (found := _inode(path))}
        if self._device.type != "cpu":
            held = runtime.memory_on_others(torch, self._device)
            grown = {i: size for i, size in held.items() if size > self._foreign_before.get(i, 0)}
            self.notes.foreign_gpus, self._foreign_before = grown, held
        return self.notes

    def _before_forward(self, call: Any, wrapper: Any, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._on_training(wrapper)
            self.notes.backward_passes = step = self.notes.backward_passes + 1
            # Steps 1, 2, 4, 8 and so on: enough to tell, and free in a long run.
            if step & (step - 1) == 0 and "same_batches" in self._checks:
                batch = [x for x in tree_leaves((inputs, kwargs)) if type(x) is torch.Tensor]
                dense = [x for x in batch if x.layout is torch.strided and not x.is_nested]
                on_gpu = any(map(runtime.is_on_gpu, dense))
                if dense and not (on_gpu and runtime.is_capturing(torch)):
                    self._batches[step] = [
                        _checksum(x) if runtime.is_on_gpu(x) else tensor_digest([x]) for x in dense
                    ]
        return call(wrapper, *inputs, **kwargs)

    def _sample(self, call: Any, sampler: Any) -> Iterator[int]:
        def count_full_pass(epoch: int) -> Iterator[int]:
            first_epoch, passes = self._passes.get(sampler, (epoch, 0))
            # Once the epoch has changed, or we have warned, this sampler is settled.
            passes = passes + 1 if first_epoch == epoch and passes >= 0 else -1
            self._passes[sampler] = (first_epoch, passes)
            if passes == 2 or (passes > 2 and self.notes.unshuffled):
                self.notes.unshuffled = passes
            yield from ()

        indices: Iterator[int] = call(sampler)
        if not (sampler.shuffle and "sampler_epoch" in self._checks):
            return indices
        return itertools.chain(indices, count_full_pass(sampler.epoch))

    def _data_parallel(self, init: Any, *args: Any, **kwargs: Any) -> None:
        self.notes.data_parallel = True
        init(*args, **kwargs)

    def _save(self, opener: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_write(target)
        return opener(target, *args, **kwargs)

    def _note_write(self, path: Any) -> None:
        is_path = isinstance(path, str | bytes | os.PathLike)
        if is_path and "shared_file" in self._checks and len(self.notes.written) < _MOST_FILES:
            self.notes.written[os.path.abspath(os.fsdecode(path))] = 0

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            # Appending to one log from every rank is usually meant.
            if arguments[1] and "w" in arguments[1]:
                self._note_write(arguments[0])
        elif event == "os.kill" and arguments == (os.getpid(), 9):
            self._write_stack()

    def _exit(self, exit: Any, status: int) -> None:
        self._write_stack()
        exit(status)

    def _write_stack(self) -> None:
        """These ways to die give the fault handler no chance."""
        if os.getpid() == self._pid:
            faulthandler.dump_traceback(self._stacks)


def _inode(path: str) -> int | None:
    """None unless it is a regular file. Another rank may be removing it just now."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino if stat.S_ISREG(status.st_mode) else None


def _checksum(values: torch.Tensor) -> torch.Tensor:
    """It stays on the GPU until the cell ends, so the host never waits for it."""
    raw = values.detach().contiguous().view(-1)
    raw = raw.view(torch.int32 if raw.element_size() % 4 == 0 else torch.uint8)
    weights = torch.arange(1, min(len(raw), _WORDS_AT_ONCE) + 1, device=raw.device)
    for odd in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        weights = weights * odd
        weights = weights ^ (weights >> 29)
    total = torch.full((), len(raw), device=raw.device)
    for words in raw.split(_WORDS_AT_ONCE):
        total = total * 31 + (words * weights[: len(words)]).sum()
    return total
