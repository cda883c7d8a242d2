"""Says whose value a cell shows, if its last expression differs between the ranks."""

import re

from nb_ddp.base import text
from nb_ddp.model.protocol import Finished

_SHORT = 60
_OF_ONE_PROCESS = re.compile(r"0x[0-9a-f]{6,}|(?<=device='cuda):\d+")


def note(finished: dict[int, Finished], selected: tuple[int, ...]) -> str:
    if (first := selected[0]) not in finished or not finished[first].shown:
        return ""
    shown = {
        rank: str(each.shown[0].get("text/plain", "")) if each.shown else "None"
        for rank, each in sorted(finished.items())
        if rank in selected
    }
    bare = {rank: _OF_ONE_PROCESS.sub("", each) for rank, each in shown.items()}
    if not (others := [rank for rank in bare if bare[rank] != bare[first]]):
        return ""
    example = shown[others[0]]
    is_short = len(example) <= _SHORT and {*example}.isdisjoint("\n`")
    words = f"the cell's value is rank {first}'s, and differs on {text.ranks(others)}"
    return words + f" (rank {others[0]} has `{example}`)" * is_short
