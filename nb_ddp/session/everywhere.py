"""`--everywhere`: set-up cells, which run in the kernel and on the ranks of every pool."""

from collections.abc import Callable, Collection

from nb_ddp.base import interrupts
from nb_ddp.errors import HangError, RankError, StateError
from nb_ddp.model import names
from nb_ddp.model.cells import Cell
from nb_ddp.model.options import Options, Request
from nb_ddp.session.pools import Pools
from nb_ddp.state import can_travel

_DROPPED = "failed in the new pool. It is skipped until you run it again."


class SetUpCells:
    def __init__(
        self,
        pools: Pools,
        run: Callable[[Cell, Options], object],
        send: Callable[[Collection[str]], None],
    ) -> None:
        """`run` runs a cell on the ranks, and `send` gives them the kernel's variables."""
        self._pools, self._run, self._send = pools, run, send
        self.cells = pools.set_up_cells

    def catch_up(self, request: Request) -> None:
        """Runs the set-up cells that the current pool has not run yet."""
        for key, cell in list(self.cells.items()):
            if cell not in self._pools.has_run:
                try:
                    self._run(cell, Options(request, plain=True, everywhere=True))
                except (RankError, HangError, StateError) as error:
                    del self.cells[key]
                    first_line = cell.source.strip().partition("\n")[0]
                    error.args = (
                        f"{error}\nThe set-up cell that begins `{first_line}` {_DROPPED}",
                    )
                    raise
                # The kernel's variables already have this cell's changes. Overwrite the ranks'
                # copies, which have had them twice.
                self._pools.state.note_all_written()
                self._level(cell)

    def add(self, key: str, cell: Cell, in_kernel: Callable[[], None], on_ranks: bool) -> None:
        """Runs the cell in the kernel, and remembers it for later pools.

        `on_ranks` says that the pool has just run it too, on the variables as they were before.
        """
        pools, namespace = self._pools, self._pools.namespace
        with interrupts.abortable():
            in_kernel()
        made = {name: namespace[name] for name in _made(cell) & namespace.keys()}
        pools.own |= {name: value for name, value in made.items() if not can_travel(value)}
        self.cells[key] = cell
        if on_ranks and pools.current and not pools.current.damage:
            self._level(cell)

    def _level(self, cell: Cell) -> None:
        """Once both sides have run the cell, sends the kernel's values of what it assigned."""
        self._pools.has_run.add(cell)
        self._send(_made(cell) & self._pools.namespace.keys())


def _made(cell: Cell) -> frozenset[str]:
    return names.usage(cell.code).writes - names.RANK_NAMES - {names.VALUE}
