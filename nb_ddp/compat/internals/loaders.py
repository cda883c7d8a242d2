"""The insides of a DataLoader's iterator."""

import itertools
import sys
from typing import Any

from nb_ddp.compat.private import uses

_MODULE = "torch.utils.data.dataloader"
_WITH_WORKERS = f"{_MODULE}._MultiProcessingDataLoaderIter"


@uses(
    f"{_MODULE}._BaseDataLoaderIter._num_workers",
    "Advice on a slow loader does not count its workers.",
    lambda _: 0,
)
def worker_count(iterator: Any) -> int:
    return int(iterator._num_workers)


@uses(
    f"{_MODULE}._BaseDataLoaderIter._base_seed",
    "Under `--auto`, the augmentation of a loop repeats when its cell runs again.",
    lambda _: 0,
)
def seed_of_pass(iterator: Any) -> int:
    return int(iterator._base_seed)


@uses(
    f"{_WITH_WORKERS}.{{_rcvd_idx,_task_info,_workers}}",
    "The view does not name a loader's worker that is late.",
)
def awaited_batch(iterator: Any) -> tuple[int, int, int] | None:
    """The number of the batch that is due and has not come, and its worker's number and pid."""
    if not worker_count(iterator):
        return None
    task = iterator._task_info.get(number := iterator._rcvd_idx, ())
    return (number, task[0], iterator._workers[task[0]].pid) if len(task) == 1 else None


def is_pass(value: Any) -> bool:
    return type(value).__module__ == _MODULE and hasattr(type(value), "__next__")


_IS_LOADED = "A run that is resumed inside an epoch loads other batches."


def has_workers(iterator: Any) -> bool:
    """False until its constructor has started them."""
    return "_workers" in vars(iterator)


@uses(f"{_MODULE}._BaseDataLoaderIter._num_yielded", _IS_LOADED, lambda _: 0)
def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


@uses(f"{_MODULE}._BaseDataLoaderIter._sampler_iter", _IS_LOADED)
def skip(iterator: Any, batches: int) -> None:
    for _ in itertools.islice(iterator._sampler_iter, batches):
        pass


@uses(f"{_MODULE}._BaseDataLoaderIter._sampler_iter", _IS_LOADED, lambda _: {})
def source_of(iterator: Any) -> dict[str, Any]:
    """The iterator from which a pass takes its indices or, in this process, its samples."""
    stream = getattr(vars(iterator).get("_dataset_fetcher"), "dataset_iter", None)
    return {"sampler": iterator._sampler_iter} if stream is None else {"stream": stream}


def fresh_pass(loader: Any, seed: int) -> Any:
    """One with new workers, whatever wraps the loader's `__iter__`."""
    vars(loader)["_iterator"] = None
    made = sys.modules[_MODULE].DataLoader.__iter__(loader)
    vars(made)["_base_seed"] = seed
    return made


@uses(f"{_WITH_WORKERS}._shutdown_workers", "A resumed run keeps idle workers for an epoch.")
def end_workers(iterator: Any) -> None:
    if has_workers(iterator):
        iterator._shutdown_workers()
