"""Lightning's Trainer and Fabric, under either package name, take their devices from the pool."""

import copy
import functools
import re
import sys
import weakref
from typing import Any

from nb_ddp.base import text
from nb_ddp.compat import patches, predictions, taken_apart
from nb_ddp.compat.accelerators import runtime
from nb_ddp.compat.adapters.base import (
    ONE_PROCESS,
    SOURCE,
    Adapter,
    Hooks,
    RankInfo,
    State,
    blanking,
    mode,
    note_batch,
    source_of,
    travellers,
)

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_OWN_PROCESSES = re.compile(r"^ddp_(notebook|fork|spawn)")


def _fit_to_pool(package: Any, place: RankInfo) -> None:
    pool = f"{place.size} {'CPU ' if place.is_cpu else ''}rank{'s' * (place.size > 1)}"

    made_here: weakref.WeakSet[Any] = weakref.WeakSet()

    @patches.STRATEGY.within(package).wrap
    def note(init: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
        made_here.add(strategy)
        init(strategy, *args, **kwargs)

    @patches.CONNECTOR_FLAGS.within(package).wrap
    def correct(check: Any, connector: Any, **flags: Any) -> None:
        if flags["strategy"] != "auto" and "single" not in str(flags["strategy"]).lower():
            mode.leave()
        if isinstance(flags["strategy"], str):  # the processes exist already
            flags["strategy"] = _OWN_PROCESSES.sub("ddp", flags["strategy"])
        # A strategy can be used only once, so leave the one from the kernel untouched.
        elif flags["strategy"] not in made_here:
            flags["strategy"] = copy.copy(flags["strategy"])
        asked = flags["accelerator"]
        is_preset = getattr(flags["strategy"], "_accelerator", None) is not None
        if place.is_cpu and asked in ("auto", "gpu", runtime.DEVICE_TYPE) and not is_preset:
            flags["accelerator"] = "cpu"
            if asked != "auto" and place.rank == 0:
                print(f"[ddp] accelerator={asked!r} runs on this pool's {pool}.", file=sys.stderr)
        elif asked == "cpu" and not place.is_cpu:
            raise ValueError("accelerator='cpu' needs CPU ranks. Leave it out, or use `--cpus N`.")
        check(connector, **flags)

    @patches.CONNECTOR_DEVICES.within(package).wrap
    def use_pools_devices(choose: Any, connector: Any) -> None:
        asked, nodes = connector._devices_flag, connector._num_nodes_flag
        if nodes > 1 or (_count(asked) or 1) > 1:
            mode.leave()
        if mode.is_alone:
            connector._devices_flag = 1
            connector._parallel_devices = [sys.modules["torch"].device(place.device)]
            choose(connector)
            return
        has_nodes = nodes in (1, place.hosts)
        if not has_nodes or _count(asked) not in (None, len(place.devices)):
            setting = f"devices={asked!r}" if has_nodes else f"num_nodes={nodes}"
            where = "one machine" if place.hosts == 1 else f"{place.hosts} hosts"
            raise ValueError(
                f"Lightning is given {setting}, but the pool has {pool} on {where}. Leave it "
                "out to use them all. For one device, use an ordinary cell."
            )
        connector._devices_flag, connector._num_nodes_flag = "auto", place.hosts
        connector._parallel_devices = connector._parallel_devices or [
            sys.modules["torch"].device(name) for name in place.devices
        ]
        choose(connector)

    @patches.CONNECTOR_STRATEGY.within(package).wrap
    def refuse_copies(finish: Any, connector: Any) -> None:
        finish(connector)
        strategy = connector.strategy
        forks = type(strategy.launcher).__name__ == "_MultiProcessingLauncher"
        if not mode.is_alone and (forks or getattr(strategy, "world_size", 1) != place.size):
            raise ValueError(
                f"this {type(strategy).__name__} would train a separate copy on each of "
                f"{text.ranks(range(place.size))}. Use strategy='ddp', or leave it out."
            )


def _count(devices: Any) -> int | None:
    """How many devices Lightning's `devices` argument asks for. None means all of them."""
    if devices in ("auto", -1, "-1"):
        return None
    if isinstance(devices, str):
        return len(re.findall(r"\d+", devices)) if "," in devices else int(devices)
    return devices if isinstance(devices, int) else len(devices)


class _RankZero(Hooks):
    """Lightning reads its rank as it is imported, and logs and saves only on rank 0."""

    def __init__(self, package: Any, place: RankInfo) -> None:
        self._marked, self._rank = package.utilities.rank_zero.rank_zero_only, place.rank

    def switch(self) -> None:
        self._marked.rank = 0 if mode.is_alone else self._rank


def _patch_trainer(package: Any, place: RankInfo) -> Hooks:
    _fit_to_pool(package, place)

    @patches.LIGHTNING_RUNS.within(package).wrap
    def fit_to_mode(call: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """With the group, a Trainer for one device gets the strategy of a torchrun job."""
        if trainer.world_size > 1:
            mode.leave()
        given = args[0] if args else kwargs.get("model")
        taken_apart.put_together(trainer.lightning_module if given is None else given)
        if not mode.is_alone and trainer.world_size < place.size:
            travellers.pop(id(trainer), None)
            old, model = trainer._accelerator_connector, trainer.lightning_module
            plugins = [it for it in (old._precision_plugin_flag, old.checkpoint_io) if it]
            trainer._accelerator_connector = type(old)(
                strategy="auto" if "single" in str(old.strategy).lower() else old._strategy_flag,
                plugins=plugins,
                precision=None if old._precision_plugin_flag else old._precision_flag,
                sync_batchnorm=old._layer_sync is not None,
                use_distributed_sampler=old.use_distributed_sampler,
            )
            steps = trainer.fit_loop.epoch_loop
            for loop in steps, steps.val_loop, trainer.validate_loop, trainer.test_loop:
                loop._results.clear()  # what was logged is tied to the old strategy
            if model is not None:
                trainer.strategy.connect(model)
        found = call(trainer, *args, **kwargs)
        loader = trainer.train_dataloader if call.__name__ == "fit" else None
        if size := getattr(loader, "batch_size", None):
            note_batch(size, trainer.accumulate_grad_batches, trainer.world_size)
        if call.__name__ == "predict" and found and mode.wants_all_rows and trainer.world_size > 1:
            return predictions.of_all_ranks(trainer.predict_dataloaders, found)
        return found

    patches.RICH_BARS.within(package).replace(lambda _: False)

    @patches.REDIRECTION.within(package).wrap
    def restore_forward(
        call: Any, redirection: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Each step replaces `forward`, and an interrupt would leave it calling that step."""
        own = vars(module).get("forward")
        try:
            return call(redirection, wrapper, module, *args, **kwargs)
        finally:
            vars(module).pop("forward", None)
            if own is not None:
                module.forward = own

    return _RankZero(package, place)


def _patch_fabric(package: Any, place: RankInfo) -> Hooks:
    _fit_to_pool(package, place)

    @patches.FABRIC_SETUP.within(package).wrap
    def set_up_again(setup: Any, fabric: Any, *objects: Any, **kwargs: Any) -> Any:
        """Running `model = fabric.setup(model)` again replaces the wrapper."""
        plain = [source_of(obj) for obj in objects]
        made = setup(fabric, *plain, **kwargs)
        results = made if isinstance(made, tuple | list) else [made]
        for source, result in zip(plain, results, strict=False):
            if result is not source:
                vars(result)[SOURCE] = source
        return made

    return _RankZero(package, place)


@functools.cache
def _cpu() -> Any:
    return sys.modules["torch"].device("cpu")


def _detached(state: State) -> State:
    links = dict.fromkeys(("_trainer", "_fabric", "_device_mesh"))
    return blanking(**links, _fabric_optimizers=(), _device=_cpu())(state)


_VIEWS = {
    "LightningModule": _detached,
    "Profiler": blanking(_lightning_module=None),
    "LightningDataModule": blanking(trainer=None),
    "TQDMProgressBar": blanking(
        _trainer=None,
        **{f"_{stage}_progress_bar": None for stage in ("train", "val", "test", "predict")},
    ),
    # WandbLogger's own pickling would start a wandb run in the process that pickles it.
    "WandbLogger": blanking(_experiment=None),
}
_BOUND = ("Trainer", "Fabric", "_FabricModule", "_FabricOptimizer", "_FabricDataLoader")

ADAPTER = Adapter(
    hooks=dict.fromkeys(_TRAINERS, _patch_trainer) | dict.fromkeys(_FABRICS, _patch_fabric),
    wrappers=[
        *((f"{name}.core.optimizer", "LightningOptimizer", "_optimizer") for name in _TRAINERS),
        *((f"{name}.wrappers", "_FabricModule", "_original_module") for name in _FABRICS),
        *((f"{name}.wrappers", "_FabricOptimizer", "_optimizer") for name in _FABRICS),
        *((f"{name}.wrappers", "_FabricDataLoader", SOURCE) for name in _FABRICS),
    ],
    bound={(package, name): ONE_PROCESS for package in _PACKAGES for name in _BOUND},
    for_one_device=[(package, "Trainer") for package in _PACKAGES],
    views={(package, name): view for package in _PACKAGES for name, view in _VIEWS.items()},
)
