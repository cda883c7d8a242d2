"""What a rank's audits note during a cell. The kernel compares the notes of all ranks."""

from typing import Any, NamedTuple

from nb_ddp.model.traffic import Counter, Frame

Peers = tuple[int, ...]
"""The ranks that train one model together, on different data. Empty where none are known."""


class Parameter(NamedTuple):
    key: int
    """Identifies the parameter within its rank."""
    name: str
    model: str
    """The variable that holds its model, or else the model's class. Empty for a lone tensor."""
    shape: tuple[int, ...]
    role: str
    """`reduced` by DDP, `unfrozen` or `added` since DDP wrapped it, `plain`, or `sharded`."""
    members: Peers = ()
    """The ranks in the process group of its DDP wrapper."""
    is_averaged: bool = False
    """Whether the cell's own code has all-reduced a tensor of this parameter's size."""


class Stray(NamedTuple):
    """A parameter that has a gradient, and that no optimizer has stepped so far."""

    parameter: Parameter
    weights: int | None
    gradient: int | None
    is_held: bool
    """Whether an optimizer holds it, or may do so, and so could still step it."""


class Step(NamedTuple):
    """One optimizer step. The lists have a checksum for each parameter, or None."""

    optimizer: tuple[bytes, int]
    """Identifies the optimizer by its parameters' shapes, and how many such came earlier in the
    cell.
    """
    number: int
    is_final: bool
    """Whether this note was taken at the end of the cell, in which case it has no gradients."""
    frame: Frame | None
    parameters: list[Parameter]
    before: list[int | None]
    """The weights' checksums before the update. They are taken only in the first step."""
    gradients: list[int | None]
    after: list[int | None]
    not_finite: list[int]
    strays: list[Stray]
    unused: list[int]
    """The indices of the parameters that have no gradient, and are part of no model."""
    settings: list[dict[str, Any]]
    """The hyper-parameters of each parameter group."""
    rate_sum: float
    """The sum of the learning rates of all steps so far."""
    passes: int
    unsynced: int
    """Steps so far whose last forward pass was inside `no_sync`."""
    unwrapped: int
    """Steps so far with no forward pass through a DDP wrapper."""
    is_joining: bool
    is_data_parallel: bool
    """Whether the cell has used DDP, FSDP or a sharded loader."""
    exchanges: frozenset[str]
    """How activations have gone between ranks: `routed`, `gathered`."""


class ForwardInputs(NamedTuple):
    """What a DDP wrapper was given in one training pass."""

    wrapper: int
    number: int
    checksums: list[Any]
    size: int
    """The number of elements in the inputs. Small inputs can be equal by chance."""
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
    """The number of samples that a whole pass gives this rank."""
    size: int | None
    """The number of samples in the loader's data set. None if its indices say nothing about it."""
    stride: int
    """For a large data set, `members` and `seen` hold only indices that are multiples of this."""
    members: frozenset[int]
    """The samples that the sampler draws from, as indices into the data set below any Subsets."""
    seen: list[int]
    sampler: str
    """`sharded` by a DistributedSampler, `plain`, or `other`, which may repeat on purpose."""
    content: bytes | None
    """A digest of what the underlying data set holds, where it could be found."""
    rows: list[int]
    """A digest of each of the first samples."""
    augmentation: bytes | None
    """A digest of the random state that was used to load the first sample."""
    is_routed: bool
    """Whether the ranks pass activations to each other, and so may share samples on purpose."""


class SameOrder(NamedTuple):
    """A shuffling DistributedSampler made `passes` passes in a row with the same epoch number."""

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
    """How an optimizer's learning rate changed during a cell."""

    frame: Frame | None
    steps: int
    scheduler_steps: int
    lowest_at: int
    """The step at which the rate fell to its lowest value."""
    falls: int
    """The number of consecutive steps up to `lowest_at` in which the rate fell."""
    zero_steps: int
    """The number of steps at the end of the cell in which the rate was zero."""
    has_restarted: bool


class LateNoSync(NamedTuple):
    """A backward pass inside `no_sync`, whose forward pass was outside."""

    frame: Frame | None


class Cut(NamedTuple):
    """A tensor with an autograd graph was passed to a collective that is not differentiable."""

    function: str
    frame: Frame
    gradient: int | None
    """The number of non-zero elements in the tensor's gradient. None at the time of the call."""


Version = tuple[int, int, int] | None
"""A file's inode, size and time of change. None if it does not exist."""


class Access(NamedTuple):
    path: str
    serial: int
    is_write: bool
    frame: Frame
    version: Version
    """The file's version when it was opened."""
    clock: dict[Counter, int]
    """The rank's counts of communication operations at the time of the access."""


class Written(NamedTuple):
    """The file's version after the write with this serial number."""

    serial: int
    version: Version
