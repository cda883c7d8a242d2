"""The folder of a detached run. docs/reference/background.md describes the format."""

import contextlib
import hashlib
import json
import os
import pickle
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil
import xxhash

from nb_ddp.base import system
from nb_ddp.base.workspace import runs_folder
from nb_ddp.compat import notebooks
from nb_ddp.errors import PreflightError, StateError
from nb_ddp.model.delta import Delta, Standalone
from nb_ddp.model.report import Failure, RunReport

FORMAT = 2
_CHECKSUMS = "checksums.json"
_PYTHON = "{}.{}".format(*sys.version_info)


@dataclass
class About:
    """The contents of `run.json`."""

    notebook: str
    source: str
    pool: str = ""
    socket: str = ""
    """The path of the keeper's socket."""
    format: int = FORMAT
    python: str = _PYTHON
    host: str = field(default_factory=platform.node)
    started: float = field(default_factory=time.time)


@dataclass
class Parts:
    """The contents of `ended/parts.pickle`: what differs between the ranks."""

    size: int
    wanted: tuple[str, ...] | None
    """The variables that `--out` named, if it was given."""
    own: dict[int, Standalone] = field(default_factory=dict)
    """For each rank other than 0, its variables that differ from rank 0's."""
    absent: dict[str, set[int]] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)


@dataclass
class Ending:
    """The contents of `ended/outcome.json`, and the variables that are stored beside it."""

    report: RunReport
    variables: Standalone | None = None
    is_rescue: bool = False
    """Whether the variables are another rank's replicas, rescued in place of rank 0's results."""
    parts: Parts | None = None


def _report_of_format_1(fields: dict[str, Any], pool: str) -> RunReport:
    failure = fields["error"] and Failure(**fields["error"])
    return RunReport(
        pool,
        selected=tuple(fields["selected"]),
        seconds=fields["seconds"],
        notices=fields["notices"],
        warnings=fields["warnings"],
        culprit=failure.rank if failure else None,
        failure=failure,
        printed=fields["outputs"],
        points=fields["points"],
    )


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name

    @classmethod
    def create(cls, source: str) -> "Folder":
        while os.path.exists((folder := cls(runs_folder() / os.urandom(3).hex())).path):
            pass
        try:
            folder.make(About(notebooks.current(), source))
        except OSError as error:
            folder.delete()
            raise PreflightError(
                f"a detached run needs a folder in {runs_folder()}: {error.strerror}. Free some "
                "space, or name another place in NB_DDP_RUNS. The cell has not run."
            ) from None
        return folder

    @classmethod
    def all(cls) -> list["Folder"]:
        """Returns the folders of all stored runs, oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for path in runs_folder().iterdir():
                with contextlib.suppress(OSError):
                    found.append(((path / "run.json").stat().st_mtime, path))
        return [cls(path) for _, path in sorted(found)]

    def make(self, about: About) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        self.describe(about)

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    def note_keeper(self, pid: int) -> None:
        # the keeper can still be found by its socket
        with contextlib.suppress(OSError, psutil.Error):
            _write(self.path / "keeper.json", json.dumps([pid, system.birth(pid)]).encode())

    @property
    def has_keeper(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return system.still_runs(*json.loads((self.path / "keeper.json").read_bytes()))
        return False

    def describe(self, about: About) -> None:
        _write(self.path / "run.json.new", json.dumps(asdict(about), indent=1).encode())
        os.replace(self.path / "run.json.new", self.path / "run.json")

    def about(self) -> About:
        with self._reading():
            fields = json.loads((self.path / "run.json").read_bytes())
            if fields["format"] > FORMAT:
                raise StateError(
                    f"run {self.id} was stored by a newer nb_ddp (format {fields['format']}). "
                    "Upgrade nb_ddp to open it."
                )
            return About(**fields)

    def log(self, rank: int) -> Path:
        return self.path / f"rank{rank}.log"

    def logs(self) -> dict[int, Path]:
        return dict(sorted((int(it.stem[4:]), it) for it in self.path.glob("rank*.log")))

    @property
    def has_ended(self) -> bool:
        return (self.path / "ended").is_dir()

    @property
    def is_collected(self) -> bool:
        return (self.path / "collected").exists()

    def mark_collected(self) -> None:
        with contextlib.suppress(OSError):  # at worst, the run is mentioned again
            (self.path / "collected").touch(0o600)

    def size(self) -> int:
        return system.size_of_folder(self.path)

    def delete(self) -> None:
        with contextlib.suppress(OSError):  # first, so a half-deleted folder is not listed as a run
            (self.path / "run.json").unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    def store(self, ending: Ending, descriptors: Sequence[int]) -> None:
        """Writes the results atomically: either all of them are stored, or none."""
        if self.has_ended:  # an earlier keeper stored them before it died
            return
        draft = self.path / "ended.new"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(mode=0o700)
            outcome: dict[str, Any] = {
                "report": ending.report.as_json(),
                "is_rescue": ending.is_rescue,
            }
            if parts := ending.parts:
                own = {rank: _fields(each) for rank, each in parts.own.items()}
                _write(draft / "parts.pickle", pickle.dumps(vars(parts) | {"own": own}, protocol=5))
            if variables := ending.variables:
                _write(draft / "variables.pickle", pickle.dumps(_fields(variables), protocol=5))
                sizes = [_write(draft / f"buffer{n}", it) for n, it in enumerate(descriptors)]
                stored = sorted(variables.delta.bindings)
                outcome["variables"] = {"names": stored, "sizes": sizes, "is_checked": True}
            _write(draft / "outcome.json", json.dumps(outcome).encode())
            checksums = {each.name: _checksum(each) for each in draft.iterdir()}
            _write(draft / _CHECKSUMS, json.dumps(checksums).encode())
            os.rename(draft, self.path / "ended")
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        os.fsync(directory := os.open(self.path, os.O_RDONLY))
        os.close(directory)

    def report(self) -> RunReport:
        with self._reading():
            return self._outcome()[0].report

    def _outcome(self) -> tuple[Ending, dict[str, Any] | None]:
        fields, about = json.loads((self.path / "ended/outcome.json").read_bytes()), self.about()
        if about.format == 1:
            report = _report_of_format_1(fields, about.pool)
        else:
            report = RunReport.from_json(fields["report"])
        return Ending(report, is_rescue=fields["is_rescue"]), fields.get("variables")

    def require_python(self) -> None:
        if (python := self.about().python) != _PYTHON:
            raise StateError(
                f"run {self.id} was stored by Python {python}, whose compiled functions Python "
                f"{_PYTHON} cannot run. Attach to it from a kernel of Python {python}."
            )

    def load(self) -> tuple[Ending, list[int]]:
        """Reads the stored results. The caller must close the returned descriptors."""
        with self._reading():
            (ending, about), ended = self._outcome(), self.path / "ended"
            if (ended / _CHECKSUMS).exists() or (about and "is_checked" in about):
                for name, checksum in json.loads((ended / _CHECKSUMS).read_bytes()).items():
                    if _checksum(ended / name) != checksum:
                        raise ValueError(f"{name} is not as it was written")
            if about is None:
                return ending, []
            ending.variables = _standalone(pickle.loads((ended / "variables.pickle").read_bytes()))
            if (ended / "parts.pickle").exists():
                ending.parts = parts = Parts(**pickle.loads((ended / "parts.pickle").read_bytes()))
                parts.own = {rank: _standalone(each) for rank, each in parts.own.items()}
            sizes = about["sizes"]
            paths = [ended / f"buffer{index}" for index in range(len(sizes))]
            for path, size in zip(paths, sizes, strict=True):
                if path.stat().st_size != size:
                    raise ValueError(f"{path.name} should have {size} bytes")
            return ending, [os.open(path, os.O_RDONLY) for path in paths]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, KeyError, EOFError, pickle.PickleError) as error:
            raise StateError(f"run {self.id}'s folder, {self.path}, is damaged: {error}") from None


def _fields(copy: Standalone) -> dict[str, Any]:
    return vars(copy) | {"delta": vars(copy.delta)}


def _standalone(fields: Any) -> Standalone:
    return Standalone(**fields | {"delta": Delta(**fields["delta"])})


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _write(path: Path, content: bytes | int) -> int:
    """Writes bytes, or the whole file behind a descriptor. Returns the number of bytes written."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            while chunk := os.pread(content, 1 << 22, file.tell()):
                file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()
