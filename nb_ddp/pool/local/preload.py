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
        listed = self._listing()  # first, or an installation during the import would go unseen
        self.can_fork_ranks = (
            system.LINUX and not _has_start_up_hook() and _import() and _is_clean()
        )
        self.variables = dict(os.environ.items() - before.items())
        """Those that the imports have set."""
        self._packages = {name.partition(".")[0] for name in sys.modules}
        files = (getattr(each, "__dict__", {}).get("__file__") for each in sys.modules.values())
        self._files = {each for each in files if isinstance(each, str)}
        self._versions = self._versions_of(listed)

    @property
    def is_outdated(self) -> bool:
        """Something was installed or edited that a new interpreter might load."""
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
    """One of the user's may depend on the rank, so it must run in each."""
    hooks = (sys.modules.get(name) for name in ("sitecustomize", "usercustomize"))
    return any(is_users_file(each.__file__ or "") for each in hooks if each)


def _import() -> bool:
    try:
        with collector.paused():
            for name in ("nb_ddp.rank.worker", "torch.distributed.run"):
                importlib.import_module(name)
            gc.freeze()  # or a collection in a fork would copy every page
    except Exception:  # a rank will meet it too, and report it
        traceback.print_exc()
        return False
    return True


def _is_clean() -> bool:
    """A GPU's driver and a thread pool both show as threads, and neither survives a fork."""
    torch = sys.modules["torch"]
    if runtime.is_spoiled_by_fork(torch):
        return False
    _, is_spoiled = os.waitpid(fork(lambda: os._exit(runtime.is_spoiled_by_fork(torch))), 0)
    # Only now, since OpenBLAS ends its threads for a fork, and starts them again at need.
    return not is_spoiled and psutil.Process().num_threads() == 1
