"""Lets spawned and forkserver workers, such as a DataLoader's, use notebook code."""

import multiprocessing
import sys
import types
from multiprocessing import context
from pathlib import Path
from typing import Any

from nb_ddp.base.buffers import BufferWriter
from nb_ddp.compat import patches
from nb_ddp.model.delta import Delta
from nb_ddp.state import pack_copy, unpack_copy

_CARRIED = "<carried>"


def install(folder: Path) -> None:
    # multiprocessing removes its temporary folder only on a clean exit.
    multiprocessing.current_process()._config["tempdir"] = str(folder)  # type: ignore[attr-defined]
    for module, name in patches.SPAWN.targets():
        getattr(module, name).reducer_override = _reduce


def _reduce(pickler: Any, obj: Any) -> Any:
    # Code is sent by value only while a process starts. Afterwards both sides know it by name.
    is_code = isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__"
    if not is_code or context.get_spawning_popen() is None:
        return NotImplemented
    namespace = vars(sys.modules["__main__"])
    own_name = getattr(obj, "__name__", "")
    name = own_name if namespace.get(own_name) is obj else _CARRIED
    out = BufferWriter(inline=True)
    return _define, (name, pack_copy(name, obj, out, globals_from=namespace))


def _define(name: str, delta: Delta) -> Any:
    namespace = vars(sys.modules["__main__"])
    values = unpack_copy(delta, namespace)
    if name == _CARRIED:
        namespace.pop(name, None)
    for key, value in values.items():
        namespace.setdefault(key, value)
    return namespace[name]
