"""A run's parts as HTML.

Styles are inline and colours suit both themes, because Jupyter strips all else from a notebook
that is not trusted. Whatever a rank printed is escaped here.
"""

import base64
import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from html import escape
from itertools import groupby
from typing import Any

from nb_ddp.base import text
from nb_ddp.model.protocol import Display
from nb_ddp.output import terminal
from nb_ddp.output.record import RichOutput
from nb_ddp.views.rows import Omission, Row

RED, GREEN, GREY = "#e5484d", "#2f9e57", "#858585"
RANK_COLOURS = (
    "#3b87d9",
    "#d9791c",
    "#2f9e57",
    "#b060d0",
    "#17a0a8",
    "#d6588f",
    "#98901a",
    "#7c7ce8",
)
_ANSI = ("#777777", RED, GREEN, "#b58900", "#3b87d9", "#c057c8", "#17a0a8", "#999999")
_EFFECTS = {
    1: "font-weight:bold",
    2: "opacity:0.7",
    3: "font-style:italic",
    4: "text-decoration:underline",
    9: "text-decoration:line-through",
}
_PRE = (
    "margin:0;padding:0;border:none;background-color:transparent;line-height:1.4;"
    "white-space:pre-wrap;word-wrap:break-word"
)
_LONGEST_SHOWN = 2000
_MATHS = "tex2jax_process mathjax_process"
_BAR = re.compile("[█-▏]+")  # progress bars are dimmed, or they would dominate the text


def rank_colour(rank: int) -> str:
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def shortened(line: str) -> str:
    if len(line) > _LONGEST_SHOWN and len(bare := terminal.unstyled(line)) > _LONGEST_SHOWN:
        return bare[:_LONGEST_SHOWN] + terminal.CUT
    return line


def line(styled: str) -> str:
    return "".join(
        f'<span style="{_css(codes)}">{escape(words)}</span>'
        if codes
        else _BAR.sub(r'<span style="opacity:0.4">\g<0></span>', escape(words))
        for codes, words in terminal.stretches(shortened(styled))
    )


@lru_cache(maxsize=1024)
def _css(codes: str) -> str:
    rules = []
    for attribute in terminal.attributes(codes):
        code, *rest = map(int, attribute.split(";"))
        if code in _EFFECTS:
            rules.append(_EFFECTS[code])
        else:
            colour = _extended(*rest) if rest else _ANSI[code % 10]
            rules.append(f"{'color' if code // 10 in (3, 9) else 'background-color'}:{colour}")
    return ";".join(rules)


def _extended(kind: int, *values: int) -> str:
    levels = [min(255, value) for value in values]
    if kind == 5:
        if (index := levels[0]) < 16:
            return _ANSI[index % 8]
        cube = [(index - 16) // base % 6 for base in (36, 6, 1)]
        levels = [c and 55 + 40 * c for c in cube] if index < 232 else [8 + 10 * (index - 232)] * 3
    return f"#{bytes(levels).hex()}"


def pre(inner: str, style: str = "") -> str:
    return f'<pre style="{_PRE};{style}">{inner}</pre>'


def rich_output(display: Display) -> str:
    data = {kind: value for kind, value in display.data.items() if isinstance(value, str)}
    words = data.get("text/plain", "")
    if "text/html" in data:
        return f'<div style="overflow-x:auto">{data["text/html"]}</div>'
    if "text/markdown" in data:
        return f'<div class="{_MATHS}">{_markdown().render(data["text/markdown"])}</div>'
    if "text/latex" in data:
        return f'<div class="{_MATHS}">{escape(data["text/latex"])}</div>'
    if "image/svg+xml" in data:
        return image(
            "image/svg+xml", base64.b64encode(data["image/svg+xml"].encode()).decode(), words
        )
    for kind in ("image/png", "image/jpeg", "image/gif"):
        if kind in data:
            sizes = display.metadata.get(kind)
            return image(
                kind, data[kind], words, sizes.get("width") if isinstance(sizes, dict) else None
            )
    return pre(escape(words))


@cache
def _markdown() -> Any:
    from markdown_it import MarkdownIt  # imported late: few cells need it
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    def for_mathjax(formula: str, options: dict[str, Any]) -> str:
        return escape(rf"\[{formula}\]" if options["display_mode"] else rf"\({formula}\)")

    parser = MarkdownIt().enable(["table", "strikethrough"])
    return parser.use(dollarmath_plugin, renderer=for_mathjax, double_inline=True)


def image(kind: str, encoded: str, description: str, width: object = None) -> str:
    size = f' width="{width}"' if isinstance(width, int) else ""
    source = escape(f"data:{kind};base64,{encoded.strip()}")
    alt = escape(description[:300])
    return f'<img alt="{alt}" src="{source}"{size} style="max-width:100%;margin:0">'


def rows(content: Iterable[Row], draw: Callable[[RichOutput], str]) -> str:
    parts: list[str] = []
    for is_rich_output, run in groupby(content, lambda row: isinstance(row.content, RichOutput)):
        pieces = [piece(row, draw) for row in run]
        parts += pieces if is_rich_output else [pre("\n".join(pieces))]
    return "".join(parts)


def piece(row: Row, draw: Callable[[RichOutput], str]) -> str:
    if isinstance(row.content, RichOutput):
        return draw(row.content)
    if isinstance(row.content, Omission):
        return f'<span style="color:{GREY};font-style:italic">{row.content.text}</span>'
    return line(row.content) or " "  # a browser drops a line break at either end of a `pre`


def margin(ranks: list[int], size: int) -> tuple[str, str]:
    """Returns the label and the colour for rows that these ranks printed."""
    label = "all" if len(ranks) == size > 1 else text.ranks(ranks).partition(" ")[2]
    colour = rank_colour(ranks[0]) if len(ranks) == 1 else GREY
    return label if len(label) <= 5 else f"{len(ranks)}/{size}", colour


def merged(
    content: list[tuple[list[int], Row]], size: int, draw: Callable[[RichOutput], str]
) -> str:
    """Renders the rows, with the ranks that printed each group of them in the margin."""
    blocks = []
    for ranks, run in groupby(content, lambda pair: pair[0]):
        label, colour = margin(ranks, size)
        gutter = pre(label, f"color:{colour};text-align:right")
        body = rows((row for _, row in run), draw)
        blocks.append(
            f'<div style="display:flex"><div title="{text.ranks(ranks)}" style="flex-shrink:0;'
            f'width:3.4em;padding-right:6px;margin-right:8px;border-right:2px solid {colour}">'
            f'{gutter}</div><div style="min-width:0">{body}</div></div>'
        )
    return "".join(blocks)


def sentence(words: str) -> str:
    """Renders a message as HTML. As in all of nb_ddp's messages, backticks mark code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(words))


def banner(words: str, is_loud: bool, is_bold: bool = False) -> str:
    edge, wash = ("#e8890c", "rgba(232,137,12,0.2)") if is_loud else (GREY, "rgba(128,128,128,0.1)")
    weight = "bold" if is_bold else "normal"
    return (
        f'<div style="margin:0 0 4px;padding:3px 8px;border-left:4px solid {edge};white-space:'
        f'pre-wrap;background-color:{wash};font-weight:{weight}">{sentence(words)}</div>'
    )


def notices(all_words: Iterable[str], alert: str = "") -> str:
    first = banner(alert, is_loud=True, is_bold=True) if alert else ""
    return first + "".join(banner(words, is_loud=False) for words in all_words)


def warnings(all_words: Iterable[str]) -> str:
    return "".join(banner(f"Warning: {words}", is_loud=True) for words in all_words)
