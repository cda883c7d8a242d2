"""Keeps the names that the exported script adds apart from the notebook's own.

A name that both use is masked in the notebook's code while the cells are read. At the end, the
script's version gets trailing underscores, and the mask is removed.
"""

import re
from dataclasses import replace

from nb_ddp.export import preamble
from nb_ddp.export.notebook import Entry

_MASK = "\u01c3"  # a letter, so that a masked name is still a name


def _pattern(words: set[str]) -> str:
    """Matches these words, except in quotes, as in `os.environ["RANK"]`."""
    return rf"(?<![\w\"'])({'|'.join(sorted(words))})(?![\w\"'])"


def masked(entries: list[Entry]) -> list[Entry]:
    ours = _pattern(preamble.NAMES)
    return [replace(it, source=re.sub(ours, rf"\1{_MASK}", it.source)) for it in entries]


def separated(script: str) -> str:
    for name in set(re.findall(rf"(\w+?){_MASK}", script)):
        free = f"{name}_"
        while re.search(rf"\b{free}\b", script):
            free += "_"
        script = re.sub(_pattern({name}), free, script)
    return unmasked(script)


def unmasked(text: str) -> str:
    return text.replace(_MASK, "")
