"""The imports that ranks inherit, and whether a fork is as good as a new interpreter."""

import contextlib
import gc
import importlib
import os
import site
import sys
import traceback

import psutil

from nb_ddp.base import collector, system
from nb_ddp.base.sources import is_users_file
from nb_ddp.compat.accelerators import runtime
from nb_ddp.pool.local.order import fork

_INSTALLATIONS = ("-info", ".pth", ".egg-link")


class Preload:
    def __init__(self) -> None:
        self._folders = [*sys.path, site.getusersitepackages()]
        before = dict(os.environ)
        listed = self._listing()  # list first, so an installation during the import is noticed
        self.can_fork_ranks = (
            system.LINUX and not _has_start_up_hook() and _import() and _is_clean()
        )
        self.variables = dict(os.environ.items() - before.items())
        """The environment variables that the imports have set."""
        self._packages = {name.partition(".")[0] for name in sys.modules}
        files = (getattr(each, "__dict__", {}).get("__file__") for each in sys.modules.values())
        self._files = {each for each in files if isinstance(each, str)}
        self._versions = self._versions_of(listed)

    @property
    def is_outdated(self) -> bool:
        """Whether something that a new interpreter might load has been installed or edited."""
        return self._versions_of(self._listing()) != self._versions

    def _listing(self) -> dict[str, object]:
        found = {}
        for folder in self._folders:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for each in entries:
                    found[each.path] = each.name.endswith(_INSTALLATIONS) and _version(each.path)
        return found

    def _versions_of(self, listed: dict[str, object]) -> dict[str, object]:
        loadable = self._packages | {"sitecustomize", "usercustomize"}
        present = {
            path: version
            for path, version in listed.items()
            if version or os.path.basename(path).partition(".")[0] in loadable
        }
        return present | {file: _version(file) for file in self._files}


def _version(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _has_start_up_hook() -> bool:
    """Whether the user has a start-up hook, which may depend on the rank and must run in each."""
    hooks = (sys.modules.get(name) for name in ("sitecustomize", "usercustomize"))
    return any(is_users_file(each.__file__ or "") for each in hooks if each)


def _import() -> bool:
    try:
        with collector.paused():
            for name in ("nb_ddp.rank.worker", "torch.distributed.run"):
                importlib.import_module(name)
            gc.freeze()  # otherwise a garbage collection in a fork would copy every page
    except Exception:  # a rank will hit the same error, and report it
        traceback.print_exc()
        return False
    return True


def _is_clean() -> bool:
    """Whether forking is safe. A GPU driver or a thread pool would not survive, and has threads."""
    torch = sys.modules["torch"]
    if runtime.is_spoiled_by_fork(torch):
        return False
    _, is_spoiled = os.waitpid(fork(lambda: os._exit(runtime.is_spoiled_by_fork(torch))), 0)
    # Count threads after the fork, since OpenBLAS ends its own for a fork and restarts them on
    # demand.
    return not is_spoiled and psutil.Process().num_threads() == 1
