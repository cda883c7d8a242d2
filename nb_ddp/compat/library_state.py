"""Which objects of other libraries have a state that training changes."""

import functools
import re
from typing import Any

from nb_ddp.base import raw
from nb_ddp.base.sources import is_users_module

Attributes = dict[str, str]
"""By a class's full name: the names of some of its attributes."""
_HAVE_NONE = """
    tqdm rich fastprogress IPython ipywidgets matplotlib logging nb_ddp wandb mlflow comet_ml
    neptune tensorboard tensorboardX _csv re threading _thread concurrent multiprocessing queue
    _queue weakref contextlib tempfile _io socket typing datasets tokenizers pyarrow h5py sqlite3
    torch._C torch._dynamo torch._ops torch.distributed torch.profiler torch.cuda torch.autograd
    torch.utils.tensorboard torch.utils.hooks torch.amp.autocast_mode transformers.trainer
    transformers.training_args accelerate.state accelerate.tracking deepspeed lightning
    pytorch_lightning lmdb
""".split()  # noqa: SIM905
"""A resumed cell keeps what its own code has made of these modules' classes."""
HAVE_ROWS = "datasets.arrow_dataset", "datasets.table", "datasets.info", "datasets.splits"
"""A data set may hold what an earlier training has predicted."""
_HAVE_SCORES = ".callbacks.model_checkpoint", ".callbacks.early_stopping", ".loops.progress"
ARE_PLAIN = "torch", "accel", "types", "fastai", "fastcore", "datasets.arrow_dataset"
"""Their attributes are their state, whatever they do when they are pickled."""
_OF_LIGHTNING = {
    "trainer.trainer.Trainer": "callbacks fit_loop _accelerator_connector _logger_connector",
    "trainer.connectors.accelerator_connector._AcceleratorConnector": "strategy",
    "strategies.strategy.Strategy": "_lightning_module _optimizers",
    "loops.fit_loop._FitLoop": "epoch_progress epoch_loop",
    "loops.training_epoch_loop._TrainingEpochLoop": (
        "batch_progress automatic_optimization manual_optimization _batches_that_stepped"
    ),
    "loops.optimization.automatic._AutomaticOptimization": "optim_progress",
    "loops.optimization.manual._ManualOptimization": "optim_step_progress",
    "trainer.connectors.logger_connector.logger_connector._LoggerConnector": (
        "_callback_metrics _logged_metrics _progress_bar_metrics"
    ),
}
OF_A_RUNNING_TRAINER = "model", "state", "train_dataset", "eval_dataset"
"""Its own checkpoint has the rest."""
HELD: Attributes = {
    "transformers.trainer.Trainer": f"{' '.join(OF_A_RUNNING_TRAINER)} optimizer",
    "fastai.data.load.DataLoader": "rng dl",
    **{
        f"{package}.{path}": names
        for package in ("lightning.pytorch", "pytorch_lightning")
        for path, names in _OF_LIGHTNING.items()
    },
}
"""Only the user's code can make such an object, and these attributes have its state."""
IN_GLOBALS = {"pyro.poutine.runtime": "_PYRO_PARAM_STORE"}
"""By a module's name: the global in which it keeps weights that no model has."""
COMPARED: Attributes = {
    "transformers.trainer.Trainer": "model train_dataset",
    "datasets.arrow_dataset.Dataset": "_fingerprint",
    "fastai.data.load.DataLoader": "dataset bs",
    "fastai.learner.Learner": "model dls",
}
"""The same earlier cells give these again."""


@functools.lru_cache(maxsize=4096)
def has_none(module: str, name: str) -> bool:
    if module in HAVE_ROWS or module.endswith(_HAVE_SCORES):
        return False
    is_tokenizer = re.match(r"transformers.*token", module) and name != "BatchEncoding"
    return bool(is_tokenizer) or any(f"{module}.".startswith(f"{it}.") for it in _HAVE_NONE)


def may_have_one(unsaved: Any, module: str, name: str) -> bool:
    if module in ("queue", "_queue"):
        return hasattr(unsaved, "empty") and not unsaved.empty()
    is_known = has_none(module, name) or module.split(".")[0] in ("builtins", "torch", "numpy")
    return module == "matplotlib.figure" or not is_known


def named_in(table: Attributes, value: Any) -> dict[str, Any] | None:
    """The attributes that the table names for its class. A subclass of the user's has no entry."""
    known = (table.get(f"{it.__module__}.{it.__qualname__}") for it in type(value).__mro__)
    if is_users_module(type(value).__module__) or not (names := next(filter(None, known), None)):
        return None
    return {name: it for name, it in raw.attributes(value).items() if name in names.split()}
