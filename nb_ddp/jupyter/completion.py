"""Tab completion and Shift-Tab help. IPython's hooks see one line, and these need the cell."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from IPython.core.completer import Completion

from nb_ddp.jupyter import current
from nb_ddp.jupyter.routing import Switch
from nb_ddp.model import names, options, spellings
from nb_ddp.model.protocol import Describe, Described

_CHAIN = r"[^\W\d]\w*(?:\.\w+|\[[^][()\n]+\])*"
_ATTRIBUTE = re.compile(rf"(?<![\w.\])])({_CHAIN})\.\w*\Z")
_OBJECT = re.compile(rf"(?<![\w.\])])({_CHAIN})\.?\Z")
_OPEN_CALL = re.compile(rf"(?<![\w.\])])({_CHAIN})\((?:[^()]|\([^()]*\))*\Z")
_COMMAND = re.compile(r"\s*%ddp\s+(?:(\w+)\s.*|\w*)\Z")
_LOOKS_BACK = 500


class Assistant:
    def __init__(self, shell: Any, switch: Switch) -> None:
        self._shell, self._switch = shell, switch
        self._places = [(shell.Completer, "completions", self._complete)]
        if hasattr(kernel := getattr(shell, "kernel", None), "do_inspect"):
            self._places.append((kernel, "do_inspect", self._inspect))
        self._originals: dict[str, Callable[..., Any]] = {}

    def install(self) -> None:
        for holder, name, ours in self._places:
            self._originals[name] = getattr(holder, name)
            setattr(holder, name, ours)

    def uninstall(self) -> None:
        for holder, name, _ in self._places:
            setattr(holder, name, self._originals[name])

    def _complete(self, code: str, cursor: int) -> Iterator[Any]:
        line = code[:cursor].rpartition("\n")[2][-_LOOKS_BACK:]
        # `{expr}` and `$name` among the flags are evaluated in the kernel, so IPython completes
        # them.
        words = None if re.search(r"(\{[^}]*|\$\w*)\Z", line) else _flags(code, cursor, line)
        if words is not None:
            yield from _fitting(words, r"[\w-]*", line, cursor, "keyword")
        elif (match := _ATTRIBUTE.search(line)) and (found := self._ask(code, match[1], None)):
            yield from _fitting(found.attributes, r"\w*", line, cursor, "on the ranks")
        else:
            own = list(self._originals["completions"](code, cursor))
            yield from own
            if not re.search(r"[.%]\w*\Z", line):
                more = self._rank_names(code) - {each.text for each in own}
                yield from _fitting(more, r"\w*", line, cursor, "on the ranks")

    def _inspect(self, code: str, cursor: int, detail: int = 0, *rest: Any, **more: Any) -> Any:
        if cursor in (spellings.header(code) or ()):
            data = self._shell.object_inspect_mime("%%ddp", detail_level=detail)
        elif found := self._ask(code, _subject(code, cursor), detail):
            data = {"text/plain": found.text}
        else:
            return self._originals["do_inspect"](code, cursor, detail, *rest, **more)
        return {"status": "ok", "found": True, "data": data, "metadata": {}}

    def _is_for_ranks(self, code: str) -> bool:
        # A half-typed cell seldom parses, so assume that `%ddp on` applies to all but magics.
        is_on = self._switch.flags is not None and not code.lstrip().startswith(("%", "!"))
        return is_on or spellings.header(code) is not None

    def _rank_names(self, code: str) -> set[str]:
        session = current.opened
        found = set(session.held if session else ())
        if self._is_for_ranks(code):
            found |= names.RANK_NAMES | (session.pools.state.local_names if session else set())
        return found

    def _ask(self, code: str, expression: str, detail: int | None) -> Described | None:
        """Asks the ranks to describe the object, if this cell would use their version of it."""
        if (session := current.opened) is None:
            return None
        name = re.split(r"\W", expression)[0]
        is_theirs = self._is_for_ranks(code) and not session.pools.state.is_newer_here(name)
        is_asked = name and (is_theirs or name in session.held)
        return session.describe(Describe(expression, detail)) if is_asked else None


def _flags(code: str, cursor: int, line: str) -> Iterable[str] | None:
    """Returns the completions for a `%ddp` or `%%ddp` line, or None to leave them to IPython."""
    if command := _COMMAND.match(line):
        if command[1] is None:
            return options.COMMANDS
        flags = options.COMMANDS.get(command[1], ())
    elif cursor in (spellings.header(code[:cursor] + "x") or spellings.header(code) or ()):
        flags = options.COMMANDS["on"] if re.search(r"ddp[:\s]", line) else ()
    else:
        return None
    takes_names = re.search(r"(--in|--out|--save|export)[ =]+((?!-)\S*|[^-]*,\s*\w*)\Z", line)
    return flags if flags and not takes_names else None


def _fitting(words: Iterable[str], pattern: str, line: str, end: int, kind: str) -> Iterator[Any]:
    typed = re.findall(rf"{pattern}\Z", line)[0]
    for word in sorted(words):
        if word.startswith(typed) and (typed or not word.startswith("_")):
            yield Completion(end - len(typed), end, word, type=kind)


def _subject(code: str, cursor: int) -> str:
    """Returns the function whose brackets hold the cursor, or else the name under the cursor."""
    end = cursor + len(re.split(r"\W", code[cursor:])[0])
    before = code[:end][-_LOOKS_BACK:]
    match = _OPEN_CALL.search(before) or _OBJECT.search(before.removesuffix("()"))
    return match[1] if match else ""
