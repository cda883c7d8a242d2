"""The `%%ddp` and `%ddp` magics."""

import functools
import inspect
import sys
from typing import Any, cast

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from nb_ddp.base import interrupts
from nb_ddp.errors import CellSyntaxError
from nb_ddp.jupyter import current, hooks, routing, waiting
from nb_ddp.jupyter.completion import Assistant
from nb_ddp.jupyter.history import History
from nb_ddp.jupyter.ordinary import OrdinaryCells
from nb_ddp.model import cells, names, options
from nb_ddp.model.options import BadOption
from nb_ddp.model.report import Failure

_ABSENT = object()


class Shown:
    """Stands in for a last expression that does not look the same in the kernel."""

    def __init__(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._bundle = (data, metadata)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._bundle

    def __repr__(self) -> str:
        return str(self._bundle[0].get("text/plain", ""))


@magics_class
class DDPMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._shell = shell
        self.history = History.of(shell)
        self.switch = routing.Switch(shell)
        self.assistant = Assistant(shell, self.switch)
        self.ordinary = OrdinaryCells(shell, self.switch)
        self.ipythons_debug = shell.find_line_magic("debug")

    @cell_magic("ddp")  # type: ignore[arg-type]
    def run_cell(self, line: str, cell: str) -> Any:
        """Run this cell on every rank of a warm torchrun pool.

            %%ddp --gpus 4
            ddp = DDP(model.to(device))
            ...

        The variables that the cell reads go out, and rank 0's changes come back. Each rank keeps
        its own variables from cell to cell. The process group is already up, and the cell sees
        `rank`, `local_rank`, `world_size` and `device`. Interrupt the kernel to stop the cell, and
        again to kill the ranks.

        The pool. With no flag: the running one, else all GPUs, else 2 CPU ranks.
        POOL_FLAGS

        The cell.
        CELL_FLAGS

        `# nb_ddp: --gpus 4` as the first line does the same, in a cell that linters can read.

        Flags take `{expr}` and `$name`. `%config DDP` lists the settings, and `%ddp?` the tools.
        """
        self.history.flags = line
        session = current.session()
        with interrupts.guarded(), session.turn():
            try:
                asked = options.parse_options(line)
                if asked.everywhere:
                    return self._everywhere(self._compile(cell), asked)
                result = session.execute(self._compile(cell), asked)
            except BadOption as error:
                raise UsageError(f"%%ddp: {error}") from None
            finally:
                value = session.namespace.pop(names.VALUE, _ABSENT)
        if result.shown is None:
            return None
        if value is not _ABSENT and self._looks_like(value, result.shown[0]):
            return value
        return Shown(*result.shown)

    cast(Any, run_cell).__doc__ = (
        inspect.cleandoc(run_cell.__doc__ or "")
        .replace("POOL_FLAGS", options.help_page(options.POOL_FLAGS))
        .replace("CELL_FLAGS", options.help_page(options.CELL_FLAGS))
    )

    def _everywhere(self, cell: cells.Cell, asked: options.Options) -> None:
        shell, origin = self._shell, self.history.origin(cell.filename)
        blank = cell.source[: len(cell.source) - len(cell.source.lstrip("\n"))]
        try:
            code = compile(blank + shell.transform_cell(cell.source), cell.filename, "exec")
        except SyntaxError as error:
            raise BadOption(f"--everywhere cannot run this in the kernel: {error.msg}.") from None
        key = (origin and origin.cell_id) or cell.source
        current.session().everywhere(key, cell, asked, lambda: exec(code, shell.user_global_ns))

    def _looks_like(self, value: Any, data: dict[str, Any]) -> bool:
        own, _ = self._shell.display_formatter.format(value, include=list(data))
        return bool(own.keys() == data.keys() and own.get("text/plain") == data.get("text/plain"))

    def _compile(self, body: str) -> cells.Cell:
        shell = self._shell
        source, filename = self.history.cache(body.replace("\r\n", "\n").replace("\r", "\n"))
        try:
            return cells.compile_cell(source, filename, shell.transform_cell, shell.compile.flags)
        except SyntaxError as error:
            line = error.lineno or 1
            culprit = "".join(source.splitlines()[line - 1 : line]).strip()
            raise CellSyntaxError(f"{error.msg} (line {line})\n  {culprit}") from None

    @line_magic("ddp")  # type: ignore[arg-type]
    def run_command(self, line: str) -> Any:
        """Manage the pool of ranks. `%%ddp?` describes the cell magic.

        %ddp start [flags]    warm a pool in the background (--gpus, --cpus, --hosts and so on)
        %ddp stop             end the pool, and keep what only the ranks have (or `--discard`)
        %ddp restart [flags]  the same, then start a new one
        %ddp on [flags]       run the following cells on the ranks, with the flags of `%%ddp`
        %ddp off              run them in the kernel again
        %ddp run [flags] train.py ARGS
                              run a script on the ranks, or `-m module`, and keep its globals
        %ddp wait             wait for the run in the background, and raise its error
        %ddp cancel           stop it, as an interrupt would
        %ddp attach [ID]      take over a detached run, and wait for it (unless --background)
        %ddp ls               your pools, detached runs and checkpoints; `%ddp rm ID` deletes one
        %ddp status           the ranks, and the variables that only they have
        %ddp pull [a b]       bring these back from rank 0, also `trainer.model`; or all that stayed
        %ddp logs [RANK]      what the ranks have printed; `--save FILE` writes all of it
        %ddp debug [RANK]     open the debugger on the last cell's exception
        %ddp doctor [--json]  check GPUs, torch build and memory, here or on --hosts or --nodes
        %ddp doctor --selftest [flags]
                              train, stop and recover on a pool of its own, and check the results
        %ddp export [FILE]    write the cells run so far as a torchrun script (--slurm, --force)
        FEATURE_COMMANDS
        """
        session = current.session()
        with interrupts.delayed():  # an interrupted import cannot be resumed
            from nb_ddp.jupyter.commands import Commands

        try:
            return Commands(self._shell, session, self.switch).run(line)
        except BadOption as error:
            raise UsageError(f"%ddp: {error}") from None

    cast(Any, run_command).__doc__ = inspect.cleandoc(run_command.__doc__ or "").replace(
        "FEATURE_COMMANDS",
        "\n".join(
            f"%ddp {it.name} {it.arguments}\n{'':22}{it.help}" for it in options.FEATURE_COMMANDS
        ),
    )

    def debug(self, line: str = "", **options: Any) -> Any:
        """IPython's `%debug`. After an error of the ranks, it is `%ddp debug`."""
        run = current.opened and current.opened.last_run
        error = getattr(sys, "last_value", None)
        is_of_ranks = run and run.raised and error and run.failure == Failure.of(error)
        if is_of_ranks and not line:
            return self.run_command("debug")
        return self.ipythons_debug(line, **options)


def install(shell: Any) -> None:
    current.attach(shell)
    current.settings.update_config(shell.config)
    magics = DDPMagics(shell)
    shell.register_magics(magics)
    debug = functools.wraps(magics.ipythons_debug)(functools.partial(magics.debug))
    shell.register_magic_function(debug, "line", "debug")
    magics.assistant.install()
    shell.configurables.append(current.settings)
    shell.input_transformers_cleanup.append(routing.marker_as_magic)
    shell.input_transformers_post.append(routing.allow_empty_body)
    shell.ast_transformers.append(magics.switch)
    hooks.of(shell).before.append(magics.switch.before)
    hooks.of(shell).around(magics.ordinary.before, magics.ordinary.after)
    shell.user_ns.setdefault("nb_ddp", sys.modules["nb_ddp"])  # messages suggest `nb_ddp.…` calls
    waiting.mention()


def uninstall(shell: Any) -> None:
    magics = shell.magics_manager.registry[DDPMagics.__name__]
    if current.opened and current.opened.pool:
        magics.run_command("stop")
    magics.assistant.uninstall()
    shell.register_magic_function(magics.ipythons_debug, "line", "debug")
    shell.configurables.remove(current.settings)
    shell.input_transformers_cleanup.remove(routing.marker_as_magic)
    shell.input_transformers_post.remove(routing.allow_empty_body)
    shell.ast_transformers.remove(magics.switch)
    hooks.of(shell).before.remove(magics.switch.before)
    hooks.of(shell).before.remove(magics.ordinary.before)
    hooks.of(shell).after.remove(magics.ordinary.after)
    for kind in ("line", "cell"):
        shell.magics_manager.magics[kind].pop("ddp", None)
