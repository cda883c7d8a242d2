"""`nb-ddp`: the tools in a terminal."""

import argparse
import sys

from nb_ddp import api
from nb_ddp.errors import PreflightError
from nb_ddp.options import BadOption, Request


def main() -> int:
    parser = argparse.ArgumentParser(prog="nb-ddp", description="Tools of nb_ddp.")
    commands = parser.add_subparsers(dest="command", required=True)
    checkup = commands.add_parser("doctor", help="check this machine's GPUs, torch and memory")
    checkup.add_argument("--json", action="store_true", help="everything, for a bug report")
    checkup.add_argument(
        "--hosts", type=lambda names: tuple(names.split(",")), help="these, by ssh"
    )
    checkup.add_argument("--nodes", type=int, help="that many of this Slurm allocation's")
    checkup.add_argument("--remote-python", default="", help="as DDP.remote_python")
    checkup.add_argument("--remote-directory", default="", help="as DDP.remote_directory")
    commands.add_parser("export", help="write a notebook as a script for torchrun")
    if sys.argv[1:2] == ["export"]:
        return _export(sys.argv[2:])
    arguments = parser.parse_args()
    try:
        return _doctor(arguments)
    except (PreflightError, BadOption) as error:
        print(error, file=sys.stderr)
        return 1


def _doctor(arguments: argparse.Namespace) -> int:
    api.require_platform()
    from traitlets import TraitError

    from nb_ddp.diagnose import doctor
    from nb_ddp.settings import DDP

    request = Request(hosts=arguments.hosts, nodes=arguments.nodes)
    try:
        settings = DDP(
            remote_python=arguments.remote_python, remote_directory=arguments.remote_directory
        )
    except TraitError as error:
        raise BadOption(str(error)) from None
    report, has_problem = doctor.check_up(request, settings, arguments.json)
    print(report)
    return int(has_problem)


def _export(words: list[str]) -> int:
    from nb_ddp.export import command

    try:
        print(command.from_terminal(words))
    except BadOption as error:
        print(f"nb-ddp export: {error}", file=sys.stderr)
        return 1
    return 0
