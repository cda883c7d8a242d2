"""The messages between the kernel and the ranks.

One run, with the kernel's messages on the left:

    Settle     -> Settled                is a thread of an earlier cell still communicating?
    Find       -> Found                  on other hosts: are the cell's modules there?
    Prepare    -> Prepared               state goes out
    Execute    -> Failed?, Finished      meanwhile: Probe -> Snapshot
                                         to stop it: Hold -> Holding, StopAt; Save -> Saved, Abort
    Recover    -> Recovered              only if the cell left the ranks out of sync
    Collect    -> Collected, Receipt     rank 0's changes come back
    FindShards -> FoundShards            within Collect, if any tensor is sharded;
    SendShards -> Shards                 then the pieces
    Inspect    -> Inspected              do the ranks agree?
    Rescue     -> Rescued                another rank's replicas, if rank 0's are lost

A peek runs while Execute does, and uses negative request ids:

    Pause -> Pausing, Paused;  LookAt -> Paused;  Copy -> Copied, with shards as in Collect;  Resume

Before a pool ends, Inspect and CopyPart -> Copied save what differs between the ranks. TakeParts
gives those values to the ranks of a later pool.

Between runs, Describe -> Described serves the editor's completion and inspection.

At any time, a rank may send Logged, a Notice, or a Question or a FeatureRequest, which gets an
Answer.

A user's objects are in a message only as bytes, so reading one never runs the user's code.
"""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nb_ddp.base.buffers import Blob
from nb_ddp.model.costs import GpuMemory, Timings
from nb_ddp.model.delta import Delta, Findings, Path, Refusals, Results, Standalone, Wanted
from nb_ddp.model.traffic import Operation, Stack, Traffic, Wait

AFTERWARDS = "<nb_ddp.afterwards>"
"""The file name of an internal cell that keeps the last cell's exception and trained models."""


@dataclass
class Progress:
    """How far a rank's training got in this cell."""

    steps: int = 0
    sharded_steps: int = 0
    scheduler_steps: int = 0
    is_at_boundary: bool = False
    """Whether the rank was stopped at the start of the next iteration."""
    owes_scheduler: bool = False
    """Whether the rank is between an optimizer's step and the scheduler's step that follows it."""
    is_damaged: bool = False
    """Whether an optimizer step was interrupted, or used gradients that were not all-reduced."""

    @property
    def merit(self) -> tuple[int, ...]:
        """A sort key: the replica with the highest value is the one to keep."""
        return not self.is_damaged, not self.owes_scheduler, self.steps, self.scheduler_steps


class Message:
    request_id = 0
    """A reply carries the id of its request."""


# From the kernel


@dataclass
class Settle(Message):
    is_open: bool | None
    """Whether running threads may go on calling collectives as part of the last cell.

    None changes nothing, and only asks for the rank's traffic.
    """


@dataclass
class Find(Message):
    modules: list[str]
    settings: dict[str, Any]


@dataclass
class Prepare(Message):
    delta: Delta
    settings: dict[str, Any]
    is_second_try: bool = False


@dataclass
class Execute(Message):
    code: bytes
    filename: str
    source: str
    checks: frozenset[str]
    device_as_text: bool
    """Whether the notebook's `device` is a string, in which case the rank's is one too."""
    in_cell: bool
    """False for `nb_ddp.run`, whose value is fetched and not displayed."""
    selected: tuple[int, ...]
    is_rehearsal: bool = False
    has_one_device: bool = False
    """If true, every GPU that the code names means the rank's own device."""
    has_own_noise: bool = True
    """Whether each rank gets its own random streams. False if a feature manages those itself."""
    features: list[str] = field(default_factory=list)
    """The features that have a `RankPart` in this run."""
    orders: dict[str, Any] = field(default_factory=dict)
    """What a feature's part in the kernel has for its part in a rank."""
    switches: tuple[str, ...] = ()
    is_rewritten: bool = False
    """Whether a feature changes the code in the rank, for which that needs `tree`."""
    tree: Any = None
    preparation: Prepare | None = None
    """A `Prepare` that no rank can refuse comes with the cell, which saves a round trip."""
    sent_at: float = field(default_factory=time.monotonic)


@dataclass
class Probe(Message):
    asked_at: float
    """When the probe was sent, by the kernel's clock."""
    is_stopping: bool = False


@dataclass
class Hold(Message):
    """Begin no further optimizer step until StopAt comes."""

    asked_at: float


@dataclass
class StopAt(Message):
    steps: int | None
    """The last optimizer step to take. None means carry on: the kernel sends SIGINT itself."""
    is_exact: bool = False
    """Stop only at the start of the next iteration."""
    within: float = 0
    """Unless `is_exact`, the seconds that the rank gets to catch up with `steps`."""


@dataclass
class Save(Message):
    """An abort is coming. Save the last complete step before queued GPU work can overwrite it."""


@dataclass
class Abort(Message):
    """Free the rank from any collective. The process group must be formed again afterwards."""


@dataclass
class Insist(Message):
    """Make an interrupt take effect now, even in an import or a blocking call that missed it."""


@dataclass
class Collect(Message):
    wanted: Wanted
    keeps_trained: bool = False
    """If true, what the cell trained stays on rank 0, since it may hold a half-finished step."""


@dataclass
class Pause(Message):
    steps: int | None
    """The step after which to pause. None means the next one. See rank/training/pause.py."""


@dataclass
class Resume(Message):
    pass


@dataclass
class LookAt(Message):
    expression: str


@dataclass
class Copy(Message):
    names: frozenset[str] | None
    """The variables to copy. None means all that the kernel lacks."""
    known: frozenset[str] = frozenset()
    """Variables that the receiver has."""
    assigned: frozenset[str] = frozenset()
    """If `names` is None, these are copied too: a new kernel lacks even what the old one had."""
    with_trained: bool = False
    """Also copy any model that the last cell trained, if no copied variable refers to it."""


@dataclass
class CopyPart(Message):
    """Asks a rank for its values of variables that differ between ranks. The reply is Copied."""

    names: list[str]
    common: list[str]
    """Variables whose values are the same in the receiver as on this rank."""
    by_name: frozenset[str]
    is_inline: bool = False


@dataclass
class TakeParts(Message):
    """Tells each rank to bind its own version of the variables that arrived in `names.PARTS`."""


@dataclass
class Repeat(Message):
    """Asks a rank to resend its last messages, which a supervisor that died may have lost."""


@dataclass
class Rescue(Message):
    by_name: frozenset[str]
    """Classes and functions that the kernel has its own version of."""


@dataclass
class FindShards(Message):
    """Rank 0's question, which the kernel passes on to every rank."""

    paths: dict[int, Path]


@dataclass
class SendShards(Message):
    uids: list[int]


@dataclass
class Receipt(Message):
    refusals: Refusals


@dataclass
class MakeRoom(Message):
    """Asks a rank to leave so many bytes of its GPU free for the kernel. The reply is MadeRoom."""

    size: int


@dataclass
class MadeRoom(Message):
    is_parked: bool
    """Whether the rank's models wait on the host, until a request needs them."""


@dataclass
class Forget(Message):
    """Tells the other ranks that rank 0 and the kernel have dropped these objects."""

    uids: list[int]


@dataclass
class Inspect(Message):
    compare: list[str] | None
    """Variables whose content to hash. None for all."""
    models: list[str]
    """Variables whose modules' weights to summarize."""


@dataclass
class Recover(Message):
    regroup: bool
    groups: list[str]
    """The process subgroups that exist on every one of their member ranks."""
    group_count: int
    progress: dict[int, Progress]
    drop_gradients: bool
    resync: bool


@dataclass
class Fetch(Message):
    name: str
    by_name: frozenset[str]
    """Classes and functions that the kernel has its own version of."""


@dataclass
class Describe(Message):
    expression: str
    """A name, with any attributes and constant subscripts."""
    detail: int | None
    """The detail level of Jupyter's inspection. None asks for the attributes' names instead."""


@dataclass
class Answer(Message):
    ticket: int
    text: str | None
    content: Any = None
    """The answer to a `FeatureRequest`."""


# From a rank


@dataclass
class Display(Message):
    data: dict[str, Any]
    """As in Jupyter: JSON by MIME type, with images in base64."""
    metadata: dict[str, Any]
    display_id: str | None = None
    is_update: bool = False


@dataclass
class Clear(Message):
    wait: bool


@dataclass
class Question(Message):
    """A prompt, or a change to the output. The rank waits, to keep it in order with its prints."""

    ticket: int
    content: str | Display | Clear
    is_secret: bool = False


@dataclass
class Logged(Message):
    points: list[tuple[str, int, float]]
    """The name, the step and the value of each logged metric."""
    item: int | None = None
    """The index of the work item that the points belong to, if the rank has several."""


@dataclass
class FeatureRequest(Message):
    """From a feature's part in a rank to its part in the kernel."""

    ticket: int | None
    """None if the rank does not wait for the answer."""
    feature: str
    content: Any


@dataclass
class Hello(Message):
    """A rank's first message. It carries the read end of the rank's output pipe."""

    rank: int
    pid: int
    host: str


@dataclass
class Joined(Message):
    """The process group exists, and its trial all-reduce begins."""


@dataclass
class Ready(Message):
    gpu_uuid: str | None


@dataclass
class Notice(Message):
    """Reports that a part of nb_ddp itself does not work in this rank."""

    text: str


@dataclass
class Missing(Message):
    """This rank's libraries lack a name that nb_ddp uses."""

    name: str
    loss: str


@dataclass
class Trouble(Message):
    """Sent instead of the usual reply when handling the request failed."""

    text: str


@dataclass
class Found(Message):
    fingerprints: dict[str, bytes | None]


@dataclass
class Settled(Message):
    traffic: Traffic


@dataclass
class Prepared(Message):
    refusals: Refusals
    reloaded: list[str]


@dataclass
class Failed(Message):
    """The cell raised. This is sent at once, since the rank may still have to wait for its GPU."""

    time: float
    type_name: str
    message: str
    stack: Stack
    causes: list[tuple[str, Stack]]
    """The exceptions that led to it, earliest first."""
    exception: Delta | None
    facts: dict[str, Any]
    """Extra facts from the rank, from which a hint can be written."""
    memory: GpuMemory | None = None
    text: str = ""
    """The exception's own message, without its type."""


FileIdentity = tuple[int, str | None]
"""A file's inode and its disk. The disk is None on a network file system."""


@dataclass
class Observations:
    remarks: list[str] = field(default_factory=list)
    """What the libraries' adapters have to say in the footer."""
    """What the checks saw during a cell."""

    notes: list[object] = field(default_factory=list)
    """The audits' notes (see notes.py) that no Snapshot has carried yet."""
    steps: int = 0
    written: dict[str, FileIdentity] = field(default_factory=dict)
    foreign_gpus: dict[int, int] = field(default_factory=dict)
    data_parallel: bool = False
    timings: Timings | None = None
    features: dict[str, Any] = field(default_factory=dict)
    """The result of each feature's `RankPart`, by the feature's name."""


@dataclass
class Finished(Message):
    traffic: Traffic
    assigned: list[str]
    model_holders: list[str]
    shown: tuple[dict[str, Any], dict[str, Any]] | None
    """The last expression's display data and metadata."""
    observations: Observations
    gpu_error: tuple[str, str] | None
    """The type and the message of a fatal GPU error. This process cannot use the GPU again."""
    broken_import: str | None
    progress: Progress
    history: list[Operation] = field(default_factory=list)
    """The cell's first and last collectives, except for those that an exception caused."""
    has_local_modules: bool = False
    own_noise: list[str] = field(default_factory=list)
    """The random streams from which the rank has derived numbers of its own."""
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of the packages that the rank has imported since it last reported them."""


@dataclass
class Holding(Message):
    asked_at: float
    steps: int
    is_training: bool
    """Whether the rank is training, so that another optimizer step is expected soon."""
    step_seconds: float = 0
    """How long a recent step took. 0 if steps accumulate gradients over several backward passes."""


@dataclass
class Saved(Message):
    pass


@dataclass
class Snapshot(Message):
    asked_at: float
    stack: Stack
    traffic: Traffic
    waits: list[Wait]
    """Empty unless the main thread is blocked in communication."""
    recorded: list[Operation]
    """While the rank is blocked: the backend's own record, which has libraries' collectives too."""
    is_done: bool
    is_handling: bool
    """Whether the user's code is handling an interrupt."""
    has_handler: bool
    """Whether the user's code has replaced nb_ddp's SIGINT handler with a function."""
    backward_passes: int
    awaited_import: str | None = None
    """The module that must finish importing before the rank raises its interrupt."""
    running: list[Wait] = field(default_factory=list)
    """NCCL's kernels that have started and not ended, whatever the main thread does."""
    is_working: bool = False
    """Whether the main thread is busy with a computation, on its GPU or in one native call."""
    seconds_in_nccl: float = 0
    """How long the rank's oldest unfinished NCCL kernel has been seen running."""
    has_lost_its_link: bool = False
    """Whether NCCL has met an error that no call has raised yet."""
    has_trained: bool = False
    """Whether this cell has begun to train."""
    notes: list[object] = field(default_factory=list)
    """The audits' notes that have not been sent before."""
    epoch_length: int | None = None
    """The number of batches in the rank's latest pass over a DataLoader, if that is known."""
    awaited_worker: str | None = None
    """A description of the DataLoader worker whose batch is overdue."""
    timings: Timings | None = None


@dataclass
class Collected(Message):
    results: Results


@dataclass
class Pausing(Message):
    steps: int | None
    """The step after which the rank will pause. None if it runs no cell."""


@dataclass
class Paused(Message):
    pass


@dataclass
class Copied(Message):
    copy: Standalone


@dataclass
class FoundShards(Message):
    """A rank's own findings. The kernel sends those of all ranks on to rank 0."""

    findings: list[Findings]


@dataclass
class Shards(Message):
    blobs: dict[int, Blob]


class Weights(NamedTuple):
    layout: bytes
    digest: bytes
    is_finite: bool
    gpus: int
    is_wrapped: bool = False


@dataclass
class Inspected(Message):
    digests: dict[str, bytes]
    weights: dict[str, Weights]


@dataclass
class Recovered(Message):
    sources: list[int]
    """The ranks whose replicas are now equal to this rank's."""
    progress: Progress
    dropped_gradients: bool


@dataclass
class Rescued(Message):
    delta: Delta | None
    """Models, optimizers and schedulers, by their paths. None if the rank has no replica."""
    kept: frozenset[str] = frozenset()
    """The paths that led to the same objects before the cell."""


@dataclass
class Described(Message):
    text: str = ""
    """Empty if the rank has no such object."""
    attributes: list[str] = field(default_factory=list)


@dataclass
class Fetched(Message):
    delta: Delta | None
    """None if the rank has no such variable."""


NEED_NO_GPU = Receipt, Forget, Describe, MakeRoom
"""A rank serves these while its models are parked."""
