"""The `nb-ddp` command, which offers nb_ddp's tools in a terminal."""

import argparse
import sys

from traitlets import TraitError

from nb_ddp import api
from nb_ddp.doctor import report, selftest
from nb_ddp.errors import DDPError
from nb_ddp.export import command
from nb_ddp.jupyter import tools
from nb_ddp.keeper import listing
from nb_ddp.model.options import BadOption, parse_request
from nb_ddp.settings import DDP


def main() -> int:
    parser = argparse.ArgumentParser(prog="nb-ddp", description="Tools of nb_ddp.")
    commands = parser.add_subparsers(dest="command", required=True)
    checkup = commands.add_parser("doctor", help="check this machine's GPUs, torch and memory")
    checkup.add_argument("--json", action="store_true", help="everything, for a bug report")
    checkup.add_argument(
        "--selftest", action="store_true", help="also train, stop and recover, in about a minute"
    )
    checkup.add_argument("--gpus", help="the self-test's size: a number, or all")
    checkup.add_argument("--devices", help="these GPUs for the self-test, as in 1,3")
    checkup.add_argument("--cpus", help="that many CPU ranks for the self-test")
    checkup.add_argument("--share-gpu", action="store_true", help="its ranks may share GPUs")
    checkup.add_argument("--hosts", help="these, by ssh")
    checkup.add_argument("--nodes", type=int, help="that many of this Slurm allocation's")
    checkup.add_argument("--remote-python", default="", help="as DDP.remote_python")
    checkup.add_argument("--remote-directory", default="", help="as DDP.remote_directory")
    commands.add_parser("export", help="write a notebook as a script for torchrun")
    commands.add_parser("ls", help="list your pools and detached runs")
    logs = commands.add_parser("logs", help="show what a run's or a pool's ranks have printed")
    logs.add_argument("id")
    logs.add_argument("rank", nargs="?")
    logs.add_argument("--save", metavar="FILE", help="write all of it there")
    commands.add_parser("stop", help="stop a run, keeping its results, or a pool").add_argument(
        "id"
    )
    commands.add_parser("rm", help="delete stored runs").add_argument("id", nargs="+")
    if sys.argv[1:2] == ["export"]:
        return _export(sys.argv[2:])
    arguments = parser.parse_args()
    try:
        return _doctor(arguments) if arguments.command == "doctor" else _manage(arguments)
    except (DDPError, BadOption) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _doctor(arguments: argparse.Namespace) -> int:
    api.require_platform()
    given = {name: vars(arguments)[name] for name in ("gpus", "devices", "cpus", "hosts", "nodes")}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    request = parse_request(flags + ["--share-gpu"] * arguments.share_gpu)
    try:
        settings = DDP(
            remote_python=arguments.remote_python, remote_directory=arguments.remote_directory
        )
    except TraitError as error:
        raise BadOption(str(error)) from None
    if arguments.selftest:
        return int(not selftest.run(request, settings, arguments.json))
    words, has_problem = report.check_up(request, settings, arguments.json)
    print(words)
    return int(has_problem)


def _manage(arguments: argparse.Namespace) -> int:
    api.require_platform()
    if arguments.command == "ls":
        print(listing.overview())
    elif arguments.command == "stop":
        print(listing.stop(listing.find(arguments.id)))
    elif arguments.command == "rm":
        for entry in [*map(listing.find, arguments.id)]:
            print(listing.delete(entry))
    elif found := tools.written_logs(entry := listing.find(arguments.id)):
        failure = entry.run.report().failure if entry.run and entry.run.has_ended else None
        words = str(failure or "")
        tools.show_logs(found, [arguments.rank] * bool(arguments.rank), arguments.save, words)
    else:
        print("Its ranks have printed nothing.")
    return 0


def _export(words: list[str]) -> int:
    try:
        print(command.from_terminal(words))
    except BadOption as error:
        print(f"nb-ddp export: {error}", file=sys.stderr)
        return 1
    return 0
