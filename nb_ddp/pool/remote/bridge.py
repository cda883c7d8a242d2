"""Runs ssh or srun for one host, and carries messages between that host and the kernel.

It ends the command when the kernel disconnects or dies, or the host is silent for too long.
"""

import contextlib
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from nb_ddp.base import workspace
from nb_ddp.base.channel import Channel
from nb_ddp.base.threads import in_background, reporting
from nb_ddp.diagnose.cause import Death
from nb_ddp.pool.remote import login
from nb_ddp.pool.remote.messages import URGENT, Closed, Open, Reply
from nb_ddp.pool.remote.tunnel import Tunnel

_TICK = 0.25
# The reaper takes up to 1.5 s to end ranks that do not exit by themselves.
_TIME_TO_CLEAN_UP = 5.0


class Bridge:
    def __init__(self, kernel: Channel, order: Open, log: Path) -> None:
        self.is_released = threading.Event()
        self._kernel, self._order, self._log = kernel, order, log
        self._tunnel: Tunnel | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()

    def serve(self) -> None:
        guarded = reporting("bridge", lambda words: self._kernel.send(Closed(f"is lost: {words}")))
        in_background(guarded(self._carry_out))
        with guarded:
            self._kernel.send(Closed(self._connect() or self._carry_in()))
        self._end_command()

    def _connect(self) -> str | None:
        host, timeout = self._order.host, self._order.connect_timeout
        reading, writing = os.pipe()
        with self._starting, open(self._log, "ab") as log:
            try:
                process = self._process = subprocess.Popen(
                    login.command(host, timeout),
                    env=self._order.environment,
                    stdin=reading,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
            except OSError as error:
                return f"cannot be reached, since this machine cannot run {host.via} ({error})"
        os.close(reading)
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(writing, login.preamble(host))
        try:
            greeting = _await_greeting(process.stdout.fileno(), timeout)
        except TimeoutError:
            return f"did not answer in {timeout:g} s (`%config DDP.connect_timeout`)"
        except EOFError:
            return login.failure(host, process.wait(), workspace.end_of(self._log))
        if objection := login.objection(greeting):
            return objection
        self._tunnel = Tunnel(process.stdout.fileno(), writing, self._order.link_timeout)
        self._kernel.send(Reply(None))
        return None

    def _carry_out(self) -> None:
        while delivery := self._kernel.receive():
            assert self._tunnel is not None, "the kernel waits for the reply to Open"
            self._tunnel.send(delivery, isinstance(delivery.message, URGENT))
        self.is_released.set()

    def _carry_in(self) -> str:
        assert self._tunnel is not None and self._process is not None
        try:
            for delivery in self._tunnel.deliveries():
                self._kernel.send(delivery.message, delivery.descriptors)
                delivery.close()
                self._kernel.flush()  # otherwise a flood of output would pile up here
        except TimeoutError:
            return f"was silent for {self._tunnel.patience:g} s (`%config DDP.link_timeout`)"
        except OSError as error:
            return f"could not be read from ({error})"
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        ending = f"{self._order.host.via} {Death(0, self._process.returncode)}"
        said = workspace.end_of(self._log).strip().splitlines()[-1:]
        return f"closed the connection ({': '.join([ending, *said]).rstrip('.')})"

    def hang_up(self) -> None:
        """Closes the relay's input, which makes it end its ranks and exit, and ends the command."""
        self._starting.acquire()
        if self._tunnel and self._process:
            self._tunnel.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_TIME_TO_CLEAN_UP)
        self._end_command()

    def _end_command(self) -> None:
        if process := self._process:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            process.kill()
            process.wait()


def _await_greeting(stream: int, timeout: float) -> bytes:
    """Reads the relay's greeting and no further, skipping anything a login script prints first."""
    deadline, line = time.monotonic() + timeout, bytearray()
    while select.select([stream], [], [], max(0, deadline - time.monotonic()))[0]:
        if not (byte := os.read(stream, 1)):
            raise EOFError
        if byte != b"\n":
            line += byte
        elif line.startswith(login.GREETING):
            return bytes(line.removeprefix(login.GREETING))
        else:
            line.clear()
        if time.monotonic() > deadline:
            break
    raise TimeoutError


def main() -> None:
    log, kernel_pid = Path(sys.argv[1]), int(sys.argv[2])
    kernel = Channel(socket.socket(fileno=0))
    try:
        if opening := kernel.receive():
            bridge = Bridge(kernel, opening.message, log)
            in_background(bridge.serve)
            while workspace.is_wanted(log.parent, os.getppid() == kernel_pid):
                if bridge.is_released.wait(_TICK):
                    break
            bridge.hang_up()
    finally:
        shutil.rmtree(log.parent, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
