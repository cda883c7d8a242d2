"""DeepSpeed's ZeRO, through Trainer, accelerate or its own `initialize`."""

import functools
from typing import Any

from nb_ddp.compat import patches, taken_apart
from nb_ddp.compat.adapters.base import ONE_PROCESS, Adapter, RankInfo, mode
from nb_ddp.compat.taken_apart import FLATTENED

_PARTITIONS = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat")


def _own_elements(parameter: Any) -> tuple[Any, int]:
    own = parameter.ds_tensor
    start = parameter.ds_process_group.rank() * len(own)
    return own[: max(0, parameter.ds_numel - start)], min(start, parameter.ds_numel)


def _patch(_module: Any, _place: RankInfo) -> None:
    @patches.DEEPSPEED_ENGINE.wrap
    def note_the_model(
        init: Any, engine: Any, args: Any, model: Any, *more: Any, **options: Any
    ) -> None:
        mode.leave()
        optimizer = more[0] if more else options.get("optimizer")
        if getattr(optimizer, FLATTENED, False):
            raise ValueError(
                "an earlier run of DeepSpeed has replaced this optimizer's parameters by its own. "
                "Make the optimizer in the cell."
            )
        with taken_apart.noted(model) as root:
            init(engine, args, model, *more, **options)
        root.release = engine.destroy
        for each in model.parameters():
            if "ds_tensor" in vars(each):
                taken_apart.earlier_form(each).find = functools.partial(_own_elements, each)
        parts = [it for name in _PARTITIONS for it in getattr(engine.optimizer, name, ())]
        for each in (*parts, engine.optimizer.optimizer) if parts else ():
            setattr(each, FLATTENED, True)


_BOUND = ("DeepSpeedEngine", "ZeROOptimizer")

ADAPTER = Adapter(
    hooks={"deepspeed": _patch}, bound={("deepspeed", name): ONE_PROCESS for name in _BOUND}
)
