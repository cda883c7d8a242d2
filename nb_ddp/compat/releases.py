"""Notices that the kernel and the ranks have loaded different releases of a package."""

import sys

from nb_ddp.base.sources import is_users_file


class Releases:
    """The package versions that one process has loaded. An instance lasts as long as its pool."""

    def __init__(self) -> None:
        self._modules = 0
        self._own: dict[str, str] = {}
        self._theirs: dict[str, str] = {}

    def news(self) -> dict[str, str]:
        """The packages that this process has imported since the last call."""
        if self._modules == len(sys.modules):
            return {}
        self._modules, found = len(sys.modules), {}
        for name in [each for each in list(sys.modules) if "." not in each]:
            scope = getattr(sys.modules.get(name), "__dict__", {})
            version, file = scope.get("__version__"), scope.get("__file__")
            if isinstance(version, str) and not is_users_file(str(file)) and name not in self._own:
                found[name] = str(version)
        self._own |= found
        return found

    def compare(self, of_ranks: dict[str, str]) -> list[str]:
        """Called in the kernel. Returns a warning for each package whose versions differ."""
        self._theirs |= of_ranks
        new = sorted((self.news() | of_ranks).keys() & self._own.keys() & self._theirs.keys())
        return [
            f"The kernel has loaded {name} {own}, and the ranks {theirs}, so objects and results "
            "may not match. After an upgrade, restart the kernel."
            for name in new
            # Ignore the part after "+", since another host may have another build of the release.
            if (own := self._own[name]).split("+")[0]
            != (theirs := self._theirs[name]).split("+")[0]
        ]
