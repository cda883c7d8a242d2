"""The messages between the kernel and the ranks.

One run, with the kernel's messages on the left:

    Find      -> Found                   on other hosts: are the cell's modules there?
    Prepare   -> Prepared | Lacking      state goes out
    Execute   -> Failed?, Finished       meanwhile: Probe -> Snapshot
                                         to stop it: Hold -> Holding, StopAt; Save -> Saved, Abort
    Recover   -> Recovered               only if the cell left things out of step
    Collect   -> Collected, then Receipt rank 0's changes come back
    Survey    -> Surveyed, SendShards -> Shards     within Collect, if any tensor is sharded
    Inspect   -> Inspected               do the ranks agree?
    Rescue    -> Rescued                 a survivor's replicas, if rank 0's cannot be had

At any time, a rank may send Logged, or a Question, for whose Answer it waits.

No message holds a user's object as such, so reading one never runs the user's code.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nb_ddp.state.buffers import Blob
from nb_ddp.state.parcel import Parcel, Refusals
from nb_ddp.state.results import Results, Wanted
from nb_ddp.state.survey import Findings, Path

POST_MORTEM = "<nb_ddp.debug>"
"""The file name of the one cell that keeps the previous cell's exception."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""
    """The line as the rank has it. The kernel may lack that file, or have another version."""


Stack = list[Frame]
"""Outermost call first, without this package's frames."""

Counter = tuple[Any, ...]
"""Names one stream of operations, such as a group's collectives or one rank's sends to another."""


ON_CPU = ":cpu"
"""After a group's name, for the gloo half of a group that has NCCL too. It counts by itself."""


class Operation(NamedTuple):
    group: str
    number: int
    name: str
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    frame: Frame | None = None
    root: int | None = None


@dataclass(frozen=True)
class Wait:
    """An unfinished operation. It needs `counter` to reach `goal` on each of `peers`."""

    operation: Operation
    peers: tuple[int, ...]
    counter: Counter
    goal: int
    any_peer: bool = False
    """Then the peers' counters together must reach the goal."""
    is_on_gpu: bool = False
    """Then it is a kernel that runs, and the peers' kernels must start too."""
    holds_up: dict[Counter, int] = field(default_factory=dict, compare=False)
    """Of each of this rank's counters, the first operation that cannot start before it ends."""


@dataclass
class Traffic:
    """A rank's communication since its process group was formed."""

    counters: dict[Counter, int] = field(default_factory=dict)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    journal: list[Operation] = field(default_factory=list)
    """This cell's latest collectives that were called from Python."""
    has_talker: bool = False
    """Another thread may still communicate."""


@dataclass
class Progress:
    """How far a rank's training got in this cell."""

    steps: int = 0
    sharded_steps: int = 0
    scheduler_steps: int = 0
    is_at_boundary: bool = False
    """It was stopped where its training loop turns round."""
    owes_scheduler: bool = False
    """It is between an optimizer's step and the scheduler's step that goes with it."""
    is_damaged: bool = False
    """An update was broken off, or ran on gradients that were not reduced."""

    @property
    def merit(self) -> tuple[int, ...]:
        """The replica with the most is the one to keep."""
        return not self.is_damaged, not self.owes_scheduler, self.steps, self.scheduler_steps


# From the kernel


@dataclass
class Find:
    modules: list[str]
    ambient: dict[str, Any]


@dataclass
class Prepare:
    parcel: Parcel
    ambient: dict[str, Any]
    is_second_try: bool = False


@dataclass
class Execute:
    code: bytes
    filename: str
    source: str
    checks: frozenset[str]
    device_as_text: bool
    """The notebook's `device` is a string, so the rank's is one too."""
    in_cell: bool = True
    """False for `nb_ddp.run`, whose value is fetched and not displayed."""
    is_selected: bool = True


@dataclass
class Probe:
    asked_at: float
    """By the kernel's clock."""


@dataclass
class Hold:
    """Begin no further optimizer step until StopAt comes."""

    asked_at: float


@dataclass
class StopAt:
    steps: int | None
    """The cell's last optimizer step. None: go on, for the kernel sends the signal itself."""
    is_exact: bool = False
    """Stop only where the training loop turns round."""
    within: float = 0
    """Otherwise, the seconds in which the rank may catch up."""


@dataclass
class Save:
    """An abort is coming. Keep the last whole step from the work that is queued on the GPU."""


@dataclass
class Abort:
    """Free the rank from any collective. The process group must be formed again afterwards."""


@dataclass
class Insist:
    """An interrupt must take effect now, in an import or in a call that it did not wake."""


@dataclass
class Collect:
    wanted: Wanted
    keeps_trained: bool = False
    """What this cell trained is no whole step's state, and must not replace the kernel's."""


@dataclass
class Rescue:
    by_name: frozenset[str]
    """As in Fetch."""


@dataclass
class Survey:
    """Rank 0's question, which the kernel passes on to every rank."""

    paths: dict[int, Path]


@dataclass
class SendShards:
    uids: list[int]


@dataclass
class Receipt:
    refusals: Refusals


@dataclass
class Inspect:
    compare: list[str]
    """Variables whose content to hash."""
    models: list[str]
    """Variables whose modules' weights to summarize."""


@dataclass
class Recover:
    regroup: bool
    groups: list[str]
    """The subgroups that all of their members have."""
    group_count: int
    progress: dict[int, Progress]
    drop_gradients: bool
    resync: bool


@dataclass
class Fetch:
    name: str
    by_name: frozenset[str]
    """Classes and functions that the kernel has its own version of."""


@dataclass
class Answer:
    ticket: int
    text: str | None


# From a rank


@dataclass
class Display:
    data: dict[str, Any]
    """As in Jupyter: JSON by MIME type, with images in base64."""
    metadata: dict[str, Any]
    display_id: str | None = None
    is_update: bool = False


@dataclass
class Clear:
    wait: bool


@dataclass
class Question:
    """A prompt, or a change to the output. Waiting keeps that in order with what is printed."""

    ticket: int
    content: str | Display | Clear
    is_secret: bool = False


@dataclass
class Logged:
    points: list[tuple[str, int, float]]
    """Names, steps and values."""


@dataclass
class Hello:
    """Comes with the reading end of the rank's output."""

    rank: int
    pid: int
    host: str


@dataclass
class Joined:
    """The process group exists, and its trial all-reduce begins."""


@dataclass
class Ready:
    gpu_uuid: str | None


@dataclass
class Trouble:
    """In place of any reply: the request itself failed."""

    text: str


@dataclass
class Found:
    fingerprints: dict[str, bytes | None]


@dataclass
class Lacking:
    uids: list[int]


@dataclass
class Prepared:
    refusals: Refusals
    reloaded: list[str]


@dataclass
class Failed:
    """Sent at once, since a rank that has failed may still wait for its GPU."""

    time: float
    type_name: str
    message: str
    stack: Stack
    causes: list[tuple[str, Stack]]
    """The exceptions that led to it, earliest first."""
    exception: Parcel | None
    facts: dict[str, Any]
    """What the rank can add for a hint."""


@dataclass
class Observations:
    """What the checks saw during a cell."""

    batches: dict[int, bytes] = field(default_factory=dict)
    backward_passes: int = 0
    unshuffled: int = 0
    """Passes over a shuffling sampler with one and the same epoch."""
    written: dict[str, int] = field(default_factory=dict)
    """Files with their inodes, which are the same on all hosts that share a file system."""
    foreign_gpus: dict[int, int] = field(default_factory=dict)
    data_parallel: bool = False


@dataclass
class Finished:
    traffic: Traffic
    assigned: list[str]
    model_holders: list[str]
    shown: tuple[dict[str, Any], dict[str, Any]] | None
    """The last expression's display data and metadata."""
    observations: Observations
    group_count: int
    gpu_error: str | None
    """The GPU cannot be used again by this process."""
    broken_import: str | None
    progress: Progress


@dataclass
class Holding:
    asked_at: float
    steps: int
    is_training: bool
    """Its last optimizer step was a moment ago."""


@dataclass
class Saved:
    pass


@dataclass
class Snapshot:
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


@dataclass
class Collected:
    results: Results
    ambient: dict[str, Any]


@dataclass
class Surveyed:
    """A rank's own findings. The kernel sends those of all ranks on to rank 0."""

    findings: list[Findings]


@dataclass
class Shards:
    blobs: dict[int, Blob]


class Weights(NamedTuple):
    layout: bytes
    digest: bytes
    is_finite: bool
    gpus: int


@dataclass
class Inspected:
    digests: dict[str, bytes]
    weights: dict[str, Weights]


@dataclass
class Recovered:
    sources: list[int]
    """The ranks whose replicas this one's now equal."""
    progress: Progress
    dropped_gradients: bool


@dataclass
class Rescued:
    parcel: Parcel | None
    """Models, optimizers and schedulers, by their paths. None if it has no replica."""
    kept: frozenset[str] = frozenset()
    """The paths that led to the same objects before the cell."""


@dataclass
class Fetched:
    parcel: Parcel | None
    """None if the rank has no such variable."""


ASIDES = (Snapshot, Holding, Saved)
"""Answers from a side thread, which may come late, between other replies."""
