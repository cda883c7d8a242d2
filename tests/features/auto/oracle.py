"""Runs a cell without the magic and with it, and compares all that a user could see.

The tests import this, and so do their kernels and ranks.
"""

import array
import collections
import io
import itertools
import json
import os
import pickle
import random
import re
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import torch

_NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")
_NOT_COMPARED = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    torch.device,
    io.IOBase,
)
_STAY = re.compile("tqdm|_csv|<(tqdm|writer)")
"""A bar and a CSV writer belong to the process that made them."""
_OURS = ("oracle", "where", "In", "Out", "exit", "quit", "open", "get_ipython")
work = array.array("q", [0, 0])
"""The numbers that have gone into layers with weights: in inference, and in training."""
_hooks = []
_expected, _usual = {}, {}


def _count(module, args):
    is_trial = torch._C._len_torch_dispatch_stack()
    if (
        module._parameters
        and "nb_ddp" not in str(type(module))
        and args
        and torch.is_tensor(args[0])
        and not is_trial
    ):
        work[torch.is_grad_enabled()] += args[0].numel()


def count_work(is_on=True):
    while _hooks:
        _hooks.pop().remove()
    if is_on:
        _hooks.append(torch.nn.modules.module.register_module_forward_pre_hook(_count))
    done, work[0], work[1] = list(work), 0, 0
    return done


def make_lazy(is_lazy):
    from nb_ddp.features.auto import joining

    usual = _usual.setdefault("size", joining.LAZY_FROM)
    joining.LAZY_FROM = 0 if is_lazy else usual


def make_units_small():
    """Otherwise each of these models would be one unit."""
    from nb_ddp.features.auto.sharding import units

    units.SMALLEST = 0


def begin(folder, dtype):
    os.makedirs(folder)
    os.chdir(folder)
    torch.set_default_dtype(dtype)
    torch.manual_seed(0), np.random.seed(0), random.seed(0)


def plain(value, depth=0):
    """A deep copy, as numbers, text, tensors, lists and dicts."""
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().to_dense().clone()
        has_gradient = value.is_leaf and value.grad is not None
        found = {"data": data, "on": value.device.type}
        return found | ({"grad": plain(value.grad)} if has_gradient else {})
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), depth)
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, _NOT_COMPARED) or depth > 7:
        return None
    if isinstance(value, torch.nn.Module):
        own = {k: v for k, v in vars(value).items() if k[0] != "_" and not callable(v)}
        value = own | value._parameters | value._buffers | value._modules
    elif isinstance(value, torch.optim.Optimizer):
        value = value.state_dict()
    elif hasattr(value, "columns"):
        value = value.to_dict("list")
    if isinstance(value, collections.abc.Mapping):
        return {str(key): plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [plain(each, depth + 1) for each in value]
    if type(value).__module__ == "__main__" or isinstance(value, torch.distributions.Distribution):
        return plain(vars(value), depth + 1)
    return type(value).__name__


def _content(path):
    if path.suffix in (".pt", ".pth"):
        return plain(torch.load(path, weights_only=False, map_location="cpu"))
    if path.suffix == ".safetensors":
        return plain(sys.modules["safetensors.torch"].load_file(path))
    if path.suffix == ".npy":
        return plain(np.load(path))
    if path.suffix == ".pkl":
        return plain(pickle.loads(path.read_bytes()))
    if path.suffix == ".json":
        return json.loads(path.read_text())
    return path.read_bytes().hex() if path.suffix == ".png" else path.read_text()


def _home_of(value):
    return repr(value) if type(value).__name__ == "Handle" else type(value).__module__


def _everything(namespace):
    variables = {k: v for k, v in namespace.items() if k[0] != "_" and k not in _OURS}
    variables = {k: v for k, v in variables.items() if not _STAY.match(_home_of(v))}
    files = {str(it): _content(it) for it in Path().rglob("*") if it.is_file()}
    draws = [torch.rand(()).item(), np.random.rand()]
    return {"variables": plain(variables), "files": files, "next draws": draws}


def note(namespace):
    _expected.update(_everything(namespace))


def compare(namespace, tolerance):
    return list(differences(_everything(namespace), _expected, tolerance))[:10]


def use_one_gpu(is_on=True):
    """In the kernel, a Trainer would put `nn.DataParallel` on all the GPUs that it sees."""
    import transformers

    arguments = transformers.TrainingArguments
    usual = _usual.setdefault("n_gpu", arguments.n_gpu)
    arguments.n_gpu = property(lambda it: min(1, usual.fget(it))) if is_on else usual


def _timeless(value):
    if isinstance(value, dict):
        return {
            key: _timeless(it) for key, it in value.items() if not re.search("time|_second", key)
        }
    return list(map(_timeless, value)) if isinstance(value, list) else value


def note_found(found):
    _expected["found"] = _timeless(plain(found))


def compare_found(found, tolerance):
    return list(differences(_timeless(plain(found)), _expected.pop("found"), tolerance))[:10]


def differences(actual, expected, tolerance, path=""):
    if type(actual) is not type(expected):
        yield f"{path}: {actual!r:.80} is not {expected!r:.80}"
    elif isinstance(actual, dict | list):
        keys = [it.keys() if type(it) is dict else range(len(it)) for it in (actual, expected)]
        if keys[0] != keys[1]:
            yield f"{path}: only one has {set(keys[0]) ^ set(keys[1])}"
        for key in keys[0] if keys[0] == keys[1] else ():
            yield from differences(actual[key], expected[key], tolerance, f"{path}/{key}")
    elif isinstance(actual, str):
        if not is_same_text(actual, expected, tolerance):
            yield f"{path}: {actual!r:.300} is not {expected!r:.300}"
    else:
        try:
            torch.testing.assert_close(
                actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True
            )
        except AssertionError as error:
            yield f"{path}: {' '.join(str(error).split())[:200]}"


def is_same_text(actual, expected, tolerance):
    """A number may be rounded the other way in its last digit."""
    pieces = _NUMBER.split(actual), _NUMBER.split(expected)
    if len(pieces[0]) != len(pieces[1]) or pieces[0][::2] != pieces[1][::2]:
        return False
    for own, other in zip(pieces[0][1::2], pieces[1][1::2], strict=True):
        digits, _, power = other.partition(".")[2].partition("e")
        last_digit = 1.01 * 10.0 ** (int(power or 0) - len(digits))
        if abs(float(own) - float(other)) > max(last_digit, tolerance * (1 + abs(float(other)))):
            return False
    return True


PRELUDE = f"""
%load_ext nb_ddp
import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
import oracle, torch
"""
Compared = collections.namedtuple("Compared", "cell shares")
_runs = iter(range(10**6))


def _lines(cell, stream):
    sent = [each["content"] for each in cell.messages]
    return "".join(each["text"] for each in sent if each.get("name") == stream).splitlines()


def _printed(cell, alone):
    """Without our own lines, and those that libraries write on stderr in the ordinary cell."""
    on_stderr = set(_lines(alone, "stderr"))
    lines = [it for it in _lines(cell, "stdout") if it not in on_stderr]
    # The footer comes last, and its advice on speed has lines with no prefix.
    lines = itertools.takewhile(
        lambda it: not it.startswith("[ddp] sent: "), map(str.rstrip, lines)
    )
    # transformers logs some lines once in a process, and before 5.0 without its name.
    noise = r"^\[(ddp|transf)|^`loss_type=None`|^W\d{4} |it/s"
    return "\n".join(it for it in lines if it and not re.search(noise, it))


def begin_in(nb, ranks, before, dtype="float64"):
    """Runs a notebook's first cell, with fixed seeds and in an empty folder."""
    folder, where = str(nb.folder / f"run{next(_runs)}"), "cuda:0" if ranks.kind == "gpu" else "cpu"
    nb.run(f"oracle.begin({folder!r}, torch.{dtype}); where = {where!r}\n{textwrap.dedent(before)}")


def run_both(nb, ranks, before, source, tolerance=1e-8, counts=True, lazy=False, flags=""):
    """Asserts that `--auto` gives what an ordinary cell does.

    With `lazy`, even the smallest output waits to be joined, as a large one does. Returns the cell,
    and rank 0's share of the work in inference and in training.
    """
    source = textwrap.dedent(source).strip("\n")
    nb.clear(), begin_in(nb, ranks, before)
    nb.run(f"oracle.count_work({counts})")
    alone = nb.run(source)
    whole = nb.value("oracle.count_work(False), oracle.note(globals())")[0]

    nb.clear(), begin_in(nb, ranks, before)
    nb.run(f"%%ddp {ranks.flag}\noracle.count_work({counts}); oracle.make_lazy({lazy})")
    nb.run("%%ddp\noracle.make_units_small()" * bool(flags))
    cell = nb.attempt(f"%%ddp --auto {flags}\n{source}")
    own = nb.on_ranks("oracle.count_work(False), oracle.make_lazy(False)")[0][0]
    assert cell.error is None and cell.warnings == [], cell.text + cell.traceback
    differences = nb.value(f"oracle.compare(globals(), {tolerance})")
    assert not differences, "\n".join(differences)
    assert is_same_text(_printed(cell, alone), _printed(alone, alone), tolerance), (
        cell.text + alone.text
    )
    assert not re.search(r"differs? between ranks|\[rank ", cell.text), cell.text
    return Compared(cell, [done / total for done, total in zip(own, whole, strict=True) if total])


def gap_in_16_bits(nb, ranks, before, source, flags=""):
    """How far the weights are from an ordinary cell's, as a share of how far those moved."""
    kind = "cuda" if ranks.kind == "gpu" else "cpu"
    context = f"with torch.autocast({kind!r}, torch.bfloat16, cache_enabled=False):\n"
    for magic in "", f"%%ddp --auto {flags} {ranks.flag}\n":
        nb.clear(), begin_in(nb, ranks, before, "float32")
        nb.run("_models = [it for it in globals().values() if isinstance(it, torch.nn.Module)]")
        nb.run("_start = oracle.weights(_models)")
        cell = nb.run(magic + context + textwrap.indent(source, "    "))
        nb.run(f"_moved{len(magic[:1])} = oracle.weights(_models) - _start")
    assert "split among" in cell.text and "ran whole" not in cell.text, cell.text
    return nb.value("float((_moved1 - _moved0).norm() / _moved0.norm())")


def weights(models):
    return torch.cat([it.detach().cpu().flatten() for each in models for it in each.parameters()])
