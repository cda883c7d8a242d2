"""Hands live objects over to a child process, with their open files, and takes them back.

Nothing may be using the objects meanwhile. Locks, events and queues arrive as new ones.
"""

import contextlib
import io
import os
import pickle
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle
import psutil

from nb_ddp.base import system
from nb_ddp.base.channel import patient

_LOCK = type(threading.Lock())


class HeldFile(io.FileIO):
    """A file that closes only with its last reference.

    An object that comes back from the child process shares the file with the object it replaces.
    """

    def __del__(self) -> None:
        self.close()


class ForeignProcess:
    """Stands in for the `Popen` of a process that is not a child of this one."""

    def __init__(self, pid: int, stdin: Any) -> None:
        self.pid, self.stdin = pid, stdin
        self.returncode: int | None = None
        self._process = system.process(pid)

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while system.is_alive(self._process):
            if timeout is not None and time.monotonic() > began + timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.5 if timeout is None else 0.005)
        self.returncode = 0
        return 0

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            if self._process:
                self._process.kill()


def _event(is_set: bool) -> threading.Event:
    event = threading.Event()
    if is_set:
        event.set()
    return event


def _refill(items: "queue.SimpleQueue[Any]", content: list[Any]) -> None:
    for item in content:
        items.put(item)


def _describe(resource: Any) -> tuple[Any, ...]:
    if isinstance(resource, subprocess.Popen):
        return "process", resource.pid, resource.stdin and _describe(resource.stdin)
    if isinstance(resource, socket.socket):
        return "socket", resource.fileno()
    return "file", -1 if resource.closed else resource.fileno(), resource.mode


def _adopt(kind: str, number: int, detail: Any = None) -> Any:
    if kind == "process":
        return ForeignProcess(number, detail and _adopt(*detail))
    if number < 0:
        with socket.socket(socket.AF_UNIX) if kind == "socket" else io.FileIO(os.devnull) as closed:
            return closed
    return patient(socket.socket(fileno=number)) if kind == "socket" else io.FileIO(number, detail)


class HandOver:
    """Moves the state of the `roots` objects. The parent and the child each have a `HandOver`.

    The parent's `roots` are updated in place when their state comes back.
    """

    def __init__(self, roots: Sequence[Any], own: Sequence[Any]) -> None:
        """The objects in `own` are not sent: the other side substitutes its own for them."""
        self.roots = list(roots)
        self._own = list(own)
        self._resources: list[Any] = []

    def for_child(self) -> tuple[bytes, list[int]]:
        """Returns the data for `from_parent`, and the descriptors that the child must inherit."""
        states = self.pack()
        places = [_describe(each) for each in self._resources]
        files = [each[2] if each[0] == "process" else each for each in places]
        descriptors = [each[1] for each in files if each and each[1] >= 0]
        return pickle.dumps(([type(each) for each in self.roots], places, states)), descriptors

    @classmethod
    def from_parent(cls, data: bytes, own: Sequence[Any]) -> "HandOver":
        kinds, places, states = pickle.loads(data)
        handover = cls([object.__new__(kind) for kind in kinds], own)
        handover._resources = [_adopt(*each) for each in places]
        handover.unpack(states)
        return handover

    def pack(self) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self.roots + self._own, self._resources).dump([*map(vars, self.roots)])
        return file.getvalue()

    def unpack(self, data: bytes) -> None:
        known = [*self.roots, *self._own, *self._resources]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return known[index]

        for root, state in zip(self.roots, Unpickler(io.BytesIO(data)).load(), strict=True):
            vars(root).update(state)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, fixed: list[Any], resources: list[Any]) -> None:
        super().__init__(file)
        self._resources = resources
        self._first = len(fixed)
        self._places = {id(each): index for index, each in enumerate(fixed + resources)}

    def persistent_id(self, obj: Any) -> int | None:
        is_resource = isinstance(obj, io.FileIO | socket.socket | subprocess.Popen)
        if is_resource and id(obj) not in self._places:
            self._places[id(obj)] = self._first + len(self._resources)
            self._resources.append(obj)
        return self._places.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _LOCK):
            return threading.Lock, ()
        if isinstance(obj, threading.Event):
            return _event, (obj.is_set(),)
        if isinstance(obj, queue.SimpleQueue):
            content = [obj.get() for _ in range(obj.qsize())]
            _refill(obj, content)
            return queue.SimpleQueue, (), content or None, None, None, _refill
        if isinstance(obj, psutil.Process):
            return system.process, (obj.pid,)
        return super().reducer_override(obj)
