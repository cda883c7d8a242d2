"""`%ddp export` and `nb-ddp export`: their arguments, and the files that they write."""

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from nb_ddp.export import launch, notebook, own_names, script
from nb_ddp.export.notebook import Entry
from nb_ddp.model import options
from nb_ddp.model.options import BadOption

_POOL = "--gpus, --cpus, --devices, --share-gpu, --nodes and --hosts replace the notebook's own."


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str, takes_notebook: bool) -> None:
        about = "Write the %%ddp cells, and the cells they depend on, as a script for torchrun."
        super().__init__(name, description=about, epilog=_POOL, allow_abbrev=False)
        if takes_notebook:
            self.add_argument("notebook", help="the .ipynb file")
        self.add_argument("script", nargs="?", help="the .py file to write")
        self.add_argument("-o", "--output", metavar="SCRIPT", help="the same, as a flag")
        self.add_argument("--slurm", action="store_true", help="write an sbatch file beside it")
        self.add_argument("--force", action="store_true", help="replace files that exist")
        for flag in ("--gpus", "--cpus", "--devices", "--nodes", "--hosts"):
            self.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
        self.add_argument("--share-gpu", action="store_true", help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise BadOption(f"{message}. See `{self.prog} --help`.")


def from_terminal(words: list[str]) -> str:
    arguments = _Parser("nb-ddp export", takes_notebook=True).parse_intermixed_args(words)
    path = _absolute(arguments.notebook)
    return _export(notebook.from_file(path), arguments, path.parent, path)


def from_kernel(words: list[str], entries: list[Entry], folder: Path) -> str:
    """`folder` is where the kernel started."""
    parser = _Parser("%ddp export", takes_notebook=False)
    if {"-h", "--help"} & set(words):
        return parser.format_help()
    return _export(entries, parser.parse_intermixed_args(words), folder.resolve(), None)


def _absolute(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    return path.parent.resolve() / path.name


def _export(
    entries: list[Entry], arguments: argparse.Namespace, folder: Path, origin: Path | None
) -> str:
    if arguments.script and arguments.output:
        raise BadOption(f"{arguments.script} and {arguments.output} both name the script.")
    given = vars(arguments).items()
    pool = [f"{flag}={value}" for flag, value in given if flag[0] == "-" and value is not None]
    plan = script.plan(entries, options.parse_request(pool + ["--share-gpu"] * arguments.share_gpu))
    taken = plan.modules | sys.stdlib_module_names
    stem = origin.stem if origin else "train"
    default = folder / f"{'train_' * (stem in taken)}{stem}.py"
    name = arguments.script or arguments.output
    path = _absolute(name) if name else default
    if path.suffix != ".py":
        raise BadOption(f"the script's name must end in .py, as in train.py, not {name!r}.")
    if path.stem in taken:
        raise BadOption(f"{path.name} would hide the module `{path.stem}`. Choose another name.")
    title = origin.name if origin else "a kernel"
    files = {path: script.write(plan, title, path, folder, arguments.slurm)}
    if arguments.slurm:
        files[path.with_suffix(".sbatch")] = launch.sbatch(plan.request, path, folder)
    _write(files, arguments.force, origin)
    shown = [os.path.relpath(each) for each in files]
    command = launch.torchrun(plan.request, path, folder)
    if folder != Path.cwd():
        command = f"cd {shlex.quote(os.path.relpath(folder))} && {command}"
    lines = [f"Wrote {' and '.join(shown)}, for {launch.describe(plan.request)}."]
    lines += [*list(map(own_names.unmasked, script.report(plan))), f"Run it with: {command}"]
    if arguments.slurm:
        lines.append(f"Or, in the script's folder: sbatch {shlex.quote(f'{path.stem}.sbatch')}")
    return "\n".join(lines)


def _write(files: dict[Path, str], force: bool, origin: Path | None) -> None:
    """Writes every file in full before any of them replaces an existing one."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in files}
    try:
        for path in files:
            if origin and path.exists() and path.samefile(origin):
                raise BadOption(f"{path} is the notebook itself. Choose another name.")
            if path.is_dir():
                raise BadOption(f"{path} is a folder. Choose another name.")
            if os.path.lexists(path) and not force:
                raise BadOption(f"{path} exists. Choose another name, or add --force.")
        try:
            for path, content in files.items():
                drafts[path].write_text(content, encoding="utf-8")
            for path, draft in drafts.items():
                draft.replace(path)
        finally:
            for draft in filter(os.path.lexists, drafts.values()):
                draft.unlink()
    except OSError as error:
        raise BadOption(f"cannot write {path}: {error.strerror}.") from None
