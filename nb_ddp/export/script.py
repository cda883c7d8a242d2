"""Puts the script together, and says what is in it."""

import ast
import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from nb_ddp.base import system
from nb_ddp.compat import machine
from nb_ddp.diagnose import preflight
from nb_ddp.export import adapting, launch, own_names, preamble, reading, selection
from nb_ddp.export.noise import Noise
from nb_ddp.export.notebook import Entry
from nb_ddp.export.reading import Cell
from nb_ddp.export.source import comment, indent
from nb_ddp.model.options import FEATURE_FLAGS, BadOption, Request
from nb_ddp.settings import DDP


@dataclass(frozen=True)
class Plan:
    cells: list[Cell]
    left_out: dict[Cell, str]
    asked: Request
    request: Request
    """The same as `asked`, but with a size filled in where no flag gave one."""
    features: list[str]

    @property
    def kept(self) -> list[Cell]:
        return [cell for cell in self.cells if cell not in self.left_out]

    @property
    def modules(self) -> set[str]:
        paths = [path for cell in self.kept for path in cell.imports.values()]
        return {"torch", "numpy", *(path.partition(".")[0] for path in paths)}


def plan(entries: list[Entry], flags: Request) -> Plan:
    """`flags` has the export command's own pool flags, which override the notebook's."""
    cells = reading.read(own_names.masked(entries))
    left_out = selection.left_out(cells)
    kept = [cell for cell in cells if cell not in left_out]
    if not kept:
        failures = [f"\n  {c.entry.label}: {c.failure}." for c in cells if c.failure]
        raise BadOption("there is no working %%ddp cell to export." + "".join(failures[-5:]))
    for cell in kept:
        for flag in map(FEATURE_FLAGS.__getitem__, cell.options.features if cell.options else ()):
            if flag.not_in_scripts:
                raise BadOption(f"{cell.entry.label} uses {flag.name}, {flag.not_in_scripts}")
    asked = kept[-1].request
    own = _sized(asked)
    if flags.for_one_host() != Request():
        asked = replace(flags, hosts=asked.hosts, nodes=asked.nodes)
    if flags.hosts or flags.nodes:
        asked = replace(asked, hosts=flags.hosts, nodes=flags.nodes)
    request = _sized(asked)
    for cell in kept:
        had = launch.describe(_sized(cell.request))
        if cell.uses_ranks and had != launch.describe(own):
            cell.note(1, f"This ran on {had}. The script has one size: {launch.describe(request)}.")
        size = request.host_count * (request.ranks_per_host or 0)
        if cell.options and cell.options.ranks and 0 < size <= max(cell.options.ranks):
            cell.note(1, f"`--ranks` names rank {max(cell.options.ranks)}, which the job lacks.")
    return Plan(cells, left_out, asked, request, adapting.adapt(kept))


def _threads(request: Request) -> int | None:
    """Returns a rank's thread count in a pool here, or None if the script is for other machines."""
    count = request.ranks_per_host
    if not count or request.host_count > 1:
        return None
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return int(setting) if setting.isdecimal() else max(1, system.usable_cores() // count)


def _sized(request: Request) -> Request:
    """If no flag gives a size, fills in that of the pool that this machine would start."""
    if request.cpus or request.gpus or request.devices:
        return request
    if request.share_gpu or preflight.expects_gpus(machine.snapshot()):
        return replace(request, gpus="all")
    return replace(request, cpus=DDP().cpu_ranks)


def write(plan: Plan, origin: str, path: Path, folder: Path, for_slurm: bool) -> str:
    """Returns the script's text. `folder` is the notebook's, to which its paths are relative."""
    where = "in the notebook's folder"
    if plan.request.host_count > 1:
        where += " on each node, with NODE_RANK counting from 0"
    heading = f"Exported from {origin}. Run it {where}:\n\n"
    heading += f"    {launch.torchrun(plan.request, path, folder)}\n"
    docstring = '"""' + heading.replace("\\", "\\\\").replace('"""', '\\"\\"\\"') + '"""\n'
    future = f"\nfrom __future__ import {', '.join(plan.features)}\n" if plan.features else ""
    try:
        with warnings.catch_warnings(action="ignore"):
            noise = Noise(plan.kept)
            body, threads = _body(plan, noise), _threads(plan.request)
            start = preamble.write(body, plan.asked, threads, for_slurm, noise.is_own)
            script = f"{docstring}{future}\n{start}\n\n{body}\n\n{preamble.ENDING}"
            compile(script, path.name, "exec", dont_inherit=True)
    except SyntaxError as error:
        culprit = (error.text or "").strip()
        raise BadOption(f"this cannot be part of a script ({error.msg}): {culprit}") from None
    return own_names.separated(script)


def _body(plan: Plan, noise: Noise) -> str:
    sections = []
    kept = plan.kept
    for cell in plan.cells:
        label = cell.entry.label
        if cell in plan.left_out:
            if cell.failure and plan.left_out[cell] == cell.failure:
                sections.append("\n".join(comment(f"NOTE: {label} is left out: {cell.failure}.")))
            continue
        for line, note in sorted(cell.notes):
            cell.source.remark(line, f"NOTE ({label}, line {line}): {note}")
        code = noise.separated(cell.source.render().strip("\n"))
        if cell.options and cell.options.ranks and ast.parse(code).body:
            code = f"if RANK in {list(cell.options.ranks)}:\n{indent(code)}"
        earlier = kept[: kept.index(cell)]
        if earlier and earlier[-1].options and not cell.options:
            code = f"begin_ordinary_cells()\n{code}"
        elif cell.options and not (earlier and earlier[-1].options):
            is_due = noise.is_own or any(each.uses_ranks for each in earlier)
            code = "end_ordinary_cells()\n" * is_due + code
        elif cell.options and earlier:
            code = f"torch.distributed.barrier()  # a cell starts when the last has ended\n{code}"
        sections.append(f"# ---- {label} ----\n{code}")
    return "\n\n\n".join(sections) + "\n"


def report(plan: Plan) -> list[str]:
    kept = plan.kept
    lines = [f"Exported: {', '.join(cell.entry.label for cell in kept)}."]
    if plan.left_out:
        lines.append("Left out:")
    listed = dict(plan.left_out)
    again = [cell for cell in listed if cell.was_run_again]
    if len(again) > 10:
        lines.append(f"  {', '.join(cell.entry.label for cell in again)}: they were run again.")
        listed = {cell: listed[cell] for cell in listed if cell not in again}
    for cell, reason in listed.items():
        start = cell.entry.source.strip().splitlines()[0]
        lines.append(f"  {cell.entry.label} ({start[:40]}{'...' * (len(start) > 40)}): {reason}.")
    notes = [f"  {c.entry.label}, line {n}: {note}" for c in kept for n, note in sorted(c.notes)]
    if notes:
        lines += ["Not as in the notebook (each has a NOTE in the script):", *notes]
    if sum(c.uses_ranks and c.entry.identity == c.entry.source.strip() for c in kept) > 1:
        lines.append(
            "This front end gives no cell ids, so each version of an edited cell is there."
        )
    words = " ".join(word for cell in kept for word in cell.usage.words)
    if not re.search(r"save|dump|checkpoint|Trainer|write", words):
        lines.append("The script does not seem to save anything. Add that before its last lines.")
    return lines
