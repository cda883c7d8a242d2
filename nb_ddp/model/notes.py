"""What a rank's audits note during a cell. The kernel compares the notes of all ranks."""

from typing import Any, NamedTuple

from nb_ddp.model.traffic import Counter, Frame

Peers = tuple[int, ...]
"""The ranks that train one model together, on different data. Empty where none are known."""


class Parameter(NamedTuple):
    key: int
    """Its identity within the rank."""
    name: str
    model: str
    """The variable that holds its model, or else the model's class. Empty for a lone tensor."""
    shape: tuple[int, ...]
    role: str
    """`reduced` by DDP, `unfrozen` or `added` since DDP wrapped it, `plain`, or `sharded`."""
    members: Peers = ()
    """Those of its DDP wrapper."""
    is_averaged: bool = False
    """The cell has all-reduced something of its size by hand."""


class Stray(NamedTuple):
    """A parameter that has a gradient, and that no optimizer has stepped so far."""

    parameter: Parameter
    weights: int | None
    gradient: int | None
    is_held: bool
    """An optimizer may yet step it."""


class Step(NamedTuple):
    """One optimizer step. The lists have a checksum for each parameter, or None."""

    optimizer: tuple[bytes, int]
    """Its parameters' shapes, and how many optimizers with those came before it in the cell."""
    number: int
    is_final: bool
    """It was taken at the end of the cell, and has no gradients."""
    frame: Frame | None
    parameters: list[Parameter]
    before: list[int | None]
    """In the first step alone."""
    gradients: list[int | None]
    after: list[int | None]
    not_finite: list[int]
    strays: list[Stray]
    unused: list[int]
    """The places of parameters that have no gradient, and are part of no model."""
    settings: list[dict[str, Any]]
    """Each group's hyper-parameters."""
    rate_sum: float
    """Of the learning rates of all steps so far."""
    passes: int
    unsynced: int
    """Steps so far whose last forward pass was inside `no_sync`."""
    unwrapped: int
    """Steps so far with no forward pass through a DDP wrapper."""
    is_joining: bool
    is_data_parallel: bool
    """The cell has used DDP, FSDP or a sharded loader."""
    exchanges: frozenset[str]
    """How activations have gone between ranks: `routed`, `gathered`."""


class ForwardInputs(NamedTuple):
    """What a DDP wrapper was given in one training pass."""

    wrapper: int
    number: int
    checksums: list[Any]
    size: int
    """Its count of elements. Few can be equal by chance."""
    peers: Peers


class Epoch(NamedTuple):
    """One pass of a training loop over a DataLoader, or the beginning of one."""

    key: tuple[str, int]
    """The loader's kind of data set, and how many such passes were audited before it."""
    frame: Frame | None
    peers: Peers
    is_iterable: bool
    is_whole: bool
    batch_size: int
    workers: int
    planned: int | None
    """The samples that a whole pass gives this rank."""
    size: int | None
    """The samples that the loader's data set has. None where its indices tell nothing."""
    stride: int
    """Of a large data set, `members` and `seen` have only the multiples of this."""
    members: frozenset[int]
    """The samples that the sampler draws from, as indices of the data set under all Subsets."""
    seen: list[int]
    sampler: str
    """`sharded` by a DistributedSampler, `plain`, or `other`, which may repeat on purpose."""
    content: bytes | None
    """A digest of what the underlying data set holds, where it could be found."""
    rows: list[int]
    """A digest of each of the first samples."""
    augmentation: bytes | None
    """A digest of the random state that its first sample drew from."""
    is_routed: bool
    """The ranks pass activations to each other, so they may share samples on purpose."""


class SameOrder(NamedTuple):
    """A shuffling DistributedSampler has made this many passes in a row with one epoch."""

    passes: int
    is_training: bool


class Draw(NamedTuple):
    """A random tensor that a training step has made."""

    function: str
    frame: Frame | None
    peers: Peers
    state: bytes
    """A digest of its generator's state."""


class Schedule(NamedTuple):
    """How an optimizer's learning rate has run through a cell."""

    frame: Frame | None
    steps: int
    scheduler_steps: int
    lowest_at: int
    """The step from which it has not fallen further."""
    falls: int
    """The steps before that in which it fell without a break."""
    zero_steps: int
    """At the end."""
    has_restarted: bool


class LateNoSync(NamedTuple):
    """A backward pass inside `no_sync`, whose forward pass was outside."""

    frame: Frame | None


class Cut(NamedTuple):
    """A tensor with a graph has gone into a collective that has none."""

    function: str
    frame: Frame
    gradient: int | None
    """How much of the tensor's gradient is not zero. None at the time of the call."""


Version = tuple[int, int, int] | None
"""A file's inode, size and time of change. None if it does not exist."""


class Access(NamedTuple):
    path: str
    serial: int
    is_write: bool
    frame: Frame
    version: Version
    """At the time of opening."""
    clock: dict[Counter, int]
    """The rank's communication so far."""


class Written(NamedTuple):
    """What became of the write with this serial number."""

    serial: int
    version: Version
