"""Fingerprints of what a cell reads from the kernel, which the same earlier cells give again.

They leave out what differs from one kernel to the next, such as a new model's random weights.
"""

import re
import types
from collections.abc import Callable, Collection
from typing import Any

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_module
from nb_ddp.compat import library_state
from nb_ddp.features.checkpoint import kinds, store
from nb_ddp.features.checkpoint.capture import LEFT_OUT_FROM, Capture
from nb_ddp.features.checkpoint.kinds import CLASS, Description
from nb_ddp.features.checkpoint.memory import Content
from nb_ddp.features.checkpoint.messages import Inputs
from nb_ddp.model import names

_PASSING = re.compile(r"training|state|.*time.*")
_HAVE_STEADY_PICKLES = "pandas", "scipy", "numpy", "pathlib", "builtins", "__main__"


class Fingerprints:
    def __init__(
        self,
        namespace: dict[str, Any],
        read: Collection[str],
        is_needless: Callable[[], bool] = bool,
    ) -> None:
        """It raises `InterruptedError` once `is_needless` is true."""
        self._is_needless = is_needless
        self.large: dict[str, Content] = {}
        self.by_name: dict[str, str] = {}
        for name in sorted(filter(names.may_travel, read)):
            if name in namespace:
                self.by_name[name] = self._of(namespace[name])

    def inputs(self) -> Inputs:
        return Inputs(self.by_name, frozenset(self.large))

    def _of(self, value: Any) -> str:
        self._weights: set[int] = set()
        self._learning: set[int] = set()
        capture = Capture(revise=self._revise)
        capture.add("", value)
        words = [repr(capture.roots)]
        for place, record in enumerate(capture.tables[""]):
            content, key = record.content, id(capture.objects["", place])
            if content and content.size >= LEFT_OUT_FROM and key not in self._learning:
                self.large[content.digest] = content
            digest = content.digest if content and key not in self._weights else ""
            words.append(repr((record.kind, record.cls, record.data, record.parts, digest)))
        return store.digest_of(each.encode(errors="replace") for each in words)

    def _revise(self, value: Any, found: Description) -> Description:
        if self._is_needless():
            raise InterruptedError
        module = type(value).__module__
        if compared := library_state.named_in(library_state.COMPARED, value):
            return Description("holder", None, compared)
        match found.kind:
            case "tensor":
                self._note_storage(value, found)
                return found._replace(parts={"data": found.parts["data"]})
            case "function":
                return found._replace(data=_spelled(value.__code__))
            case "class":
                own = (it for it in value.__mro__ if is_users_module(it.__module__))
                members = {k: v for each in own for k, v in vars(each).items()}
                code = {k: v for k, v in members.items() if type(v) is types.FunctionType}
                return found._replace(parts=found.parts | code)
            case "object":
                return found._replace(parts=self._lasting_parts(value, found.parts))
            case "kept":
                return Description("kept", raw.attributes(value).get("_fingerprint"))
            case "holder":
                return kinds.KEPT
            case "pickled" | "stated" if not module.startswith(_HAVE_STEADY_PICKLES):
                return kinds.KEPT
            case "storage" | "device" | "generator" | "file" | "frame" | "reduced":
                return Description(found.kind, None, {}, found.content)
        return found

    def _note_storage(self, tensor: Any, found: Description) -> None:
        storage = id(found.parts["data"])
        if found.data["is_parameter"] or found.data["learns"] or id(tensor) in self._weights:
            self._weights.add(storage)
        if found.data["learns"]:
            self._learning.add(storage)

    def _lasting_parts(self, value: Any, parts: dict[Any, Any]) -> dict[Any, Any]:
        module = type(value).__module__
        if kinds.is_trained(value):
            self._weights.update(map(id, parts.get("_buffers", {}).values()))
        elif is_users_module(module) or module in ("types", "argparse"):
            return parts
        return {
            label: each
            for label, each in parts.items()
            if label in (CLASS, *kinds.TABLES)
            or not (label.startswith("_") or type(each) is str or _PASSING.fullmatch(label))
        }


def _spelled(code: types.CodeType) -> Any:
    """Without its file and its lines."""

    def spell(constant: Any) -> Any:
        if isinstance(constant, types.CodeType):
            return _spelled(constant)
        return sorted(map(repr, constant)) if type(constant) is frozenset else constant

    return code.co_code, code.co_names, [*map(spell, code.co_consts)]
