"""Tab completion."""

from typing import Any

from nb_ddp.engine import Engine
from nb_ddp.state import names


class RankNames:
    """An IPython matcher for the names that only the ranks have."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.__qualname__ = type(self).__qualname__  # IPython tells matchers apart by this

    matcher_api_version = 2

    def __call__(self, context: Any) -> dict[str, Any]:
        from IPython.core.completer import SimpleCompletion

        engine = self._engine
        found: set[str] = set()
        if engine.tenancy:
            found |= engine.held.keys()
        if context.full_text.lstrip().startswith("%%ddp"):
            found |= names.RANK_NAMES
            found |= engine.tenancy.state.local_names if engine.tenancy else set()
        token = context.token
        fitting = [n for n in sorted(found) if n.startswith(token) and not n.startswith("_")]
        return {"completions": [SimpleCompletion(name, type="on the ranks") for name in fitting]}
