"""One `--auto` cell in a rank: turns the mode on, and off again if the code is distributed."""

import contextlib
import marshal
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from nb_ddp.base.sources import is_users_file
from nb_ddp.compat import patches, random_streams
from nb_ddp.compat.internals import dispatch
from nb_ddp.features.auto import one_device, trackers
from nb_ddp.features.auto.outcome import Outcome, Request
from nb_ddp.features.auto.ranks import ranks
from nb_ddp.features.auto.stand_ins import StandIns
from nb_ddp.features.auto.words import MAKE_REPLICAS
from nb_ddp.model import names
from nb_ddp.model.protocol import Execute
from nb_ddp.rank import events
from nb_ddp.rank.events import Order
from nb_ddp.rank.notebook import link
from nb_ddp.rank.parts import RankPart, Tools

if TYPE_CHECKING:
    from nb_ddp.features.auto.splitting import Splitting


class Part(RankPart):
    def __init__(self, tools: Tools, cell: Execute) -> None:
        self._tools, self._cell = tools, cell
        self._namespace = vars(sys.modules["__main__"])
        self._patched = StandIns(self._namespace)
        self._splitting: Splitting | None = None
        self._is_left_alone = False
        self._join_all: Callable[[], None] = lambda: None
        self._own_streams, self._seed = random_streams.read(), torch.initial_seed()

    def result(self) -> Outcome | None:
        if self._is_left_alone:
            return Outcome(is_left_alone=True)
        return self._splitting.outcome() if self._splitting else None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._patched as patched:
            if run := _ask("wandb run"):
                facts = run, torch.distributed.get_rank(), patched
                patched.when_imported("wandb", lambda: trackers.use_wandb_run(*facts))
            self._is_alone = not _may_distribute(marshal.loads(self._cell.code), self._namespace)
            with self._on_all_ranks() if len(self._cell.selected) > 1 else self._unsplit():
                yield

    @contextlib.contextmanager
    def _unsplit(self) -> Iterator[None]:
        self._hide_the_group(self._patched)
        yield

    @contextlib.contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        ranks.begin_cell(self._tools)
        random_streams.write(ranks.first_ranks(self._own_streams))
        self._seed = torch.initial_seed()
        if not (dispatch.find() and events.BACKWARD.is_available()):
            self._tools.libraries.set_mode(is_alone=False)
            yield
            return
        # These modules derive classes from torch's private ones.
        from nb_ddp.features.auto import files, joining, splitting

        made = self._splitting = splitting.Splitting(self._tools, self._cell, self._leave_alone)
        self._join_all = joining.join_all
        try:
            with self._patched as patched:
                made.install(patched)
                (writer := files.Files(self._cell.request_id, self._tools.folder)).install(patched)
                made.sharding.install(patched, "shard" in self._cell.switches)
                one_device.follow_rank_0(patched)
                if ranks.rank:
                    trackers.silence(patched)
                if self._is_alone:
                    one_device.hide_the_rank(patched, self._namespace)
                    writer.watch_libraries(patched, self._tools.rewriting.watchers)
                self._hide_the_group(patched)
                yield
            if not self._is_left_alone:
                joining.join_all()
        except BaseException:
            if not self._is_left_alone:
                made.join_after_stop(self._namespace)
            raise
        finally:
            ranks.end_cell()

    def _hide_the_group(self, patched: StandIns) -> None:
        """Until the code turns out to be distributed."""
        if self._is_alone:
            one_device.hide_from_libraries(patched)
        self._tools.libraries.set_mode(self._is_alone, self._leave_alone)
        patched.enter_context(events.DDP_INIT.subscribed(Order.FEATURE, self._distribute))
        signs = [patches.INIT_GROUP, patches.FULLY_SHARD, patches.FIRST_FSDP, patches.PARALLELIZE]
        # A framework that can see the group uses it.
        signs += [] if self._is_alone else [patches.CPU_STATE, patches.CONNECTOR_FLAGS]
        for each in signs:
            patched.replace(each, self._distribute)

    def _distribute(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        self._leave_alone()
        return call(*args, **kwargs)

    def _leave_alone(self) -> None:
        """The code sees to its ranks itself. Whatever the cell has done so far, they all hold."""
        if self._is_left_alone:
            return
        self._is_left_alone = True
        ranks.let_others_go()
        self._join_all()
        if self._splitting:
            self._splitting.sharding.make_whole()
        self._patched.close()
        self._tools.libraries.set_mode(is_alone=False)
        _ask("leave alone")
        if self._splitting and torch.initial_seed() == self._seed:
            random_streams.write(self._own_streams)
        self._tools.give_own_noise(self._cell)


def _ask(request: Request) -> Any:
    notebook = link.current()
    return notebook and notebook.request("auto", request)


def _may_distribute(cell: types.CodeType, namespace: dict[str, Any]) -> bool:
    """Whether a function that the cell may call names DDP, and so needs to know its rank."""
    todo, seen = set(names.usage(cell).words), set[str]()
    while todo:
        seen.add(word := todo.pop())
        value = namespace.get(word)
        for each in vars(value).values() if isinstance(value, type) else [value]:
            if type(each) is types.FunctionType and is_users_file(each.__code__.co_filename):
                todo |= names.usage(each.__code__).words - seen
    return any(map(MAKE_REPLICAS.fullmatch, seen))
