"""fastai's callbacks leave their records out of a pickle, but a notebook plots them."""

from nb_ddp.compat.adapters.base import Adapter, without

ADAPTER = Adapter(
    views={
        ("fastai", "DataLoader"): lambda state: without(state, ("it",)),  # of a pass that was left
        ("fastai", "CSVLogger"): lambda state: without(state, ("file", "old_logger")),
        ("fastcore", "Stateful"): lambda state: without(state, ("mbar", "pbar")),
        ("fastcore", "GetAttr"): lambda state: state,
    }
)
