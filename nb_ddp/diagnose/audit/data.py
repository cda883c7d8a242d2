"""Together, did the ranks see each training sample once, and each with its own randomness?"""

from collections import Counter
from collections.abc import Iterator

from nb_ddp.base import text
from nb_ddp.diagnose.audit.ledger import Ledger, among_peers
from nb_ddp.model.notes import Batch, Draw, Epoch, SameOrder

_ENOUGH_BATCHES = 5
_NEARLY_ALL = 0.9
_SHARD = "Give the DataLoader a `DistributedSampler`."
_OWN_SEED = "Seed each rank once the model and the splits are made: `{}(rank)`."
_OWN_RANK = "Leave `num_replicas` and `rank` of its sampler to their defaults."
_DIFFERENT_DATA = (
    "The data set of {loader} is not the same on all ranks, yet each takes only a part of its "
    "own. Samples are left out, and one rank may validate on what another trains on. Make it "
    "alike on all ranks, with one seed and one order, "
    "or drop the `DistributedSampler` if it is sharded already."
)

Group = dict[int, Epoch]


def count_same_batches(ledger: Ledger) -> int:
    """The batches that were compared, if each was the same on all ranks. Otherwise 0."""
    matched = ledger.matched(Batch, lambda it: (it.wrapper, it.number)).values()
    whole = [list(each.values()) for each in matched if len(each) == len(ledger.ranks) > 1]
    return len(whole) * all(batch == each[0] for each in whole for batch in each)


def same_batches(ledger: Ledger) -> str | None:
    if count_same_batches(ledger) < (1 if ledger.is_over else _ENOUGH_BATCHES):
        return None
    is_iterable = any(it.is_iterable for each in ledger.of(Epoch).values() for it in each)
    fix = (
        "An iterable data set must yield only its rank's part."
        if is_iterable
        else f"{_SHARD} For made-up data, seed each rank: `torch.manual_seed(rank)`."
    )
    return f"Every rank trained on the same batches, so the extra ranks added nothing. {fix}"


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
    return None


def _share(rows: list[int], times: int) -> bool:
    """Whether nearly every sample is there exactly so many times."""
    counts = Counter(rows)
    exact = sum(count for count in counts.values() if count == times)
    return len(counts) > 2 and exact >= _NEARLY_ALL * len(rows)


def _repeated_rows(group: Group) -> str | None:
    distinct = [row for each in group.values() for row in set(each.rows)]
    first = next(iter(group.values()))
    # Samples of a few possible values meet by chance.
    is_varied = len(set(first.rows)) * max(first.workers, 1) >= _NEARLY_ALL * len(first.rows)
    if first.is_routed or not (is_varied and _share(distinct, len(group))):
        return None
    return (
        f"Every rank gets the same samples from {{loader}}, so each is seen {len(group)} times in "
        "an epoch. An iterable data set must yield only its rank's part, as in "
        "`itertools.islice(samples, rank, None, world_size)`."
    )


def _is_same_data(group: Group) -> bool | None:
    """Whether an index means one sample on all ranks. None if that is not known."""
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
                "out, so its validation is no test. Split with one seed on all ranks."
            )
    return _DIFFERENT_DATA if first.sampler == "sharded" else None


def same_noise(ledger: Ledger) -> str | None:
    for notes in ledger.matched(Draw, lambda it: (it.frame, it.function)).values():
        for group in among_peers(notes):
            if len({each.state for each in group.values()}) == 1:
                first = next(iter(group.values()))
                seed = "np.random.seed" if "numpy" in first.function else "torch.manual_seed"
                return (
                    f"`{first.function}`{ledger.place(first.frame)} gives every rank the same "
                    "random numbers, so a step sees less variety than its batch size suggests. "
                    + _OWN_SEED.format(seed)
                )
    for epochs in _groups(ledger):
        epoch = next(iter(epochs.values()))
        if epoch.augmentation and len({each.augmentation for each in epochs.values()}) == 1:
            return (
                f"The training loader{ledger.place(epoch.frame)} draws the same random numbers on "
                "every rank, so the ranks' samples are augmented alike. "
                f"{_OWN_SEED.format('torch.manual_seed')} "
                "If it has no workers, seed `random` and NumPy likewise."
            )
    return None
