"""`nb-ddp`: the tools in a terminal."""

import argparse
import sys

from nb_ddp import api
from nb_ddp.errors import PreflightError


def main() -> int:
    parser = argparse.ArgumentParser(prog="nb-ddp", description="Tools of nb_ddp.")
    commands = parser.add_subparsers(dest="command", required=True)
    checkup = commands.add_parser("doctor", help="check this machine's GPUs, torch and memory")
    checkup.add_argument("--json", action="store_true", help="everything, for a bug report")
    commands.add_parser("export", help="write a notebook as a script for torchrun")
    if sys.argv[1:2] == ["export"]:
        return _export(sys.argv[2:])
    arguments = parser.parse_args()
    try:
        api.require_platform()
    except PreflightError as error:
        print(error, file=sys.stderr)
        return 1
    from nb_ddp.diagnose import doctor, machine

    snapshot = machine.snapshot()
    print(doctor.report(snapshot, arguments.json))
    return int(any(finding.level == "problem" for finding in doctor.examine(snapshot)))


def _export(words: list[str]) -> int:
    from nb_ddp.export import command
    from nb_ddp.options import BadOption

    try:
        print(command.from_terminal(words))
    except BadOption as error:
        print(f"nb-ddp export: {error}", file=sys.stderr)
        return 1
    return 0
