"""How sizes, ranks and lists are spelled in messages."""

from collections.abc import Collection, Iterable
from itertools import groupby


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def rate(steps_a_second: float) -> str:
    is_slow = steps_a_second < 100
    return f"{steps_a_second:.3g} steps/s" if is_slow else f"{steps_a_second:.0f} steps/s"


def ranks(numbers: Iterable[int]) -> str:
    """`rank 1`, `ranks 0-3`, `ranks 0, 2-4`."""
    ordered = sorted(set(numbers))
    spans = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        span = [number for _, number in pairs]
        spans.append(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(spans)}"


def hosts(names: Collection[str]) -> str:
    return f"{'host' if len(names) == 1 else 'hosts'} {listing(names)}"


def listing(items: Iterable[str], most: int = 8) -> str:
    words = list(items)
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def message(exception: BaseException) -> str:
    try:
        return str(exception)
    except Exception:
        return "<its message cannot be printed>"


def error(exception: BaseException) -> str:
    said = message(exception)
    return f"{type(exception).__name__}: {said}" if said else type(exception).__name__
