"""The kernel's part of `nb_ddp.map`."""

import random
import reprlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nb_ddp.base import items, text
from nb_ddp.errors import HangError, RankError, StateError
from nb_ddp.output.dealer import Dealer
from nb_ddp.output.record import RunRecord


class Map:
    unfinished: "Map | None" = None
    """The latest, if it has ended early."""

    def __init__(self, function: Callable[[Any], Any], given: Iterable[Any], resume: bool) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.shared: list[Any] = []
        packer = items.Packer(self.shared, may_share_more=True)
        self.items: list[bytes] = []
        for index, item in enumerate(given):
            try:
                self.items.append(packer.pack(item))
            except Exception as error:
                raise StateError(f"items[{index}] cannot travel: {text.error(error)}") from None
        self.done: dict[int, Any] = {}
        if resume:
            self._resume(Map.unfinished)
        else:
            torch = sys.modules.get("torch")
            self.seed = (
                int(torch.randint(1 << 62, (), device="cpu")) if torch else random.getrandbits(62)
            )

    def _resume(self, earlier: "Map | None") -> None:
        if earlier is None:
            raise StateError("there is nothing to resume: no map has ended early in this kernel.")
        if (earlier.name, len(earlier.items)) != (self.name, len(self.items)):
            raise StateError(
                f"the map that ended early was of `{earlier.name}` and {len(earlier.items):,} "
                f"items, and this is of `{self.name}` and {len(self.items):,}."
            )
        self.done, self.seed = dict(earlier.done), earlier.seed

    def dealer(self, ranks: int) -> Dealer:
        return Dealer(self.items, dict.fromkeys(self.done, b""), ranks)

    def _take(self, dealer: Dealer) -> None:
        for index in dealer.results.keys() - self.done.keys():
            try:
                self.done[index] = items.unpack(dealer.results[index], self.shared)
            except Exception as error:
                Map.unfinished = self
                raise StateError(
                    f"the result of items[{index}] cannot be rebuilt: {text.error(error)}"
                ) from None
            dealer.results[index] = b""

    def results(self, record: RunRecord) -> list[Any]:
        assert record.dealer
        self._take(record.dealer)
        if lacking := [index for index in range(len(self.items)) if index not in self.done]:
            raise self.explain(RankError(f"items[{lacking[0]}] has ended its rank's part."), record)
        Map.unfinished = None
        return [self.done[index] for index in range(len(self.items))]

    def explain(self, error: BaseException, record: RunRecord) -> BaseException:
        """Keeps what is done, and has the error say so."""
        if (dealer := record.dealer) is None or "results" in vars(error):
            return error
        self._take(dealer)
        Map.unfinished, rows = self, [str(error)]
        has_died = isinstance(error, RankError) and "in items[" not in str(error)
        if has_died and (hand := dealer.hands.get(getattr(error, "rank", -1))):
            first = reprlib.repr(items.unpack(self.items[hand[0]], self.shared))
            later = f", or one of the {len(hand) - 1} after it" * (len(hand) > 1)
            rows.append(f"That was in items[{hand[0]}]: {first}{later}")
        if isinstance(error, HangError):
            rows.append(
                "In a map each rank works alone, so the function can use no collective or DDP."
            )
        rows.append(
            f"{len(self.done):,} of {len(self.items):,} items are done, and this error's `results` "
            "has them by index. The same call with `resume=True` runs only the rest."
        )
        error.args, vars(error)["results"] = ("\n".join(rows),), dict(sorted(self.done.items()))
        return error
