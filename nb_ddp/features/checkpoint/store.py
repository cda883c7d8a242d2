"""A run's checkpoints on disk. docs/contributing/stored-runs.md describes the format."""

import contextlib
import fcntl
import json
import os
import pickle
import platform
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from nb_ddp.base import system, text, workspace
from nb_ddp.errors import StateError

FORMAT = 1
CHUNK, DIRECT_FROM, PAGE = 32 << 20, 1 << 20, 4096
SINCE = "since-"
UNSAVED = "No checkpoint can be written"
_LEFT_FREE = 256 << 20
SHOW_LIFE_EVERY, _SILENT_FOR_AT_MOST = 5.0, 30.0
Json = dict[str, Any]


def digest_of(chunks: Iterable[Any]) -> str:
    found = xxhash.xxh3_128()
    for each in chunks:
        found.update(each)
    return found.hexdigest()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name

    @classmethod
    def at_home(cls, name: str) -> "Folder":
        return cls(workspace.checkpoint_places()[0] / name)

    @classmethod
    def all(cls) -> list["Folder"]:
        """Oldest first. The first place wins, since the others hold earlier copies."""
        found: dict[str, Folder] = {}
        for place in workspace.checkpoint_places():
            for folder in map(cls, place.glob("*/")):
                if folder.has_checkpoint:
                    found.setdefault(folder.id, folder)
                elif (folder.path / "alive").exists() and not folder.is_live:
                    folder.delete()  # its first checkpoint was cut off
        return sorted(found.values(), key=lambda each: each._latest_file().stat().st_mtime)

    @classmethod
    def to_read(cls, name: str) -> "Folder":
        places = (cls(each / name) for each in workspace.checkpoint_places())
        return next((each for each in places if each.has_checkpoint), cls.at_home(name))

    def _latest_file(self) -> Path:
        """The ranks write `latest`. Where their host has other disks, the kernel writes `told`."""
        return next(filter(Path.exists, [self.path / "latest"]), self.path / "told")

    @property
    def has_checkpoint(self) -> bool:
        return self._latest_file().exists()

    @property
    def is_here(self) -> bool:
        return self._latest_file().name == "latest"

    def latest(self) -> Json:
        return self.read(self._latest_file().name)

    def interim_after(self, latest: Json) -> Json | None:
        """A later checkpoint, which has only the models."""
        found = self.read("interim") if (self.path / "interim").exists() else None
        return found if found and found["step"] > latest["step"] else None

    def make(self) -> None:
        for each in self.path.parent, self.path, self.path / "blobs":
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.show_life()

    def show_life(self) -> None:
        own = json.dumps([platform.node(), os.getpid(), system.birth(os.getpid())])
        with contextlib.suppress(OSError):
            (draft := self.path / f"alive.{os.urandom(4).hex()}").write_text(own)
            draft.replace(self.path / "alive")

    def end_life(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / "alive").unlink()

    @property
    def is_live(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            host, pid, born = json.loads((file := self.path / "alive").read_text())
            if host != platform.node():
                return time.time() - file.stat().st_mtime < _SILENT_FOR_AT_MOST
            return system.still_runs(pid, born)
        return False

    def last_written(self) -> float:
        """A time by which the run had ended, since each sign of its life changes the folder."""
        if not self.path.exists():
            return time.time()
        return self.path.stat().st_mtime + 1 + SHOW_LIFE_EVERY * (self.path / "alive").exists()

    def size(self) -> int:
        return system.size_of_folder(self.path)

    def delete(self) -> None:
        with contextlib.suppress(OSError):  # first, so that a part is never taken for the whole
            self._latest_file().unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    def require_room(self, size: int) -> None:
        place = next(filter(Path.exists, (self.path, *self.path.parents)))
        if size > (free := shutil.disk_usage(place).free - _LEFT_FREE):
            spare = text.size(max(0, free))
            raise OSError(f"it needs {text.size(size)}, and {spare} can be spared")

    def unsaved(self, why: str) -> str:
        return (
            f"{UNSAVED} in {self.path.parent}: {why}. The run goes on, and tries again later. "
            "NB_DDP_RUNS can name another place."
        )

    def write(self, name: str, content: Json) -> None:
        body = json.dumps(content | {"format": FORMAT}).encode()
        self._write(self.path / name, [digest_of([body]).encode(), b"\n", body])
        _flush_folder(self.path)

    def read(self, name: str) -> Json:
        with self.reading():
            digest, _, body = (self.path / name).read_bytes().partition(b"\n")
            if digest.decode() != digest_of([body]):
                raise ValueError(f"{name} is not as it was written")
            content: Json = json.loads(body)
        if content["format"] > FORMAT:
            raise StateError(
                f"checkpoint {self.id} was stored by a newer nb_ddp (format {content['format']}). "
                "Upgrade nb_ddp to open it."
            )
        return content

    def has_blob(self, digest: str) -> bool:
        return (self.path / "blobs" / digest).exists()

    def put(self, digest: str, size: int, chunks: Iterable[Any]) -> None:
        if not self.has_blob(digest):
            self.require_room(size)
            self._write(self.path / "blobs" / digest, chunks)

    def put_object(self, value: Any) -> str:
        data = pickle.dumps(value, 5)
        self.put(digest := digest_of([data]), len(data), [data])
        return digest

    def flush_blobs(self) -> None:
        _flush_folder(self.path / "blobs")

    def chunks(self, digest: str) -> Iterator[bytearray]:
        """Raises after the last chunk if they are not as they were written."""
        found = xxhash.xxh3_128()
        with self.reading(), open(self.path / "blobs" / digest, "rb", buffering=0) as file:
            while left := os.fstat(file.fileno()).st_size - file.tell():
                chunk = bytearray(min(left, CHUNK))
                del chunk[file.readinto(chunk) :]
                found.update(chunk)
                yield chunk
            if found.hexdigest() != digest:
                raise ValueError(f"blobs/{digest} is not as it was written")

    def get_object(self, digest: str) -> Any:
        return pickle.loads(b"".join(self.chunks(digest)))

    def verify(self, manifests: Iterable[Json]) -> None:
        for digest in {digest for each in manifests for digest in each["blobs"]}:
            for _ in self.chunks(digest):
                pass

    def keep_only(self, name: str, interim: str) -> None:
        """Removes all but those checkpoints. No rank may be writing."""
        needed: set[str] = set()
        if not interim:
            (self.path / "interim").unlink(missing_ok=True)
        for path in self.path.glob("save-*"):
            if path.name.partition(".")[0] not in (name, interim):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            elif path.is_file():
                needed.update(self.read(path.name)["blobs"])
        for path in self.path.glob(f"{SINCE}*"):
            if path.stem != SINCE + name:
                shutil.rmtree(path, True) if path.is_dir() else path.unlink(missing_ok=True)
        for path in self.path.glob("blobs/*"):
            if path.name not in needed:
                path.unlink(missing_ok=True)

    def _write(self, path: Path, chunks: Iterable[Any]) -> None:
        draft = self.path / "blobs" / f"draft-{os.urandom(6).hex()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                for chunk in chunks:
                    each = memoryview(chunk)
                    file.write(each[_write_directly(file, each) :])
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise StateError(f"checkpoint {self.id}, in {self.path}, is damaged: {error}") from None


def _write_directly(file: Any, chunk: memoryview) -> int:
    """Past the page cache, which takes most of a write's time. Returns how much it could write."""
    if len(chunk) < DIRECT_FROM or file.tell() % PAGE or not hasattr(os, "O_DIRECT"):
        return 0
    file.flush()
    flags, done = fcntl.fcntl(file, fcntl.F_GETFL), 0
    with contextlib.suppress(OSError):  # the memory or the file system does not allow it
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        done = os.write(file.fileno(), chunk[: len(chunk) - len(chunk) % PAGE])
    fcntl.fcntl(file, fcntl.F_SETFL, flags)
    return done


def _flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def digests_in(folder: Path) -> dict[str, str]:
    """For the files that a framework has written."""
    found = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            found[str(path.relative_to(folder))] = digest_of(iter(lambda: file.read(CHUNK), b""))
            os.fsync(file.fileno())
    return found


def verify_files(folder: Folder, latest: Json) -> None:
    with folder.reading():
        found = digests_in(folder.path / latest["framework"]) if latest.get("files") else {}
        for name, digest in latest.get("files", {}).items():
            if found.get(name) != digest:
                raise ValueError(f"{name} is not as it was written")
