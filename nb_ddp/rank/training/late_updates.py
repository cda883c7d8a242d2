"""What a loop updates after each optimizer step: a `GradScaler`, or an average of the weights."""

import ast
import contextlib
import copy
import itertools
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from nb_ddp.base import sources
from nb_ddp.compat.internals import tensors
from nb_ddp.model import mutations, names
from nb_ddp.rank import stacks

_DEPTH, _WIDTH = 3, 4096
_UPDATES = re.compile(r"\w*update\w*|(\w*_)?ema(_\w*)?|step|[a-z]\w*_", re.IGNORECASE)
_COMMUNICATES = {"dist", "distributed", "full_tensor"}
_SKIPPED: tuple[type, ...] = (
    torch.optim.Optimizer,
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
)
_SKIPPED += (ModuleType, FunctionType, type)


def find(variables: dict[str, Any], parameters: Iterable[Any]) -> dict[str, Any]:
    """Finds scalers, and objects with their own tensor for each trained parameter, by path."""
    trained = [each for each in parameters if each.requires_grad]
    shapes, places = Counter(each.shape for each in trained), set(map(_place, trained))
    found: dict[str, Any] = {}

    def is_an_average(value: Any) -> bool:
        if not 0 < len(trained) <= len(held := tensors_of(value)):
            return False
        own = [
            it
            for it in held
            if _place(it) not in places and not (it.is_leaf and it.grad is not None)
        ]
        is_whole = shapes <= Counter(each.shape for each in own)
        others = Counter(each.shape for each in held if each.numel() > 1) - shapes
        return is_whole and (not others or isinstance(value, torch.nn.Module | dict | list))

    def search(path: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.amp.GradScaler) or is_an_average(value):
            found[path] = value
        elif depth and not isinstance(value, torch.nn.Module):
            for key, inner in _inside(value):
                search(f"{path}.{key}", inner, depth - 1)

    for name, value in list(variables.items()):
        # A variable may hold any object, and inspecting it may raise.
        with contextlib.suppress(Exception):
            search(name, value, _DEPTH - 1)
    return found


def _place(tensor: Any) -> int:
    return int(tensors.local(tensor).data_ptr())


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    if issubclass(type(value), (*_SKIPPED, torch.Tensor)) or type(value).__module__[:6] == "nb_ddp":
        return iter(())
    held = value if type(value) in (list, tuple) or isinstance(value, dict) else None
    held = getattr(value, "__dict__", {}) if held is None else held
    pairs = held.items() if isinstance(held, dict) else enumerate(held)
    return iter(list(pairs) if len(held) <= _WIDTH else ())


def tensors_of(value: Any, depth: int = 2) -> list[Any]:
    if issubclass(type(value), torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if issubclass(type(value), torch.Tensor):
        return [value]
    return [it for _, inner in _inside(value) if depth for it in tensors_of(inner, depth - 1)]


class LateUpdates:
    """The scalers and weight averages that one cell's training loop updates."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._steps: dict[CodeType, int] = {}
        """Where each of the user's functions is while the optimizer steps."""
        self._scalers: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._names)

    def look(self, parameters: list[Any]) -> None:
        """Searches the loop's variables for scalers and averages. Call this during a step."""
        frames = stacks.outward(sys._getframe())
        own = [each for each in frames if sources.is_users_file(each.f_code.co_filename)]
        self._steps |= {each.f_code: each.f_lasti for each in own}
        inner = [stacks.locals_of(it) for it in own if it.f_code.co_name != "<module>"]
        for scope in (vars(sys.modules["__main__"]), *inner):
            for path, each in find(scope, parameters).items():
                self._names |= {names.root(path)}
                if isinstance(each, torch.amp.GradScaler) and each not in self._scalers:
                    self._scalers.append(each)

    def catch_up(self, error: BaseException, has_weights: bool) -> None:
        """Runs the loop's pending updates, if the cell ended after a step but before them."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if has_weights and self._names:
            with contextlib.suppress(Exception):  # the cell's own error is the one to report
                self._finish_iteration(frames, _offsets(error))
        for scaler in self._scalers:
            try:
                copy.copy(scaler)
            except AssertionError:  # the scaler is in the middle of a step that was abandoned
                with contextlib.suppress(RuntimeError):  # the GPU has failed
                    scaler.update(scaler.get_scale())
        self._scalers = []

    def _finish_iteration(self, frames: list[FrameType], offsets: list[int]) -> None:
        has_stepped = False
        for frame, offset in reversed([*zip(frames, offsets, strict=True)]):
            if (step := self._steps.get(frame.f_code)) is None:
                continue
            path, here = (sources.nodes_around(frame.f_code, it) for it in (step, offset))
            has_stepped = offset > step or (has_stepped and offset == step)
            loop = next((it for it in path if isinstance(it, ast.For | ast.While)), None)
            if not has_stepped or (loop and not any(it in loop.body for it in here)):
                return
            scope = frame.f_globals | stacks.locals_of(frame)
            for statement in _rest_of(path, loop, here[0]):
                if self._is_update(statement, scope):
                    exec(
                        compile(ast.Module([statement], []), frame.f_code.co_filename, "exec"),
                        scope,
                    )
            if loop:
                return

    def _is_update(self, statement: ast.stmt, scope: dict[str, Any]) -> bool:
        words = mutations.words(statement)
        is_written = not self._names.isdisjoint(mutations.written([statement], scope))
        is_named = is_written or any(map(_UPDATES.fullmatch, words - self._names))
        for value in [scope.get(word) for word in words]:
            if type(value) is FunctionType and sources.is_users_file(value.__code__.co_filename):
                words |= names.usage(value.__code__).words
        return is_named and bool(words & self._names) and not words & _COMMUNICATES


def _offsets(error: BaseException) -> list[int]:
    found, link = [], error.__traceback__
    while link:
        found.append(link.tb_lasti)
        link = link.tb_next
    return found


def _rest_of(path: list[Any], loop: ast.AST | None, here: Any) -> Iterator[ast.stmt]:
    """The statements after both the optimizer's step and `here`, up to the end of the iteration."""
    for inner, holder in itertools.pairwise(path):
        for _, block in ast.iter_fields(holder):
            if isinstance(inner, ast.stmt) and isinstance(block, list) and inner in block:
                later = block[block.index(inner) + 1 :]
                yield from (
                    it
                    for it in later
                    if (it.lineno, it.col_offset) > (here.lineno, here.col_offset)
                )
        if holder is loop:
            return
