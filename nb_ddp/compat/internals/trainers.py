"""The insides of the frameworks' trainers."""

from pathlib import Path
from typing import Any
from unittest import mock


def save_transformers(trainer: Any, folder: Path) -> None:
    """Writes a checkpoint that `resume_from_checkpoint` takes, and leaves the user's own alone."""
    settings = {"output_dir": str(folder), "save_strategy": "no", "save_total_limit": None}
    with mock.patch.multiple(trainer.args, push_to_hub=False, save_only_model=False, **settings):  # type: ignore[call-overload]
        is_wrapped = trainer.model_wrapped is not None
        trainer._save_checkpoint(trainer.model_wrapped if is_wrapped else trainer.model, None)
