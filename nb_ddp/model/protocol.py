"""The messages between the kernel and the ranks.

One run, with the kernel's messages on the left:

    Settle     -> Settled                if earlier cells left threads: is a call of theirs open?
    Find       -> Found                  on other hosts: are the cell's modules there?
    Prepare    -> Prepared               state goes out
    Execute    -> Failed?, Finished      meanwhile: Probe -> Snapshot
                                         to stop it: Hold -> Holding, StopAt; Save -> Saved, Abort
    Recover    -> Recovered              only if the cell left things out of step
    Collect    -> Collected, Receipt     rank 0's changes come back
    FindShards -> FoundShards            within Collect, if any tensor is sharded;
    SendShards -> Shards                 then the pieces
    Inspect    -> Inspected              do the ranks agree?
    Rescue     -> Rescued                a survivor's replicas, if rank 0's cannot be had

A peek goes on beside Execute, with ids below 0:

    Pause -> Pausing, Paused;  LookAt -> Paused;  Copy -> Copied, with shards as in Collect;  Resume

Before a pool ends, Inspect and CopyPart -> Copied save what differs between the ranks. TakeParts
gives it to a later pool's.

Between runs, an editor's Describe gets Described.

At any time, a rank may send Logged, a Notice, or a Question or a FeatureRequest, which gets an
Answer.

No message holds a user's object as such, so reading one never runs the user's code.
"""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nb_ddp.base.buffers import Blob
from nb_ddp.model.costs import GpuMemory, Timings
from nb_ddp.model.delta import Delta, Findings, Path, Refusals, Results, Standalone, Wanted
from nb_ddp.model.traffic import Operation, Stack, Traffic, Wait

AFTERWARDS = "<nb_ddp.afterwards>"
"""The file name of a cell of ours, which keeps the last cell's exception and trained models."""


@dataclass
class Progress:
    """How far a rank's training got in this cell."""

    steps: int = 0
    sharded_steps: int = 0
    scheduler_steps: int = 0
    is_at_boundary: bool = False
    """It was stopped at the start of the next iteration."""
    owes_scheduler: bool = False
    """It is between an optimizer's step and the scheduler's step that goes with it."""
    is_damaged: bool = False
    """An update was broken off, or ran on gradients that were not reduced."""

    @property
    def merit(self) -> tuple[int, ...]:
        """The replica with the most is the one to keep."""
        return not self.is_damaged, not self.owes_scheduler, self.steps, self.scheduler_steps


class Message:
    request_id = 0
    """A reply has that of its request."""


# From the kernel


@dataclass
class Settle(Message):
    is_open: bool | None
    """Whether living threads may go on calling as a part of the last cell. None only asks."""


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
    """The notebook's `device` is a string, so the rank's is one too."""
    in_cell: bool
    """False for `nb_ddp.run`, whose value is fetched and not displayed."""
    selected: tuple[int, ...]
    is_rehearsal: bool = False
    has_one_device: bool = False
    """Every GPU that the code names then means the rank's own device."""
    has_own_noise: bool = True
    """False if a feature sees to the random numbers."""
    features: list[str] = field(default_factory=list)
    """Those that have a part in each rank."""
    preparation: Prepare | None = None
    """One that no rank can refuse saves its round trip by coming with the cell."""
    sent_at: float = field(default_factory=time.monotonic)


@dataclass
class Probe(Message):
    asked_at: float
    """By the kernel's clock."""
    is_stopping: bool = False


@dataclass
class Hold(Message):
    """Begin no further optimizer step until StopAt comes."""

    asked_at: float


@dataclass
class StopAt(Message):
    steps: int | None
    """The cell's last optimizer step. None: go on, for the kernel sends the signal itself."""
    is_exact: bool = False
    """Stop only at the start of the next iteration."""
    within: float = 0
    """Otherwise, the seconds in which the rank may catch up."""


@dataclass
class Save(Message):
    """An abort is coming. Keep the last whole step from the work that is queued on the GPU."""


@dataclass
class Abort(Message):
    """Free the rank from any collective. The process group must be formed again afterwards."""


@dataclass
class Insist(Message):
    """An interrupt must take effect now, in an import or in a call that it did not wake."""


@dataclass
class Collect(Message):
    wanted: Wanted
    keeps_trained: bool = False
    """What this cell trained is no whole step's state, and must not replace the kernel's."""


@dataclass
class Pause(Message):
    steps: int | None
    """See rank/training/pause.py."""


@dataclass
class Resume(Message):
    pass


@dataclass
class LookAt(Message):
    expression: str


@dataclass
class Copy(Message):
    names: frozenset[str] | None
    """None: all that the kernel lacks."""
    known: frozenset[str] = frozenset()
    """Variables that the receiver has."""
    assigned: frozenset[str] = frozenset()
    """With no names, these too: the next kernel lacks even what the last one had."""
    with_trained: bool = False
    """Also any model that the last cell has trained, and that no variable brings along."""


@dataclass
class CopyPart(Message):
    """The reply is Copied."""

    names: list[str]
    common: list[str]
    """Variables that the receiver has just as this rank does."""
    by_name: frozenset[str]
    is_inline: bool = False


@dataclass
class TakeParts(Message):
    """Each rank binds its own of the values that have come in `names.PARTS`."""


@dataclass
class Repeat(Message):
    """Whoever followed the cell has died, perhaps with a message of this rank's."""


@dataclass
class Rescue(Message):
    by_name: frozenset[str]
    """As in Fetch."""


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
class Forget(Message):
    """To the other ranks: rank 0's results have dropped these objects."""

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
    """The subgroups that all of their members have."""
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
    """As in Jupyter's inspection. None asks for the attributes' names."""


@dataclass
class Answer(Message):
    ticket: int
    text: str | None
    content: Any = None
    """For a `FeatureRequest`."""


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
    """A prompt, or a change to the output. Waiting keeps that in order with what is printed."""

    ticket: int
    content: str | Display | Clear
    is_secret: bool = False


@dataclass
class Logged(Message):
    points: list[tuple[str, int, float]]
    """Names, steps and values."""
    item: int | None = None
    """The piece of work that they belong to, if the rank has several."""


@dataclass
class FeatureRequest(Message):
    """From a feature's part in a rank to its part in the kernel."""

    ticket: int | None
    """None if the rank does not wait for the answer."""
    feature: str
    content: Any


@dataclass
class Hello(Message):
    """Comes with the reading end of the rank's output."""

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
    """Something of nb_ddp's own does not work in this rank."""

    text: str


@dataclass
class Missing(Message):
    """This rank's libraries lack a name that nb_ddp uses."""

    name: str
    loss: str


@dataclass
class Trouble(Message):
    """In place of any reply: the request itself failed."""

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
    """Sent at once, since a rank that has failed may still wait for its GPU."""

    time: float
    type_name: str
    message: str
    stack: Stack
    causes: list[tuple[str, Stack]]
    """The exceptions that led to it, earliest first."""
    exception: Delta | None
    facts: dict[str, Any]
    """What the rank can add for a hint."""
    memory: GpuMemory | None = None
    text: str = ""
    """The exception's own, without its type."""


FileIdentity = tuple[int, str | None]
"""Its inode, and its disk unless that is a network's."""


@dataclass
class Observations:
    """What the checks saw during a cell."""

    notes: list[object] = field(default_factory=list)
    """Those of notes.py that no Snapshot has carried."""
    steps: int = 0
    written: dict[str, FileIdentity] = field(default_factory=dict)
    foreign_gpus: dict[int, int] = field(default_factory=dict)
    data_parallel: bool = False
    timings: Timings | None = None
    features: dict[str, Any] = field(default_factory=dict)
    """What each one's part has to tell."""


@dataclass
class Finished(Message):
    traffic: Traffic
    assigned: list[str]
    model_holders: list[str]
    shown: tuple[dict[str, Any], dict[str, Any]] | None
    """The last expression's display data and metadata."""
    observations: Observations
    gpu_error: tuple[str, str] | None
    """Its type, and its message. The GPU cannot be used again by this process."""
    broken_import: str | None
    progress: Progress
    history: list[Operation] = field(default_factory=list)
    """The cell's first and last collectives, but for those that an exception has led to."""
    has_local_modules: bool = False
    own_noise: list[str] = field(default_factory=list)
    """The random streams from which the rank has derived numbers of its own."""
    versions: dict[str, str] = field(default_factory=dict)
    """Of the packages that it has imported since it last told."""


@dataclass
class Holding(Message):
    asked_at: float
    steps: int
    is_training: bool
    """Its next optimizer step is due."""
    step_seconds: float = 0
    """How long a step of one backward pass has taken lately."""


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
    """While it waits: the backend's own record, which has libraries' collectives too."""
    is_done: bool
    is_handling: bool
    """It is in its own handler of an interrupt."""
    has_handler: bool
    """The user's code has replaced our SIGINT handler with a function."""
    backward_passes: int
    awaited_import: str | None = None
    """It will raise its interrupt once this module is whole."""
    running: list[Wait] = field(default_factory=list)
    """NCCL's kernels that have started and not ended, whatever the main thread does."""
    is_working: bool = False
    """Its main thread is held up by a computation, on its GPU or in one native call."""
    seconds_in_nccl: float = 0
    """How long its oldest running kernel of NCCL's has been seen to run."""
    has_trained: bool = False
    """This cell has begun to train."""
    notes: list[object] = field(default_factory=list)
    """The audits' new ones."""
    epoch_length: int | None = None
    """The batches of its latest pass over a DataLoader, where that is known."""
    awaited_worker: str | None = None
    """The DataLoader worker whose batch is overdue, in words."""
    timings: Timings | None = None


@dataclass
class Collected(Message):
    results: Results


@dataclass
class Pausing(Message):
    steps: int | None
    """None if it need not, or runs no cell."""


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
    """The ranks whose replicas this one's now equal."""
    progress: Progress
    dropped_gradients: bool


@dataclass
class Rescued(Message):
    delta: Delta | None
    """Models, optimizers and schedulers, by their paths. None if it has no replica."""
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
