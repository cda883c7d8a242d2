"""The only code that hooks torch's training: loaders, models, backward passes and optimizers.

    torch -> an event -> its subscribers, in the order of `Order`

A `Call` wraps one of torch's functions: each subscriber gets the next one as its first argument,
and must call it. A `Signal` only notifies. torch stays hooked while an event has subscribers.

Each subscriber adds about a microsecond to a step, because torch has pushed its code out of the
CPU's caches. So one that needs only some steps turns its subscription off for the others.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import optimizer as optimizers

from nb_ddp.compat import patches
from nb_ddp.compat.internals import autograd
from nb_ddp.compat.patching import Patch

Handler = Callable[..., Any]


class Order(IntEnum):
    """Subscribers are told of a beginning in this order, and of an end in the reverse order."""

    CHECKPOINTS = auto()
    FEATURE = auto()
    SHARDING = auto()
    DEVICES = auto()
    RECOVERY = auto()
    STOPPING = auto()
    AUDIT = auto()
    RANDOMNESS = auto()
    COLLECTIVES = auto()
    TIMING = auto()


@dataclass(eq=False)
class Subscription:
    signal: "Signal"
    order: Order
    handler: Handler
    is_on: bool = True

    def turn(self, is_on: bool) -> None:
        if is_on != self.is_on:
            self.is_on = is_on
            self.signal.arrange()


class Signal:
    def __init__(
        self, hook: Callable[[], AbstractContextManager[Any]] | None = None, is_end: bool = False
    ) -> None:
        """`hook` connects the signal to torch. Without a hook, our own code calls `send`."""
        self.handlers: list[Handler] = []
        self._hook, self._is_end = hook, is_end
        self._subscribers: list[Subscription] = []
        self._hooked = contextlib.ExitStack()

    def subscribe(self, order: Order, handler: Handler) -> Subscription:
        """The subscription lasts as long as the rank."""
        if self._hook and not self._subscribers:
            self._hooked.enter_context(self._hook())
        self._subscribers.append(made := Subscription(self, order, handler))
        self._subscribers.sort(key=lambda each: each.order, reverse=self._is_end)
        self.arrange()
        return made

    @contextlib.contextmanager
    def subscribed(self, order: Order, handler: Handler) -> Iterator[Subscription]:
        made = self.subscribe(order, handler)
        try:
            yield made
        finally:
            self._subscribers.remove(made)
            self.arrange()
            if not self._subscribers:
                self._hooked.close()

    @contextlib.contextmanager
    def hidden_from(self, order: Order) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in (it for it in self._subscribers if it.order == order and it.is_on):
                stack.callback(each.turn, True)
                each.turn(False)
            yield

    def arrange(self) -> None:
        self.handlers = [each.handler for each in self._subscribers if each.is_on]

    def send(self, *args: Any) -> None:
        for handler in self.handlers:
            handler(*args)


class Call(Signal):
    def __init__(self, patch: Patch, decorate: Callable[[Any], Any] = lambda it: it) -> None:
        super().__init__(lambda: patch.replaced(lambda original: decorate(self._entry(original))))
        self.is_available = patch.is_whole
        self._chains: dict[Any, list[Any]] = {}
        """For each of torch's functions, a list of one: the handlers joined into one callable."""

    def _entry(self, original: Any) -> Any:
        chain = self._chains.setdefault(original, [original])

        # A plain function, which pickle and torch.compile treat as they do the original.
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return chain[0](*args, **kwargs)

        return patched

    def arrange(self) -> None:
        super().arrange()
        for original, chain in self._chains.items():
            joined = original
            for handler in reversed(self.handlers):
                joined = functools.partial(handler, joined)
            chain[0] = joined
        if not self._subscribers:  # whoever still holds a patched function now gets the original
            self._chains = {}


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    for handler in () if is_dynamo_compiling() else BEFORE_STEP.handlers:
        args, kwargs = handler(optimizer, args, kwargs) or (args, kwargs)
    return args, kwargs


def _after_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    for handler in () if is_dynamo_compiling() else AFTER_STEP.handlers:
        handler(optimizer)


PASS_START = Call(patches.LOADER_START)
"""A pass over a DataLoader begins."""
SAMPLER_START = Call(patches.SAMPLER)
NEXT_INDICES = Call(patches.LOADER_INDEX)
BATCHES_SKIPPED = Signal()
"""A pass, with a number of batches, has passed over their indices."""
FETCH = Call(patches.LOADER_FETCH)
"""A batch is made from a map-style data set. This runs in a worker, if the loader has any."""
FETCH_FROM_STREAM = Call(patches.STREAM_FETCH)
NEXT_BATCH = Call(patches.LOADER_NEXT)
DDP_INIT = Call(patches.DDP_INIT)
DDP_FORWARD = Call(patches.DDP_FORWARD, autograd.uncompiled)
"""DDP prepares a forward pass. Compiled code calls the subscribers, and does not trace them."""
MODULE_CALL = Call(patches.MODULE_CALL)
BACKWARD = Call(patches.BACKWARD)
"""Any backward pass, `torch.autograd.grad` included."""
SCHEDULER_STEP = Call(patches.SCHEDULERS)
BEFORE_STEP = Signal(lambda: optimizers.register_optimizer_step_pre_hook(_before_step))
"""Any optimizer's `step`, unless it is compiled. A subscriber may return other arguments for it."""
AFTER_STEP = Signal(lambda: optimizers.register_optimizer_step_post_hook(_after_step), is_end=True)
LINK_LOST = Signal()
"""The kernel has gone while a cell runs. The rank ends when the subscribers have returned."""

# rank/training/steps.py derives these from the events above, on the main thread.
UPDATE_BEGINS = Signal()
"""An optimizer has its gradients, and will change the weights. Not for one inside another."""
UPDATE_ENDS = Signal(is_end=True)
SCHEDULING = Signal()
"""A scheduler, with its optimizer, is about to step."""
OTHER_OPTIMIZER = Signal()
"""An optimizer is about to step, on any thread, and it is not the one that stepped last."""
STEP_ENDS = Signal(is_end=True)
"""The last optimizer of a training step has updated."""
STEP_BEGINS = Signal()
