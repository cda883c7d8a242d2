"""A rank's entry point. It connects before the slow imports, so the kernel sees any early death."""

import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import traceback
import types
from pathlib import Path

from nb_ddp.base import collector, workspace
from nb_ddp.base.channel import Channel
from nb_ddp.model import protocol
from nb_ddp.rank import forks


def main() -> None:
    folder, (backend, devices, directory) = Path(sys.argv[1]), sys.argv[2:]
    rank = int(os.environ["RANK"])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stacks = os.open(workspace.stack_file(folder, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(workspace.STACK_SIGNAL, stacks)

    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(workspace.socket_path(folder)))
    channel = Channel(connection)
    os.register_at_fork(after_in_child=connection.close)
    os.register_at_fork(after_in_child=forks.prepare)
    # The kernel reads the pipe itself, so output flows while the GIL is held, and after a crash.
    reading, writing = os.pipe()
    channel.send(protocol.Hello(rank, os.getpid(), socket.gethostname()), [reading])
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(writing, descriptor)
        raw = io.FileIO(descriptor, "w", closefd=False)
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.close(reading)
    os.close(writing)

    # Cells get a `__main__` of their own. It has no file, so spawned workers import nothing.
    sys.modules["nb_ddp.rank.__main__"] = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv[:] = [""]
    try:
        with collector.paused():
            from nb_ddp.rank.worker import Worker

            gc.freeze()  # torch's own objects never become garbage, and would slow each collection

        worker = Worker(channel, folder, backend, devices, directory, stacks)
    except Exception:
        channel.send(protocol.Trouble(traceback.format_exc(limit=-3)))
        channel.close(flush_for=5)
        os._exit(1)
    worker.serve()


main()
