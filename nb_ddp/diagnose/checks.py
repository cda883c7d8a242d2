"""Warnings about what a cell has left behind: its models, its files and its GPU memory."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations, starmap

from nb_ddp.base import text
from nb_ddp.compat.accelerators.runtime import FIRST_GPU, device_name
from nb_ddp.diagnose.audit.steps import NAN_ADVICE
from nb_ddp.model.protocol import FileIdentity, Observations, Weights

Warning = tuple[str, str]
"""The check's name, as in `DDP.skip_checks`, and its text."""


def about_weights(name: str, weights: dict[int, Weights], compare: bool) -> Iterator[Warning]:
    if broken := [rank for rank, each in weights.items() if not each.is_finite]:
        yield (
            "nan",
            f"`{name}` has NaN or Inf weights on {text.ranks(broken)}. {NAN_ADVICE}",
        )
    # Models of different shapes are stages or shards, not replicas.
    versions: dict[bytes, list[int]] = defaultdict(list)
    for rank, each in sorted(weights.items()):
        versions[each.digest].append(rank)
    if compare and len(versions) > 1 and len({each.layout for each in weights.values()}) == 1:
        first = next(iter(versions.values()))
        others = text.ranks(weights.keys() - set(first))
        cause = (
            "No optimizer step shows why, so other code has changed them on some ranks."
            if weights[first[0]].is_wrapped
            else "It is in no DDP wrapper. To train one model, wrap it and call the wrapper."
        )
        yield (
            "drift",
            f"`{name}` has drifted apart: its weights on {others} differ from "
            f"those on {text.ranks(first)}. {cause}",
        )
    if spread := [rank for rank, each in weights.items() if each.gpus > 1]:
        yield (
            "devices",
            f"`{name}` is spread over several GPUs inside {text.ranks(spread)}, as by "
            '`device_map="auto"`. Each rank has one GPU: use `device_map={"": device}`.',
        )


def about_conduct(notes: dict[int, Observations], ranks_per_host: int) -> Iterator[Warning]:
    if writers := _common_files(notes, ranks_per_host):
        shared = sorted(writers)
        yield (
            "shared_file",
            f"Several ranks wrote {text.listing(shared, 3)} ({text.ranks(writers[shared[0]])}), "
            "which can corrupt it. Write under `if rank == 0:`, or put the rank in the name.",
        )
    for rank, each in notes.items():
        for index, size in each.foreign_gpus.items():
            yield (
                "devices",
                f"Rank {rank} holds {text.size(size)} on {device_name(index)}, another rank's GPU. "
                "Use `device`, and `torch.load(..., map_location=device)`.",
            )
    if parallel := [rank for rank, each in notes.items() if each.data_parallel]:
        yield (
            "devices",
            f"`nn.DataParallel` inside {text.ranks(parallel)} competes for every GPU. Use DDP.",
        )


def _common_files(notes: dict[int, Observations], ranks_per_host: int) -> dict[str, list[int]]:
    writers: dict[str, dict[int, FileIdentity]] = defaultdict(dict)
    for rank, each in notes.items():
        for path, identity in each.written.items():
            writers[path][rank] = identity
    return {
        path: list(found)
        for path, found in writers.items()
        if len({rank // ranks_per_host for rank in found}) < len(found)
        or any(starmap(_is_one_file, combinations(found.values(), 2)))
    }


def _is_one_file(first: FileIdentity, second: FileIdentity) -> bool:
    """Compares the disks as well, since files on two hosts often have equal inodes.

    A network disk matches any disk, because one host may serve its own to another.
    """
    return first[0] == second[0] and (first[1] == second[1] or None in (first[1], second[1]))


def about_source(strings: Collection[str], has_several_gpus: bool) -> Iterator[Warning]:
    if has_several_gpus and FIRST_GPU in strings:
        yield (
            "devices",
            f'A hard-coded "{FIRST_GPU}" puts every rank on the first GPU. Use `device`.',
        )
