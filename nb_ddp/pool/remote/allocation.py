"""A Slurm allocation that a kernel on a login node requests for its pool.

It lasts while any process holds the end of a pipe: the kernel, or a bridge of a detached run.
"""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

from nb_ddp.base import interrupts, text
from nb_ddp.errors import PreflightError
from nb_ddp.model.host import Host
from nb_ddp.model.options import Request

_GRANTED, _ENDED = "nb_ddp has", "nb_ddp: salloc has ended"
_HOLD = f"""exec 3<&0
(salloc "$@" sh -c 'echo {_GRANTED} $SLURM_JOB_ID $SLURM_JOB_NODELIST; exec cat' <&3
echo {_ENDED}) &
read _; kill -HUP 0"""
_LOOK_AT_THE_QUEUE_EVERY = 10.0


class Allocation:
    current: "Allocation | None" = None

    def __init__(self, words: list[str]) -> None:
        self.words, self.job, self.nodes = words, "", ""
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        reading, self.lifeline = os.pipe()
        self._process = subprocess.Popen(
            ["sh", "-c", _HOLD, "sh", *words],
            stdin=reading,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        os.close(reading)

    @classmethod
    def provide(cls, request: Request, options: str, is_sure: bool) -> "Allocation":
        """The current one if it fits. With `is_sure`, Slurm is asked whether that still runs."""
        words = [f"--nodes={request.nodes}", "--job-name=nb_ddp", *shlex.split(options)]
        if type(request.gpus) is int and not re.search(r"gpu|-G\b", options):
            words.append(f"--gpus-per-node={request.gpus}")
        old = cls.current
        if old and old.words == words and not (is_sure and old._ask("%T") != "RUNNING"):
            return old
        cls.release()
        made = cls.current = cls(words)
        try:
            made.wait()
        except BaseException:
            cls.release()
            raise
        return made

    @classmethod
    def release(cls) -> None:
        if old := cls.current:
            cls.current = None
            os.close(old.lifeline)
            old._output.close()

    @classmethod
    @contextlib.contextmanager
    def only_for(cls, pools_hosts: Callable[[], Iterable[Host]]) -> Iterator[None]:
        """Releases it after the block, unless a pool runs in it by then."""
        try:
            yield
        finally:
            if cls.current and not any(each.job == cls.current.job for each in pools_hosts()):
                cls.release()

    def _said(self) -> str:
        return os.pread(self._output.fileno(), 1 << 16, 0).decode(errors="replace")

    def _ask(self, form: str) -> str:
        command = ["squeue", "--noheader", f"--jobs={self.job}", f"--format={form}"]
        try:
            return subprocess.run(
                command, capture_output=True, text=True, timeout=30
            ).stdout.strip()
        except (OSError, subprocess.TimeoutExpired):
            return ""

    def wait(self) -> None:
        began, due, shown = time.monotonic(), 0.0, ""
        while not (granted := re.search(rf"^{_GRANTED} (\d+) (\S+)\n", said := self._said(), re.M)):
            if _ENDED in said:
                why = " ".join(said.partition(_ENDED)[0].split())
                raise PreflightError(
                    f"Slurm has not granted `salloc {shlex.join(self.words)}`: {why}"
                )
            if (queued := re.search(r"job (\d+) queued", said)) and time.monotonic() > due:
                self.job, due = queued[1], time.monotonic() + _LOOK_AT_THE_QUEUE_EVERY
                reason, _, start = self._ask("%r|%S").partition("|")
                words = f"Slurm job {self.job} waits in the queue ({reason})."
                words += f" It may start at {start}." * (start[:1].isdigit())
                if words != shown:
                    print(f"[ddp] {(shown := words)} An interrupt withdraws it.", flush=True)
            interrupts.check()
            time.sleep(0.05)
        self.job, self.nodes = granted.groups()
        waited = text.count(round(time.monotonic() - began), "second")
        print(f"[ddp] Slurm job {self.job} has {self.nodes}, after {waited}.", flush=True)


def has_run_out(job: str) -> bool | None:
    """True if Slurm has taken the job's nodes away, False if someone cancelled it, or else None."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", "--", "show", "job", job]
        said = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        if re.search(r"JobState=(TIMEOUT|PREEMPTED|NODE_FAIL)|Reason=TimeLimit", said):
            return True
        return None if "JobState=RUNNING" in said else False
    return None
