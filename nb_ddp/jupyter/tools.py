"""Tools for inspecting the ranks after a cell: `%ddp logs`, `%ddp debug` and `%ddp pull`."""

import ast
import keyword
import os
import re

from nb_ddp.base import text
from nb_ddp.errors import StateError
from nb_ddp.keeper import listing
from nb_ddp.model import cells, names
from nb_ddp.model.options import BadOption, Options
from nb_ddp.model.protocol import AFTERWARDS
from nb_ddp.output.logs import Log
from nb_ddp.output.terminal import Terminal
from nb_ddp.session.session import Session
from nb_ddp.views import rows

_SHOWN = 400_000
_CUT = "... the log is cut here: the rest of that cell's output did not fit"
_NO_TIMEOUT = 1e9


def logs(session: Session, words: list[str]) -> None:
    target = None
    if "--save" in words:
        if words[-2:-1] != ["--save"]:
            raise BadOption(
                "--save takes a file and comes last, as in `%ddp logs 1 --save out.log`."
            )
        *words, _, target = words
    last = session.last_run
    found = {each.rank: each.log for each in last.outputs if each.log} if last else {}
    if last and last.detached_as and not found:
        found = written_logs(listing.find(last.detached_as))
    show_logs(found, words, target, str(last.failure or "") if last else "")


def written_logs(entry: listing.Entry) -> dict[int, Log]:
    return {rank: Log(path, is_written=True) for rank, path in entry.logs().items()}


def show_logs(found: dict[int, Log], words: list[str], target: str | None, error: str) -> None:
    if not found:
        raise BadOption("there are no logs yet. Run a %%ddp cell first.")
    if (rank := _rank(words, len(found))) is not None:
        found = {rank: found[rank]}
    if target is not None:
        _save(found, os.path.expanduser(target))
        return
    if error:
        print(f"--- the cell ended with\n{error}")
    for rank, log in found.items():
        print(_ending(rank, log, _SHOWN // len(found)))


def _ending(rank: int, log: Log, budget: int) -> str:
    start, terminal = max(0, log.size - budget), Terminal(kept=budget)
    for data in log.read(start):
        terminal.write(data)
    every = terminal.lines()
    whole = every[1:] if start and len(every) > 1 else every
    lines = [each.text for each in rows.fitting(whole[::-1], budget, str)[::-1]]
    heading = f"--- rank {rank}: {text.size(log.size)}" + f" in {log.path}" * log.path.exists()
    if start or len(lines) < len(every):
        hidden = text.count(log.lines_before(start) + len(every) - len(lines), "line")
        command = f"`%ddp logs {rank} --save rank{rank}.log`"
        lines.insert(
            0, f"... {hidden} not shown above these last lines: {command} writes all of it"
        )
    return "\n".join([heading + _losses(log), *lines, *[_CUT] * log.is_cut])


def _losses(log: Log) -> str:
    words = ". The output of older cells was deleted to make room" * log.has_restarted
    if log.lost:
        words += f". The last {text.size(log.lost)} did not fit (the cap is {text.size(log.cap)})"
    return words


def _save(found: dict[int, Log], path: str) -> None:
    try:
        with open(path, "wb") as file:
            for rank, log in found.items():
                if len(found) > 1:
                    file.write(f"--- rank {rank}\n".encode())
                file.writelines(log.read())
                file.write(f"\n{_CUT}\n".encode() * log.is_cut)
    except OSError as error:
        raise BadOption(f"cannot write {path}: {error.strerror}.") from None
    for rank, log in found.items():
        print(f"Wrote rank {rank}'s {text.size(log.size)} to {path}{_losses(log)}.")


def debug(session: Session, words: list[str]) -> None:
    failed = session.last_run
    if failed is None or not failed.failure or not failed.outputs:
        raise BadOption("the last %%ddp cell did not fail, so there is nothing to debug.")
    rank = _rank(words, len(failed.ranks))
    if rank is None:
        # The rank that is blamed for a hang may have finished.
        rank = failed.culprit if failed.culprit in failed.raised else None
    if rank is None:
        rank = [*failed.raised, *failed.selected][0]
    pool = session.pool
    if pool is None or pool.damage or pool.statuses is not failed.ranks:
        raise BadOption("the ranks that failed are gone. `%ddp logs` has what they printed.")
    source = f"{names.HELPER}.post_mortem()"
    _afterwards(session, source, Options(ranks=(rank,), timeout=_NO_TIMEOUT, plain=True))


def _afterwards(session: Session, source: str, options: Options) -> None:
    session.execute_aside(cells.own_cell(source, AFTERWARDS), options)


def pull(session: Session, line: str) -> list[str]:
    """Fetches what the line asks for, and returns a description of each thing that came."""
    # A comma or a space inside brackets is a part of the key.
    asked = re.findall(r"(?:[^\s,[]|\[[^]]*\]?)+", line.partition(" #")[0])
    parts = {each: _checked(each) for each in asked if not each.isidentifier()}
    variables = [each for each in asked if each not in parts]
    if not asked:
        held, trained = session.held, f"{names.HELPER}.trained"
        variables = [n for n, it in held.items() if it.why != "stuck" and n != names.VALUE]
        variables = [name for name in variables if not name.startswith(names.PART)]
        variables += session.pools.kept.pullable
        parts = {f"{trained}[{index}]": ["trained", "model"] for index in session.unclaimed}
    came = session.pull(variables) if variables or not parts else []
    return came + [_pull_part(session, expression, words) for expression, words in parts.items()]


def _checked(expression: str) -> list[str]:
    """Checks that the expression is an attribute or an item, and returns the words in it."""
    try:
        node = ast.parse(expression, mode="eval").body
    except SyntaxError:
        node = ast.Constant(None)
    if not isinstance(node, ast.Attribute | ast.Subscript):
        raise BadOption(
            f"pull takes names, attributes and items, as in `a.b[0]`, not {expression!r}."
        )
    return re.findall(r"\w+", expression)


def _pull_part(session: Session, expression: str, words: list[str]) -> str:
    """Fetches a value into a variable named after its last word, or all its words if taken."""
    session.pools.require()
    namespace, short = session.namespace, words[-1]
    taken = {*namespace, *session.held, *keyword.kwlist, *names.RANK_NAMES}
    name = short if short.isidentifier() and short not in taken else "_".join(words)
    while name in taken:
        name += "_"
    _afterwards(session, f"{name} = {expression}", Options(bring=(name,), plain=True))
    if held := session.held.get(name):
        raise StateError(f"{expression} cannot come back: {held.reason}.")
    # Reuse the object's name if it has one, as when it is pulled twice or is the notebook's model.
    for known in (short, "_".join(words)):
        if known != name and namespace.get(known, name) is namespace[name]:
            del namespace[name]
            name = known
    what = "the trained model" if expression.startswith(names.HELPER) else expression
    return f"{what} as `{name}`"


def _rank(words: list[str], size: int) -> int | None:
    if words and (len(words) > 1 or words[0] not in map(str, range(size))):
        raise BadOption(f"expected one of {text.ranks(range(size))}, not {' '.join(words)!r}.")
    return int(words[0]) if words else None
