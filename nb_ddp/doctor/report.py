"""Every preflight check at once, as a report."""

import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from typing import Literal, NamedTuple

from nb_ddp.base import text
from nb_ddp.compat import patches, private
from nb_ddp.compat.machine import Machine, snapshot
from nb_ddp.diagnose import preflight
from nb_ddp.model.options import BadOption, Request
from nb_ddp.output.record import PoolRecord
from nb_ddp.pool.local import launch
from nb_ddp.pool.remote import planning
from nb_ddp.pool.remote.allocation import Allocation
from nb_ddp.settings import DDP

Level = Literal["ok", "warning", "problem"]


class Finding(NamedTuple):
    level: Level
    topic: str
    text: str


def examine(machine: Machine) -> list[Finding]:
    build = machine.torch
    if build is None:
        return [Finding("problem", "torch", "torch is not installed in this Python.")]
    healthy = f"{build.version}, {preflight.kind_of(build)}"
    problem = preflight.build_problem(machine)
    findings = [_check("problem", "torch", problem, healthy)]
    if limits := preflight.missing_proofs(build):
        findings.append(Finding("warning", "hangs", limits))
    if machine.gpus or machine.lost or (machine.cards and not problem):
        is_well = machine.gpus and not machine.lost
        findings.append(
            Finding("ok" if is_well else "problem", "GPUs", preflight.visibility(machine))
        )
    elif not problem:
        lack = preflight.ON_A_MAC if machine.is_mac else "None."
        findings.append(Finding("warning", "GPUs", f"{lack} `--gpus N` rehearses on N CPU ranks."))
    for gpu in machine.gpus:
        topic = f"GPU {gpu.index}"
        physical = f", physical {gpu.card.index}" if gpu.card else ""
        healthy = f"{gpu.name}, {gpu.architecture}{physical}, {gpu.uuid}"
        level: Level = "warning" if gpu.is_spare else "problem"
        findings.append(_check(level, topic, preflight.architecture_problem(gpu, build), healthy))
        if closed := preflight.admission_problem(gpu, machine):
            findings.append(Finding("warning", topic, closed))
        if busy := preflight.busy_notice(gpu, machine):
            findings.append(Finding("warning", topic, busy))
    if machine.shared_memory is not None:
        small = preflight.shared_memory_notice(machine)
        findings.append(_check("warning", "/dev/shm", small, text.size(machine.shared_memory)))
    limit = f", cgroup limit {text.size(machine.memory_limit)}" if machine.memory_limit else ""
    short = preflight.memory_problem(len(machine.gpus) or 2, machine)
    findings.append(
        _check("problem", "memory", short, f"{text.size(machine.free_memory)} free{limit}")
    )
    findings.append(Finding("ok", "CPU", text.count(machine.cores, "core")))
    return findings


def _check(level: Level, topic: str, complaint: str | None, healthy: str) -> Finding:
    return Finding(level, topic, complaint) if complaint else Finding("ok", topic, healthy)


def report(machine: Machine, as_json: bool = False, more: Iterable[Finding] = ()) -> str:
    if as_json:
        return json.dumps({"versions": versions(), **_facts(machine, more)}, indent=2)
    return table([*examine(machine), *more])


def _examine_patches(pool: PoolRecord | None) -> list[Finding]:
    """Asks the ranks which patches fail, or else a new process with the kernel's imports."""
    if pool and pool.is_ready:
        missing = pool.missing
    else:
        command = [sys.executable, "-Pm", patches.__name__, *patches.MODULES & sys.modules.keys()]
        environment = os.environ | {"PYTHONPATH": launch.python_path()}
        try:
            printed = subprocess.run(
                command, env=environment, capture_output=True, check=True, timeout=120
            )
        except subprocess.SubprocessError:
            return [Finding("warning", "patches", "They could not be checked: an import failed.")]
        missing = json.loads(printed.stdout.splitlines()[-1])
    healthy = Finding("ok", "patches", "All fit torch and the libraries imported so far")
    lacks = [private.describe(name, loss) for name, loss in missing.items()]
    return [Finding("warning", "patches", it) for it in lacks] or [healthy]


def _examine_front_end() -> list[Finding]:
    unbuilt = None
    for installed in metadata.distributions(name="nb_ddp"):
        # hatch_build.py writes this file.
        if reason := installed.read_text("extra_metadata/no_sidebar.txt"):
            unbuilt = (
                f"It was not built when nb_ddp was installed: {reason.strip()} The magics work "
                "without it. To get it, install a wheel made by `scripts/build_wheel.sh`."
            )
        break
    absent = [
        name for name in ("anywidget", "ipywidgets") if importlib.util.find_spec(name) is None
    ]
    no_tabs = f"Live output has no tabs without `pip install {' '.join(absent)}`." * bool(absent)
    return [
        _check("warning", "sidebar", unbuilt, "For JupyterLab, if its server has nb_ddp too"),
        _check("warning", "widget", no_tabs, "Drawn if the front end has anywidget too"),
    ]


def check_up(
    request: Request, settings: DDP, as_json: bool, pool: PoolRecord | None = None
) -> tuple[str, bool]:
    """The report on this machine or on the request's hosts, and whether it has a problem."""
    if request.for_one_host() != Request():
        raise BadOption(
            "doctor takes --json, and --hosts or --nodes. A number of ranks needs --selftest."
        )
    own = snapshot(with_gpus=request == Request())
    if request == Request():
        more = [*(_examine_patches(pool) if own.torch else ()), *_examine_front_end()]
        return report(own, as_json, more), _has_problem(examine(own))
    with Allocation.only_for(lambda: pool.layout.hosts if pool else ()):
        hosts = planning.describe(
            planning.hosts_of(request, settings), settings, own, with_gpus=True
        )
    findings = {
        name: [Finding("problem", "host", f"{it}.")] if isinstance(it, str) else examine(it)
        for name, it in hosts.items()
    }
    words = "\n".join(f"--- {name}\n{table(each)}" for name, each in findings.items())
    if as_json:
        facts = {
            n: {"problem": it} if isinstance(it, str) else _facts(it) for n, it in hosts.items()
        }
        words = json.dumps({"versions": versions(), "hosts": facts}, indent=2)
    return words, any(map(_has_problem, findings.values()))


def _has_problem(findings: list[Finding]) -> bool:
    return any(each.level == "problem" for each in findings)


def table(findings: Iterable[tuple[str, str, str]]) -> str:
    rows = (f"{level:<8} {topic:<9} {words}" for level, topic, words in findings)
    return "\n".join(row.replace("\n", "\n" + " " * 19) for row in rows)


def _facts(machine: Machine, more: Iterable[Finding] = ()) -> dict[str, object]:
    findings = [*examine(machine), *more]
    return {"machine": asdict(machine), "findings": [each._asdict() for each in findings]}


def versions() -> dict[str, str]:
    known = {"python": platform.python_version(), "platform": platform.platform()}
    for package in ("nb_ddp", "ipykernel", "ipywidgets", "jupyterlab"):
        found = next(iter(metadata.distributions(name=package)), None)
        known[package] = found.version if found else "not installed"
    return known
