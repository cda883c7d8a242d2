"""Tab completion."""

from typing import Any

from IPython.core.completer import SimpleCompletion

from nb_ddp.jupyter import current
from nb_ddp.model import names


class RankNames:
    """An IPython matcher for the names that only the ranks have."""

    def __init__(self) -> None:
        self.__qualname__ = type(self).__qualname__  # IPython tells matchers apart by this

    matcher_api_version = 2

    def __call__(self, context: Any) -> dict[str, Any]:
        session = current.session()
        found = set(session.held)
        if context.full_text.lstrip().startswith("%%ddp"):
            found |= names.RANK_NAMES | session.pools.state.local_names
        token = context.token
        fitting = [n for n in sorted(found) if n.startswith(token) and not n.startswith("_")]
        return {"completions": [SimpleCompletion(name, type="on the ranks") for name in fitting]}
