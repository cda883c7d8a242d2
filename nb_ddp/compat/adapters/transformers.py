"""Hugging Face's Trainer stays where it was made. Its arguments can be set up again on a rank."""

from nb_ddp.compat.adapters.base import ONE_PROCESS, Adapter, State, without


def _undecided(state: State) -> State:
    """The state of `TrainingArguments` as it was before it looked for its devices."""
    return without(state, ("_n_gpu", "_setup_devices")) | {"distributed_state": None}


ADAPTER = Adapter(
    bound={("transformers", "Trainer"): ONE_PROCESS},
    views={("transformers", "TrainingArguments"): _undecided},
)
