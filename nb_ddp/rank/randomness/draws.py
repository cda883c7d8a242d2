"""Sends each draw from a global generator to the stream for its purpose."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
import wrapt
import xxhash
from torch.utils.data import IterableDataset

from nb_ddp.base.sources import OWN_FOLDER
from nb_ddp.compat import generators, patches, random_streams
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.internals import autograd
from nb_ddp.model.randomness import SHUFFLES
from nb_ddp.rank.randomness.held import HeldGenerators
from nb_ddp.rank.randomness.peers import Peers
from nb_ddp.rank.randomness.purposes import Kind, Purpose, Purposes
from nb_ddp.rank.randomness.streams import NumpyStream, PythonStream, Stream, TorchStream

# NumPy is imported before any cell runs, so that no rank gives it a seed of its own.
with contextlib.suppress(ImportError):
    import numpy.random  # noqa: F401

# torch's other random functions, such as `randn`, call these operators. Dropout on a GPU does not.
_OPERATORS = """normal_ uniform_ random_ random_.from random_.to randperm.generator_out multinomial
    bernoulli_.Tensor bernoulli_.float exponential_ cauchy_ log_normal_ geometric_ poisson
    normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor"""
_KINDS: dict[str, Kind] = {"multinomial": "sample"}
_KINDS |= dict.fromkeys(SHUFFLES, "order")
_ARGUMENTS_FOR_ONE = {
    "random": 0,
    "rand": 0,
    "choice": 1,
    "uniform": 2,
    "randint": 2,
    "randrange": 2,
}
_DTENSOR = os.path.join(os.path.dirname(torch.__file__), "distributed", "tensor")
_KEY = torch.DispatchKey.BackendSelect
_HOT = 256
_MOST_WORKERS = 1 << 16


class _Function:
    """Replaces `random.choice` and the like.

    torch.compile would trace a plain function, and fail.
    """

    def __init__(
        self, original: Any, stream: Stream, purpose_of: Callable[[FrameType, Kind], Purpose]
    ) -> None:
        self._original, self._stream, self._purpose_of = original, stream, purpose_of
        self.__name__ = self.__qualname__ = name = original.__name__
        self.__self__, self.__doc__ = getattr(original, "__self__", None), original.__doc__
        self.__module__ = "random" if isinstance(stream, PythonStream) else "numpy.random"
        self._kind, self._most_for_one = _KINDS.get(name, "many"), _ARGUMENTS_FOR_ONE.get(name, -1)

    def __reduce__(self) -> str:
        return str(self.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._stream.is_split:
            kind = "one" if len(args) <= self._most_for_one and not kwargs else self._kind
            if (purpose := self._purpose_of(sys._getframe(1), kind)) != "shared":
                return getattr(self._stream.generator(purpose), self.__name__)(*args, **kwargs)
        return self._original(*args, **kwargs)


class Draws:
    def __init__(
        self,
        rank: int,
        device: torch.device,
        namespace: dict[str, Any],
        sent: dict[int, generators.Sent],
    ) -> None:
        self._streams: dict[str, Stream] = {"random": PythonStream()}
        self._tensors = {"cpu": TorchStream(torch.default_generator)}
        if device.type != "cpu":
            self._tensors[device.type] = TorchStream(runtime.generator(torch))
            # This must precede the CPU's stream, since its seed derives from the CPU's state.
            self._streams["gpu random"] = self._tensors[device.type]
        self._streams["torch random"] = self._tensors["cpu"]
        self._device = device
        self._peers = Peers(rank, namespace, self._join_peers)
        self.held = HeldGenerators(sent, self._peers, lambda: self._tensors["cpu"].is_split)
        self._purposes = Purposes()
        self._shared_at: dict[tuple[int, ...], int] = {}
        self._set_compiler: Any = None
        patches.PYTHON_DRAWS.replace(functools.partial(self._follow, self._streams["random"]))
        patches.PYTHON_STATE.wrap(functools.partial(self._use_state, self._streams["random"]))
        if module := sys.modules.get("numpy.random"):
            stream = self._streams["numpy random"] = NumpyStream(module)
            patches.NUMPY_DRAWS.replace(functools.partial(self._follow, stream))
            patches.NUMPY_STATE.wrap(functools.partial(self._use_state, stream))
            wrapt.register_post_import_hook(self._follow_scipy, patches.SCIPY_DRAWS.module)
        self._follow_operators()

    def note_settings(self, written: Collection[str]) -> None:
        for name in self._streams.keys() & written:
            self._streams[name].note_written()
        if "torch random" in written and (on_gpu := self._streams.get("gpu random")):
            on_gpu.note_written()

    def begin_cell(self, code: CodeType) -> None:
        self._purposes = Purposes()
        self._peers.begin_cell(code)
        self.held.begin_cell()
        for stream in self._streams.values():
            stream.begin(self._peers.number)

    def end_cell(self) -> list[str]:
        """Returns the streams that the kernel must advance for the next cell to get new noise."""
        self._shared_at.clear()
        self.held.catch_up()
        self._peers.end_cell()
        drawn = []
        for name, stream in self._streams.items():
            was_split = stream.is_split
            with contextlib.suppress(RuntimeError):  # the GPU has failed
                stream.end()
            drawn += [name] * (was_split and stream.has_drawn_own)
        return drawn

    def read(self) -> Any:
        """The state of all streams. A loader's worker has no GPU."""
        with self._unnoticed():
            found = random_streams.read()
        return found, {name: it.read() for name, it in self._streams.items() if name in found}

    def write(self, state: Any) -> None:
        with self._unnoticed():
            random_streams.write(state[0])
        for name, own in state[1].items():
            self._streams[name].write(*own)

    def _unnoticed(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for each in self._streams.values():
            stack.enter_context(each.unnoticed())
        return stack

    def _join_peers(self) -> None:
        for stream in self._streams.values():
            stream.join(self._peers.number)

    def _follow(self, stream: Stream, original: Any) -> "_Function":
        return _Function(original, stream, self._purpose_in_a_hot_loop)

    def _follow_scipy(self, _: Any) -> None:
        """SciPy uses NumPy's global generator directly, bypassing the functions that we patch."""

        @patches.SCIPY_DRAWS.wrap
        def draw(rvs: Any, distribution: Any, *args: Any, **options: Any) -> Any:
            if options.get("random_state") is None and (own := self._in_place_of(distribution)):
                options["random_state"] = own
            return rvs(distribution, *args, **options)

        @patches.SCIPY_VECTORS.wrap
        def choose(call: Any, distribution: Any, given: Any) -> Any:
            return call(distribution, self._in_place_of(distribution) if given is None else given)

    def _in_place_of(self, distribution: Any) -> Any:
        """The generator to use for a draw from this distribution, or None to use its own."""
        stream = self._streams["numpy random"]
        if not (stream.is_split and random_streams.is_numpys(distribution.random_state)):
            return None
        purpose = self._purposes.of(sys._getframe(1), "many")
        return None if purpose == "shared" else stream.generator(purpose)

    def _purpose_in_a_hot_loop(self, frame: FrameType, kind: Kind) -> Purpose:
        """Finds a draw's purpose, but rechecks only now and then at a line whose draws are shared.

        Making a data set can take millions of draws, each quicker than a look at the stack.
        """
        caller = frame.f_back or frame
        place = id(frame.f_code), frame.f_lasti, id(caller.f_code), caller.f_lasti
        times = self._shared_at[place] = self._shared_at.get(place, 0) + 1
        if times > _HOT and times % _HOT:
            return "shared"
        if (purpose := self._purposes.of(frame, kind)) != "shared":
            del self._shared_at[place]
        return purpose

    def _use_state(self, stream: Stream, call: Any, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if call.__name__.startswith("get"):
            stream.note_read(result)
        elif call.__name__.startswith("set"):
            stream.note_set([*args, *kwargs.values()][0])
        elif _caller().f_code.co_name != "_worker_loop":
            stream.note_seed()
        # This is a loader's worker seeding itself, which does not count as a seed of the user's.
        elif stream.is_split:
            stream.begin(self._peers.number)
        return result

    def _follow_operators(self) -> None:
        patches.TORCH_STATE.wrap(functools.partial(self._use_state, self._tensors["cpu"]))
        if isinstance(on_gpu := self._streams.get("gpu random"), TorchStream):
            patches.GPU_STATE.wrap(functools.partial(self._use_state, on_gpu))
            patches.GPU_SEED.wrap(lambda call: on_gpu.shared_seed() if on_gpu.is_split else call())
        self._library = torch.library.Library("aten", "IMPL")
        for name, operator in _operators():
            kernel = functools.partial(self._draw_tensor, operator, _KINDS.get(name, "many"))
            # This key is below every mode and tensor subclass, so only real tensors arrive.
            self._library.impl(operator, kernel, "BackendSelect", with_keyset=True)
        wrapt.register_post_import_hook(self._hide_from_compiler, "torch._dynamo")

    def _hide_from_compiler(self, _: Any) -> None:
        self._set_compiler = autograd.hide_from_compiler(self._draw_tensor.__code__)

    def _draw_tensor(self, operator: Any, kind: Kind, keys: Any, *args: Any, **kwargs: Any) -> Any:
        set_compiler = self._set_compiler
        compiler = set_compiler(None) if set_compiler else None
        try:
            frame = sys._getframe().f_back
            while frame and (caller := frame.f_code.co_name) == "__torch_function__":
                frame = frame.f_back
            # Dropout is each rank's own, and an operator inside another has its generator already.
            if frame is None or caller in ("dropout", "redispatch"):
                return operator.redispatch(keys.remove(_KEY), *args, **kwargs)
            target = next(it for it in (*args, kwargs.get("out")) if isinstance(it, torch.Tensor))
            if not ((stream := self._tensors.get(target.device.type)) and stream.is_split):
                return operator.redispatch(keys.remove(_KEY), *args, **kwargs)
            is_given = isinstance(args[-1], torch.Generator)  # passed by position, as for `poisson`
            if not is_given and stream.is_global(kwargs.get("generator")):
                kwargs["generator"] = self._generator_for(stream, target, frame, kind)
            result = operator.redispatch(keys.remove(_KEY), *args, **kwargs)
            if _seeds_workers(frame):
                result.copy_((result + _MOST_WORKERS * self._peers.number).abs())
            return result
        finally:
            if set_compiler:
                set_compiler(compiler)

    def _generator_for(self, stream: TorchStream, target: Any, frame: FrameType, kind: Kind) -> Any:
        """The generator to use for this draw, or None to use the global one."""
        is_elsewhere = not target.is_cpu and target.device != self._device
        if is_elsewhere or not autograd.may_use_tensors():
            return None
        purpose = self._purposes.of(
            frame, "one" if kind == "many" and target.numel() == 1 else kind
        )
        if purpose == "own" and not isinstance(target, torch.nn.Parameter):
            return None
        if _is_from_dtensor(frame):
            return stream.for_a_shard()
        return stream.generator("shared" if purpose == "own" else purpose)


def _is_from_dtensor(frame: FrameType) -> bool:
    return any(it and it.f_code.co_filename.startswith(_DTENSOR) for it in (frame, frame.f_back))


def _operators() -> Iterator[tuple[str, Any]]:
    for each in _OPERATORS.split():
        name, _, overload = each.partition(".")
        yield name, getattr(getattr(torch.ops.aten, name), overload or "default")


def _seeds_workers(frame: FrameType) -> bool:
    """Whether this draw is the base seed of a loader's workers, and should differ between ranks.

    It stays equal for an iterable data set, whose ranks may shuffle alike and each take a part.
    """
    if frame.f_code.co_qualname != "_BaseDataLoaderIter.__init__":
        return False
    return not isinstance(frame.f_locals["loader"].dataset, IterableDataset)


def _caller() -> FrameType:
    """The first frame outside this package and the generators' own modules."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(OWN_FOLDER)
        or frame.f_globals.get("__name__", "").startswith(("torch.random", "torch._", "torch.cuda"))
    ):
        frame = frame.f_back
    return frame


def seed_alike(pool: str) -> None:
    """Seeds all ranks alike, for the streams of libraries that the kernel has not loaded."""
    random_streams.seed(xxhash.xxh3_64_intdigest(pool.encode()))
