"""Together, did the ranks see each training sample once, and each with its own randomness?"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sized
from typing import Any

from nb_ddp.base import text
from nb_ddp.diagnose.audit.ledger import Ledger, among_peers
from nb_ddp.model.notes import Draw, Epoch, ForwardInputs, SameOrder

_ENOUGH_BATCHES = 5
_NEARLY_ALL, _SOME = 0.9, 0.05
_NO_CHANCE_FROM = 8
_SHARD = "Give the DataLoader a `DistributedSampler`."
_OWN_SEED = "Seed each rank once the model and the splits are made: `{}(rank)`."
_OWN_GENERATOR = (
    "Keep the sampler, give it `generator=torch.Generator().manual_seed(rank)`, and let each rank "
    "draw its share of the samples."
)
_OWN_RANK = "Leave `num_replicas` and `rank` of its sampler to their defaults."
_DIFFERENT_DATA = (
    "The data set of {loader} is not the same on all ranks, yet each takes only a part of its "
    "own. Samples are left out, and one rank may validate on what another trains on. Make it "
    "the same on all ranks, with one seed and one order, "
    "or drop the `DistributedSampler` if it is sharded already."
)

Group = dict[int, Epoch]


def count_same_batches(ledger: Ledger) -> int:
    """Returns how many batches were compared if each was the same on all ranks, or else 0."""
    matched = ledger.matched(ForwardInputs, lambda it: (it.wrapper, it.number)).values()
    whole = [list(each.values()) for each in matched if len(each) == len(ledger.ranks) > 1]
    return len(whole) * all(batch == each[0] for each in whole for batch in each)


def same_batches(ledger: Ledger) -> str | None:
    least = 1 if ledger.is_over else _ENOUGH_BATCHES
    words: str | None
    if count_same_batches(ledger) >= least:
        words = "Every rank trained on the same batches, so the extra ranks added nothing."
    elif (words := _some_same_batches(ledger)) is None:
        return None
    epochs = [it for each in ledger.of(Epoch).values() for it in each]
    if any(each.is_iterable for each in epochs):
        return f"{words} An iterable data set must yield only its rank's part."
    if any(each.sampler == "other" for each in epochs):
        return f"{words} {_OWN_GENERATOR}"
    if any(each.sampler == "sharded" for each in epochs):
        return f"{words} {_OWN_RANK}"
    return f"{words} {_SHARD} For made-up data, seed each rank: `torch.manual_seed(rank)`."


def _some_same_batches(ledger: Ledger) -> str | None:
    """Finds equal batches on only some ranks or steps. One shared dummy batch is not a fault."""
    equal: dict[tuple[int, ...], set[str]] = defaultdict(set)
    matched = ledger.matched(ForwardInputs, lambda it: (it.wrapper, it.number)).values()
    groups = [group for notes in matched for group in among_peers(notes)]
    for group in groups if ledger.is_over else ():
        varied = {r: repr(it.checksums) for r, it in group.items() if it.size >= _NO_CHANCE_FROM}
        if ranks := _alike(varied):
            equal[ranks].add(varied[ranks[0]])
    for ranks, batches in equal.items():
        if len(batches) > 1:
            return (
                f"{text.ranks(ranks).capitalize()} trained on the same batch in {len(batches)} of "
                f"the {len(groups)} steps that were compared."
            )
    return None


def _alike(values: dict[int, Any]) -> tuple[int, ...]:
    """Returns the largest set of ranks that have the same value, if any two do."""
    (common, count), *_ = Counter(values.values()).most_common(1) or [(None, 0)]
    return tuple(rank for rank, each in values.items() if each == common and count > 1)


def _whom(ranks: tuple[int, ...], group: Sized) -> str:
    return "every rank" if len(ranks) == len(group) else text.ranks(ranks)


def same_order(ledger: Ledger) -> str | None:
    notes = [it for each in ledger.of(SameOrder).values() for it in each]
    if any(each.is_training for each in notes):
        times = "again in its next epoch"
    elif notes and ledger.is_over and not ledger.has_steps:
        times = f"{max(each.passes for each in notes)} times"
    else:
        return None
    return (
        f"A shuffling DistributedSampler gave the same order {times}. "
        "Call `sampler.set_epoch(epoch)` before each epoch."
    )


def _groups(ledger: Ledger) -> Iterator[Group]:
    for notes in ledger.matched(Epoch, lambda it: it.key).values():
        yield from among_peers(notes)


def coverage(ledger: Ledger) -> str | None:
    for group in _groups(ledger):
        first = next(iter(group.values()))
        if len({each.is_whole for each in group.values()}) > 1 and not ledger.is_over:
            continue
        words = None
        if first.is_iterable:
            words = _repeated_rows(group)
        elif all(each.size is not None for each in group.values()):
            words = _indexed(group)
        if words:
            return words.replace("{loader}", f"the training loader{ledger.place(first.frame)}")
    for notes in ledger.of(Epoch).values():
        for each in notes:
            if each.is_iterable and each.workers > 1 and _share(each.rows, each.workers):
                return (
                    f"Each of the {each.workers} workers of the training loader"
                    f"{ledger.place(each.frame)} yields the same samples, so each is seen "
                    f"{each.workers} times in an epoch. Split the iterable data set by "
                    "`torch.utils.data.get_worker_info()`."
                )
            if each.is_iterable and each.workers > 1 and (count := _between_workers(each)):
                return (
                    f"The workers of the training loader{ledger.place(each.frame)} overlap: "
                    f"{count} of {len(each.rows)} samples came from another worker too. Split the "
                    "iterable data set by `torch.utils.data.get_worker_info()`."
                )
    return None


def _between_workers(epoch: Epoch) -> int:
    """Counts the samples that several workers gave, or 0 if the data may just have duplicates.

    A sample's position tells its worker, because workers give their batches in turn.
    """
    given = {(at // epoch.batch_size % epoch.workers, row) for at, row in enumerate(epoch.rows)}
    within, between = len(epoch.rows) - len(given), len(given) - len(set(epoch.rows))
    return between * (between >= max(8, _SOME * len(given)) and within * 10 <= between)


def _share(rows: list[int], times: int) -> bool:
    """Whether nearly every sample appears exactly `times` times."""
    counts = Counter(rows)
    exact = sum(count for count in counts.values() if count == times)
    return len(counts) > 2 and exact >= _NEARLY_ALL * len(rows)


def _repeated_rows(group: Group) -> str | None:
    distinct = [row for each in group.values() for row in set(each.rows)]
    first = next(iter(group.values()))
    # Samples with few possible values can be equal by chance.
    is_varied = len(set(first.rows)) * max(first.workers, 1) >= _NEARLY_ALL * len(first.rows)
    if first.is_routed or not is_varied:
        return None
    if not _share(distinct, len(group)):
        # Duplicates in the data itself would also show up within one rank.
        within = sum(len(each.rows) for each in group.values()) - len(distinct)
        between = len(distinct) - len(set(distinct))
        if between < max(3, _SOME * len(distinct), len(group)) or within * 10 > between:
            return None
        return (
            f"The ranks' parts of {{loader}} overlap: {between} of {len(distinct)} samples came on "
            "another rank too. An iterable data set must yield only its rank's part."
        )
    return (
        f"Every rank gets the same samples from {{loader}}, so each is seen {len(group)} times in "
        "an epoch. An iterable data set must yield only its rank's part, as in "
        "`itertools.islice(samples, rank, None, world_size)`."
    )


def _is_same_data(group: Group) -> bool | None:
    """Whether an index means the same sample on all ranks, or None if that is not known."""
    contents = {each.content for each in group.values()}
    if None not in contents:
        return len(contents) == 1
    if any(each.stride > 1 for each in group.values()):
        return None
    first, *others = (dict(zip(it.seen, it.rows, strict=False)) for it in group.values())
    verdicts = {first[index] == it[index] for it in others for index in first.keys() & it.keys()}
    return True if verdicts == {True} else None


def _indexed(group: Group) -> str | None:
    epochs, ranks = list(group.values()), len(group)
    first, is_same = epochs[0], _is_same_data(group)
    is_sharded = all(each.sampler == "sharded" for each in epochs)
    assert first.size is not None
    slack = ranks * first.batch_size - 1  # the most that padding repeats, or `drop_last` leaves out
    planned = sum(each.planned or 0 for each in epochs)
    takes_part = is_sharded and (first.planned or 0) < first.size - first.batch_size + 1
    if is_same is False:
        return _DIFFERENT_DATA if takes_part else None
    if len({each.members for each in epochs}) > 1:
        return _splits(group) if is_same else None
    if is_sharded and planned < first.size - slack:
        return (
            f"Together the ranks see {planned} of the {first.size} samples of {{loader}} in an "
            "epoch. It is sharded twice, or its sampler was made for other data or more ranks. "
            "A framework that shards a loader needs one with no `DistributedSampler`."
        )
    if first.is_routed or not (is_same or is_sharded):
        return None
    if planned >= ranks * (first.size - first.batch_size + 1) and planned > first.size + slack:
        return (
            f"Every rank goes through all {first.size} samples of {{loader}}, so each is seen "
            f"{ranks} times in an epoch. {_SHARD if not is_sharded else _OWN_RANK}"
        )
    seen = [index for each in epochs for index in each.seen]
    padding = max(planned - first.size, 0)
    if (repeats := len(seen) - len(set(seen))) > padding:
        about = "about " * (first.stride > 1)
        count = (
            f": {about}{(repeats - padding) * first.stride} of {first.size} are never seen"
            if all(each.is_whole for each in epochs)
            else ""
        )
        return (
            f"The ranks' parts of {{loader}} overlap, and other samples are left out{count}. "
            "Give their samplers one seed and one epoch, and the data one order on all ranks."
        )
    return None


def _splits(group: Group) -> str | None:
    (rank, first), *others = group.items()
    for other, second in others:
        common, own = first.members & second.members, second.members - first.members
        if len(common) > len(group) * (first.sampler != "sharded") and own:
            about = "about " * (first.stride > 1)
            return (
                f"The ranks split the data of {{loader}} differently: rank {other} trains on "
                f"{about}{text.count(len(own) * first.stride, 'sample')} that rank {rank} holds "
                "out, so its validation score is too good. Split with one seed on all ranks."
            )
    return _DIFFERENT_DATA if first.sampler == "sharded" else None


def same_noise(ledger: Ledger) -> str | None:
    for notes in ledger.matched(Draw, lambda it: (it.frame, it.function)).values():
        for group in among_peers(notes):
            if ranks := _alike({rank: each.state for rank, each in group.items()}):
                first = next(iter(group.values()))
                seed = "np.random.seed" if "numpy" in first.function else "torch.manual_seed"
                return (
                    f"`{first.function}`{ledger.place(first.frame)} gives {_whom(ranks, group)} "
                    "the same random numbers, so a step sees less variety than its batch size "
                    "suggests. " + _OWN_SEED.format(seed)
                )
    for epochs in _groups(ledger):
        epoch = next(iter(epochs.values()))
        if ranks := _alike({r: it.augmentation for r, it in epochs.items() if it.augmentation}):
            return (
                f"The training loader{ledger.place(epoch.frame)} draws the same random numbers on "
                f"{_whom(ranks, epochs)}, so their samples get the same augmentation. "
                f"{_OWN_SEED.format('torch.manual_seed')} "
                "If it has no workers, seed `random` and NumPy likewise."
            )
    return None
