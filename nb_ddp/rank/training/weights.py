"""Summaries of the models that variables hold, for comparing replicas."""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
import xxhash

from nb_ddp.compat import training
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import modules, tensors
from nb_ddp.model.names import root
from nb_ddp.model.protocol import Weights
from nb_ddp.state import tensor_digest

_SMALL_BYTES, _JOINED_BYTES = 32 << 10, 16 << 20
_JOINABLE = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
_known_finite: deque[tuple[bytes, bytes]] = deque(maxlen=16)


def holders(namespace: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(root(path) for path, _ in _models(namespace)))


def summarize(
    names: list[str], namespace: dict[str, Any], is_wrapped: Callable[[list[Any]], bool]
) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    covered: set[int] = set()
    models = _models({name: namespace.get(name) for name in names})
    layers = {path: list(model.modules()) for path, model in models}
    # A layer or an alias of a model that is already summarized would only repeat its warning.
    for path, model in sorted(models, key=lambda pair: -len(layers[pair[0]])):
        if id(model) not in covered:
            covered.update(map(id, layers[path]))
            held = {id(it): it for each in layers[path] for it in modules.own_parameters(each)}
            if parameters := [it for it in held.values() if not is_sharded(it)]:
                found[path] = _summary(parameters)._replace(is_wrapped=is_wrapped(layers[path]))
    return found


def _models(variables: dict[str, Any]) -> list[tuple[str, torch.nn.Module]]:
    parts = training.parts_of(variables).items()
    return [(path, part) for path, part in parts if isinstance(part, torch.nn.Module)]


def is_sharded(tensor: Any) -> bool:
    """Sharded weights are tensor subclasses or carry a mark, and are meant to differ by rank."""
    is_plain = type(tensor) in (torch.nn.Parameter, torch.Tensor) and tensor.layout is torch.strided
    is_marked = "ds_tensor" in vars(tensor) or any(map(vars(tensor).get, tensors.SHARDING_MARKS))
    return not is_plain or tensor.is_meta or is_marked


@torch.no_grad()
def _summary(parameters: list[Any]) -> Weights:
    layout = hash(tuple(map(attrgetter("shape"), parameters)))
    dtypes = [
        (str(it), len(list(run))) for it, run in groupby(map(attrgetter("dtype"), parameters))
    ]
    blocks = _joined(parameters)
    key = xxhash.xxh3_128_digest(repr((layout, dtypes)).encode()), tensor_digest(blocks)
    is_finite = key in _known_finite or _are_finite(blocks)
    if is_finite:
        _known_finite.append(key)
    return Weights(*key, is_finite, len({it.device for it in blocks if runtime.is_on_gpu(it)}))


def _joined(parameters: list[Any]) -> list[Any]:
    """Concatenates the small parameters, since each tensor costs several calls or GPU kernels."""
    blocks, small, room = [], defaultdict(list), _JOINED_BYTES
    for each in parameters:
        if (size := each.nbytes) <= min(_SMALL_BYTES, room) and each.dtype in _JOINABLE:
            room -= size
            small[each.device, each.dtype].append(each)
        else:
            blocks.append(each)
    return blocks + list(map(tensors.joined, small.values()))


def _are_finite(parameters: list[torch.Tensor]) -> bool:
    """Checks the minimum and maximum, which show a NaN or an infinity without a copy."""
    extremes: dict[object, list[torch.Tensor]] = defaultdict(list)
    for each in parameters:
        if each.dtype.is_floating_point and each.dtype.itemsize > 1 and each.numel():
            extremes[each.device, each.dtype] += each.aminmax()
    return all(bool(torch.stack(alike).isfinite().all()) for alike in extremes.values())
