"""`doctor --selftest`: shows on the user's own machine that training stops and recovers.

`checks` runs in a process of its own, which acts as the kernel. So the notebook's pool, variables
and random generators are left alone, and the notebook does not even import torch.
"""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Generator
from dataclasses import asdict
from typing import Literal, NamedTuple

import psutil

from nb_ddp.base import interrupts, system, text
from nb_ddp.compat.environment import notebooks_variables
from nb_ddp.compat.machine import Machine, snapshot
from nb_ddp.doctor import report
from nb_ddp.errors import without_frames
from nb_ddp.model.options import Request
from nb_ddp.pool.local import launch
from nb_ddp.settings import DDP

ROW_MARK = "nb_ddp row: "
_MAIN = "from nb_ddp.doctor import checks; checks.main()"
_POOL_MAY_LAST = 40.0


class Row(NamedTuple):
    level: Literal["ok", "warning", "skipped", "FAILED"]
    topic: str
    text: str


def run(request: Request, settings: DDP, as_json: bool) -> bool:
    """Prints the doctor's report, then each row as it comes. Returns whether none failed."""
    began, rows = time.monotonic(), []
    machines = Request(hosts=request.hosts, nodes=request.nodes)
    checkup, _ = report.check_up(machines, settings, as_json)
    if not as_json:
        print(f"{checkup}\n--- self-test", flush=True)
    try:
        with contextlib.closing(_rows(request, settings)) as coming:
            for row in coming:
                rows.append(row)
                if not as_json:
                    print(report.table([row]), flush=True)
    except KeyboardInterrupt:
        raise without_frames(KeyboardInterrupt("the self-test was stopped.")) from None
    failed = [row.topic for row in rows if row.level == "FAILED"]
    if as_json:
        selftest = {"passed": not failed, "rows": [row._asdict() for row in rows]}
        print(json.dumps({**json.loads(checkup), "selftest": selftest}, indent=2))
    else:
        verdict = f"FAILED: {text.listing(failed)}" if failed else "passed"
        print(f"The self-test {verdict}. It took {time.monotonic() - began:.0f} s.")
        print(f"\nFor a bug report:\n```\n{summary(snapshot(machines == Request()), rows)}\n```")
    return not failed


def summary(machine: Machine, rows: list[Row]) -> str:
    """Returns a few lines for a bug report, without the GPUs' ids."""
    versions = report.versions() | {"torch": machine.torch.version if machine.torch else "none"}
    lines = [", ".join(f"{name} {it}" for name, it in versions.items())]
    cards = collections.Counter(f"{gpu.name} ({gpu.architecture})" for gpu in machine.gpus)
    parts = [f"{count} x {name}" for name, count in cards.items()]
    if machine.driver_cuda:
        parts.append("driver for CUDA {}.{}".format(*machine.driver_cuda))
    lines.append(", ".join([*parts, text.count(machine.cores, "core")]))
    lines += [row.text for row in rows if row[:2] == ("ok", "pool")]
    for level in "ok", "skipped":
        if topics := [row.topic for row in rows if row.level == level]:
            lines.append(f"{level}: {', '.join(topics)}")
    for row in rows:
        if row.level in ("warning", "FAILED"):
            lines.append(f"{row.level} {row.topic}: {textwrap.shorten(row.text, 300)}")
    return "\n".join(lines)


def _rows(request: Request, settings: DDP) -> Generator[Row, None, None]:
    # The notebook's environment variables reach other hosts only if the child sets them itself.
    variables = notebooks_variables()
    environment = {name: it for name, it in os.environ.items() if name not in variables}
    order = {
        "parent": os.getpid(),
        "request": asdict(request),
        "settings": settings.trait_values(config=True),
        "variables": variables,
    }
    with contextlib.ExitStack() as stack:
        with interrupts.delayed():
            process = subprocess.Popen(
                [sys.executable, "-Pc", _MAIN],
                env=environment | {"PYTHONPATH": launch.python_path()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(_end, process)
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError), process.stdin:
            json.dump(order, process.stdin)
        noise = []
        for line in process.stdout:
            if line.startswith(ROW_MARK):
                yield Row(*json.loads(line.removeprefix(ROW_MARK)))
            elif line.strip():
                noise.append(line.rstrip())
        if status := process.wait():
            words = [f"The self-test's process ended with status {status}.", *noise[-40:]]
            yield Row("FAILED", "process", "\n".join(words))


def _end(process: subprocess.Popen[str]) -> None:
    """Kills the process, and waits until its pool's reaper has ended the ranks."""
    if process.poll() is not None:
        return
    with interrupts.diverted(lambda: None):
        os.killpg(process.pid, signal.SIGSTOP)  # so that it starts no more processes
        left = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        deadline = time.monotonic() + _POOL_MAY_LAST
        while any(map(system.is_alive, left)) and time.monotonic() < deadline:
            time.sleep(0.02)
