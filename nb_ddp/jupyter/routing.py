"""Routes a cell to the ranks although it does not begin with `%%ddp`."""

import ast
import sys
from typing import Any

from nb_ddp.model import spellings


def marker_as_magic(lines: list[str]) -> list[str]:
    """An input transformer that turns a `# nb_ddp:` comment into `%%ddp`."""
    source = "".join(lines)
    magic = spellings.with_magic(source)
    return lines if magic is source else magic.splitlines(keepends=True)


def allow_empty_body(lines: list[str]) -> list[str]:
    """An input transformer that pads an empty `%%ddp` cell, which IPython would refuse."""
    call = "".join(lines).rstrip()
    if call.startswith("get_ipython().run_cell_magic('ddp', ") and call.endswith(", '')"):
        return [call.removesuffix("'')") + "' ')\n"]
    return lines


class Switch:
    """Implements `%ddp on` and `%ddp off`.

    An input transformer would also get a front end's silent requests, and the code inside other
    magics. So this is an AST transformer, which is enabled for one tree when a user's cell begins.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.flags: str | None = None
        """The flags of `%ddp on`, or None while it is off."""
        self._call: str | None = None

    @property
    def is_armed(self) -> bool:
        return self._call is not None

    def takes(self, source: str) -> bool:
        if self.flags is None:
            return False
        try:
            return spellings.follows_switch(ast.parse(self._shell.transform_cell(source)))
        except (SyntaxError, ValueError):
            return False  # IPython will report the error

    def before(self, info: Any) -> None:
        source, self._call = info.raw_cell or "", None
        if info.store_history and self.takes(source):
            self._call = f"get_ipython().run_cell_magic('ddp', {self.flags!r}, {source!r})"
        if line := spellings.misplaced_marker(source):
            print(
                f"[ddp] The `# nb_ddp:` comment on line {line} has no effect: "
                "it must come before the cell's code.",
                file=sys.stderr,
            )

    def visit(self, tree: ast.Module) -> ast.Module:
        call, self._call = self._call, None
        return tree if call is None else ast.parse(call)
