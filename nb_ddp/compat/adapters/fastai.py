"""fastai's callbacks leave their records out of a pickle, but a notebook plots them."""

from nb_ddp.compat.adapters.base import Adapter, without

ADAPTER = Adapter(
    views={
        ("fastcore", "Stateful"): lambda state: without(state, ("mbar", "pbar")),
        ("fastcore", "GetAttr"): lambda state: state,
    }
)
