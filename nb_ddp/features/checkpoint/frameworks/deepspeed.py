"""DeepSpeed's engine keeps its state out of reach, so in the user's loop it saves that itself."""

from pathlib import Path
from typing import Any

from nb_ddp.features.checkpoint.capture import Capture, Reference


def among(capture: Capture) -> dict[Reference, Any]:
    return {at: it for at, it in capture.objects.items() if type(it).__name__ == "DeepSpeedEngine"}


def save(engines: list[Any], folder: Path) -> str:
    """All ranks call it together. Returns why they could not go on from here, if so."""
    for number, each in enumerate(engines):
        each.save_checkpoint(str(folder), str(number), save_latest=False)
    is_whole = all(it.micro_steps % it.gradient_accumulation_steps() == 0 for it in engines)
    return "" if is_whole else "DeepSpeed was in the middle of accumulating gradients"


def load(engines: list[Any], folder: Path) -> None:
    for number, each in enumerate(engines):
        each.load_checkpoint(str(folder), str(number))
