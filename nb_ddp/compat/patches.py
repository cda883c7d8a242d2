"""Every patch that a pool applies to other libraries: its target, reason, and what is lost without.

Run as a program, this prints the targets that are missing in torch and in the modules that its
arguments name.
"""

import contextlib
import importlib.util
import json
import sys
from pathlib import Path

from nb_ddp.compat import private
from nb_ddp.compat.patching import Patch

_DIST = "torch.distributed"
_TRAINER = "lightning.pytorch|pytorch_lightning"
_FABRIC = "lightning.fabric|lightning_fabric"
_UNPROVEN = "A hang in that call may not be detected."
_ONCE = "Running such a cell again may need `--fresh`."
_DEVICES = "Lightning may not use the pool's devices."


def _exported(name: str) -> str:
    return f"distributed_c10d.{name} {name}"


def _of_groups(methods: str) -> str:
    return " ".join("|".join(f"ProcessGroup.{m}" for m in it.split("|")) for it in methods.split())


def _of_connector(method: str) -> str:
    trainers = "trainer.connectors.accelerator_connector._AcceleratorConnector"
    return f"{trainers}.{method}|connector._Connector.{method}"


def _home_of_display() -> str:
    """The module that defines `display`, which IPython 8 moved. Importing IPython would be slow."""
    package = importlib.util.find_spec("IPython")
    has_moved = Path((package and package.origin) or "").parent / "core/display_functions.py"
    return "IPython.core.display" + "_functions" * has_moved.exists()


# Process groups
INIT_GROUP = Patch(
    _DIST,
    _exported("init_process_group"),
    "The pool keeps its group.",
    "A script that makes its own group fails.",
)
DESTROY_GROUP = Patch(
    _DIST,
    _exported("destroy_process_group"),
    "The pool keeps its group.",
    "A script can destroy the pool's group.",
)
NEW_GROUP = Patch(
    _DIST,
    "distributed_c10d._new_process_group_helper",
    "Notes each group's recipe and sockets.",
    "Hangs are not proven, and after a stop, subgroups must be made again.",
    parameters="group_size group_rank global_ranks_in_group backend store group_name timeout",
)
SPLIT_GROUP = Patch(
    _DIST,
    "distributed_c10d.split_group|split_group|device_mesh.split_group",
    "Its connecting cannot be aborted.",
    _UNPROVEN,
)
TIMEOUTS = Patch(
    _DIST,
    "distributed_c10d.default_pg_timeout distributed_c10d.default_pg_nccl_timeout",
    "Slow work is never killed.",
    "A subgroup has torch's own timeout.",
)

# Counting communication
_PAIRWISE = "alltoall alltoall_base|all_to_all_single gather|gather_single scatter"
COLLECTIVES = Patch(
    _DIST,
    _of_groups(
        f"{_PAIRWISE} allreduce allreduce_coalesced allgather barrier broadcast reduce "
        "reduce_scatter _allgather_base|all_gather_single "
        "_reduce_scatter_base|reduce_scatter_single "
        "allgather_into_tensor_coalesced|all_gather_single_coalesced "
        "reduce_scatter_tensor_coalesced|reduce_scatter_single_coalesced"
    ),
    "Notes each one's line and sizes.",
    "If the ranks call that collective differently, the error may not say how.",
)
UNCOUNTED = Patch(
    _DIST,
    _of_groups("send recv recv_anysource monitored_barrier"),
    "The flight recorder does not see these.",
    _UNPROVEN,
)
_ONE_KERNEL = "A batch is one kernel.", "On GPUs, hangs are not proven."
START_BATCH = Patch(_DIST, _of_groups("_start_coalescing"), *_ONE_KERNEL)
END_BATCH = Patch(_DIST, _of_groups("_end_coalescing"), *_ONE_KERNEL)
WORK_WAIT = Patch(_DIST, "Work.wait", "Shows what a thread waits for.", _UNPROVEN)
FUTURE_WAIT = Patch("torch", "_C.Future.wait", "Shows that a thread waits.", _UNPROVEN)

# Only with NCCL
_CONNECTS = "NCCL connects in the first call, where no abort reaches."
PAIRWISE = Patch(_DIST, _of_groups(_PAIRWISE), _CONNECTS, _UNPROVEN)
TRANSFERS = Patch(_DIST, _of_groups("send recv"), _CONNECTS, _UNPROVEN)
BATCH = Patch(_DIST, _exported("batch_isend_irecv"), _CONNECTS, _UNPROVEN)
_ORDER = "Follows which kernel waits for which."
EVENT_RECORD = Patch("torch", "cuda.Event.record", _ORDER, _UNPROVEN)
EVENT_WAIT = Patch("torch", "cuda.Event.wait", _ORDER, _UNPROVEN)
WORK_FUTURE = Patch(_DIST, "Work.get_future", _ORDER, _UNPROVEN)
BACKWARD = Patch(
    "torch",
    "autograd._engine_run_backward",
    "Notes each backward pass's line and time, and keeps a function mode on inside it.",
    "A hang in a backward pass may lack its line, the wait for gradients counts as computing, and "
    "a misplaced `no_sync` goes unnoticed. "
    "In a rehearsal, hooks and checkpointed layers must use `device`. Under `--auto`, every rank "
    "runs the whole cell.",
)
_REPLAYS = "A graph's collectives are issued at each replay."
CAPTURE_BEGIN = Patch("torch", "cuda.CUDAGraph.capture_begin", _REPLAYS, _UNPROVEN)
CAPTURE_END = Patch("torch", "cuda.CUDAGraph.capture_end", _REPLAYS, _UNPROVEN)
REPLAY = Patch("torch", "cuda.CUDAGraph.replay", _REPLAYS, _UNPROVEN)

# Training
DDP_INIT = Patch(
    "torch",
    "nn.parallel.DistributedDataParallel.__init__",
    "Notes each replica, unwraps a model that is wrapped already, and drops a rehearsal's GPUs.",
    "Replicas are not repaired after a stop.",
)
DDP_FORWARD = Patch(
    "torch",
    "nn.parallel.DistributedDataParallel._pre_forward",
    "Counts training steps, and samples their batches.",
    "Equal batches and uneven steps go unnoticed.",
)
EMPTY_CACHE = Patch(
    "torch",
    "cuda.empty_cache",
    "Lets go of the trained model that is kept for `%ddp pull`.",
    "`empty_cache()` may not free the last trained model's memory.",
)
COMPILE = Patch("torch", "compile", "Unwraps a compiled model.", _ONCE)
SCHEDULERS = Patch(
    "torch.optim.lr_scheduler",
    "LRScheduler.step SequentialLR.step ChainedScheduler.step ReduceLROnPlateau.step "
    "CosineAnnealingWarmRestarts.step",
    "A whole step includes the scheduler's.",
    "A stop may leave the scheduler a step behind.",
)
SAMPLER = Patch(
    "torch",
    "utils.data.DistributedSampler.__iter__",
    "Counts passes with one epoch.",
    "A missing `set_epoch` goes unnoticed.",
)
_ITERATOR = "_BaseDataLoaderIter"
_UNSPLIT = "Under `--auto`, every rank loads whole batches."
_UNAUDITED = (
    f"Samples that are repeated or left out go unnoticed, and `nb_ddp.collect` fails. {_UNSPLIT}"
)
LOADER_START = Patch(
    "torch.utils.data.dataloader",
    f"{_ITERATOR}.__init__ {_ITERATOR}._reset",
    "A pass over the data begins.",
    _UNAUDITED,
)
LOADER_INDEX = Patch(
    LOADER_START.module,
    f"{_ITERATOR}._next_index",
    "Notes a batch's indices, and `--auto` cuts them.",
    _UNAUDITED,
)
LOADER_NEXT = Patch(
    LOADER_START.module,
    f"{_ITERATOR}.__next__",
    "Notes each batch, and times the wait for it.",
    _UNAUDITED,
)
LOADER_FETCH = Patch(
    "torch.utils.data._utils.fetch",
    "_MapDatasetFetcher.fetch",
    "Notes the random state of a batch, and seeds it for `--auto` and for the user's generators.",
    f"Augmentation may be equal on all ranks, unnoticed. {_UNSPLIT}",
)
SAVE = Patch(
    "torch",
    "serialization._open_zipfile_writer",
    "`torch.save` opens its file in C++.",
    "Ranks that save to one file go unnoticed.",
)
_IN_RUST = "It opens its file in Rust.", "A race for such a file goes unnoticed."
TENSORS_READ = Patch("safetensors.torch", "safe_open", *_IN_RUST)
TENSORS_WRITE = Patch("safetensors.torch", "serialize_file", *_IN_RUST)

# Random numbers, with several ranks. torch's own draws need no patch, since they have a public
# hook.
_DRAWS = (
    "Noise comes from the rank's own stream.",
    "That function gives every rank the same numbers.",
)
PYTHON_DRAWS = Patch(
    "random",
    "random uniform randint randrange getrandbits choice choices sample shuffle gauss "
    "normalvariate lognormvariate betavariate expovariate gammavariate triangular",
    *_DRAWS,
)
NUMPY_DRAWS = Patch(
    "numpy.random",
    "rand randn randint random random_sample uniform normal standard_normal choice shuffle "
    "permutation beta binomial multinomial dirichlet poisson exponential gamma laplace gumbel "
    "geometric logistic lognormal multivariate_normal triangular",
    *_DRAWS,
)
SCIPY_DRAWS = Patch("scipy.stats", "rv_continuous.rvs rv_discrete.rvs", *_DRAWS)
SCIPY_VECTORS = Patch("scipy.stats", "_multivariate.multi_rv_generic._get_random_state", *_DRAWS)
STREAM_FETCH = Patch(LOADER_FETCH.module, "_IterableDatasetFetcher.fetch", *_DRAWS)
_SEEDS = "A seed in a cell means what it does in a script.", "Such a seed may not fix every draw."
PYTHON_STATE = Patch("random", "seed getstate setstate", *_SEEDS)
NUMPY_STATE = Patch("numpy.random", "seed get_state set_state", *_SEEDS)
_STATE = ("seed", "manual_seed", "get_rng_state", "set_rng_state")
TORCH_STATE = Patch("torch", " ".join(f"random.{it} {it}" for it in _STATE), *_SEEDS)
GPU_STATE = Patch(
    "torch.cuda",
    " ".join(f"random.{it} {it}" for it in (*_STATE, "seed_all", "manual_seed_all")),
    *_SEEDS,
)
GPU_SEED = Patch(
    "torch.cuda",
    "random.initial_seed initial_seed",
    "In a cell, the GPU's generator has a seed of the rank's own, and not the notebook's.",
    "`torch.cuda.initial_seed()` differs between ranks.",
)

OTHER_PROFILER = Patch(
    "torch.autograd.profiler",
    "profile._prepare_trace",
    "A process can run only one profiler.",
    "A cell's own profiler crashes its rank under `--profile`.",
)

# During a cell with --auto
_NO_AUTO = "Do not use `--auto`."
MODULE_CALL = Patch("torch.nn", "Module.__call__", "The call is split among the ranks.", _NO_AUTO)
MODULE_MOVES = Patch(
    "torch.nn",
    "Module.to Module.cuda",
    "A model that is to be sharded must not reach one GPU whole.",
    "`--shard` needs room for the whole weights on each GPU.",
)
TENSOR_DATA = Patch(
    "torch",
    "Tensor.data",
    "Assigning to it cannot make an ordinary tensor a sharded one.",
    "Under `--shard`, assigning a weight to another tensor's `.data` crashes the rank.",
)
TORCH_LOAD = Patch(
    "torch",
    "load",
    "A sharded model's checkpoint must not reach one GPU whole.",
    "Under `--shard`, load a checkpoint with `map_location='cpu'`.",
)
EXPORT = Patch(
    "torch.export",
    "export",
    "It needs the compiler, and the whole call.",
    "Export in an ordinary cell.",
)
WHOLE_BATCH = Patch(
    "torch.nn.functional",
    "batch_norm cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits",
    "Inside a split call, it must cover the whole batch.",
    "Under `--auto`, a module that uses it runs whole.",
)
_ALONE = "The cell sees one device, and no group.", "Under `--auto`, code sees the other ranks."
HAS_GROUP = Patch(_DIST, "is_initialized", *_ALONE)
GPU_COUNT = Patch("torch.cuda", "device_count", *_ALONE)
_SAME = "Every rank gets the same value.", "Under `--auto`, it differs between ranks."
CLOCK = Patch(
    "time", "time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time", *_SAME
)
DEFAULT_TIMER = Patch("timeit", "default_timer", *_SAME)
URANDOM = Patch("os", "urandom", *_SAME)
UUID = Patch("uuid", "uuid4", *_SAME)
NUMPY_ENTROPY = Patch("numpy.random.bit_generator", "randbits", *_SAME)
PYTHON_SEED = Patch("random", "seed", *_SAME)
GENERATOR_SEED = Patch("random", "Random.seed", *_SAME)
TORCH_ENTROPY = Patch("torch", "seed", *_SAME)
_ONE_RANK = "One rank does it for all.", "Under `--auto`, every rank does it."
_OPENS = (
    "One rank does it for all. A resume takes back what was added.",
    "Under `--auto`, every rank does it. After a resume, a log has some steps twice.",
)
OPEN = Patch("builtins", "open", *_OPENS)
IO_OPEN = Patch("io", "open", *_OPENS)
TAR_OPEN = Patch("tarfile", "bltn_open", *_ONE_RANK)
FILE_CHANGES = Patch(
    "os",
    "chmod rename replace remove unlink mkdir makedirs rmdir link symlink truncate",
    *_ONE_RANK,
)
FILE_COPIES = Patch(
    "shutil", "copy copy2 copyfile copytree move rmtree make_archive unpack_archive", *_ONE_RANK
)
TORCH_SAVE = Patch("torch", "save", *_ONE_RANK)
NATIVE_WRITES = [
    Patch(module, paths, *_ONE_RANK)
    for module, paths in {
        "cv2": "imwrite",
        "faiss": "write_index",
        "lightgbm": "Booster.save_model",
        "numpy": "savetxt",
        "polars": " ".join(f"DataFrame.write_{it}" for it in ("csv", "parquet", "ipc", "ndjson")),
        "pyarrow.csv": "write_csv",
        "pyarrow.feather": "write_feather",
        "pyarrow.parquet": "write_table",
        "soundfile": "write",
        "torch.jit": "ScriptModule.save RecursiveScriptModule.save",
        "torchvision.io.image": "write_file",
        "transformers.tokenization_utils_base": "PreTrainedTokenizerBase.save_pretrained",
        "xgboost": "Booster.save_model",
    }.items()
]
"""They write a whole file, where no hook of Python's sees it."""
SQLITE_OPEN = Patch("sqlite3|sqlite3.dbapi2", "connect", *_ONE_RANK)
HDF5_OPEN = Patch("h5py", "File.__init__", *_ONE_RANK)
COMMANDS = Patch("subprocess", "run call", *_ONE_RANK)
LOG_FILE = Patch("logging", "FileHandler.emit", *_ONE_RANK)
EVENT_FILE = Patch("torch.utils.tensorboard.writer", "FileWriter", *_ONE_RANK)
WANDB_INIT = Patch("wandb", "init", *_ONE_RANK)
MLFLOW = Patch(
    "mlflow",
    "set_experiment start_run active_run end_run log_metric log_metrics log_param log_params "
    "set_tag set_tags log_artifact log_artifacts log_dict log_text log_figure log_image",
    *_ONE_RANK,
)
MLFLOW_EXIT = Patch("mlflow", "ActiveRun.__exit__", *_ONE_RANK)
_BY_TURNS = (
    "The ranks divide a step's batches.",
    "`--auto` needs a sample in a batch for each rank.",
)
TRAINER_BATCHES = Patch("transformers.trainer", "Trainer.get_batch_samples", *_BY_TURNS)
TRAINER_STEP = Patch("transformers.trainer", "Trainer.training_step", *_BY_TURNS)
FILE_STATUS = Patch(
    "os", "stat", "Waits for the writer.", "Under `--auto`, a new file may look short."
)
TEMPORARY_FILES = Patch(
    "tempfile",
    "mkdtemp mkstemp NamedTemporaryFile",
    "Such a file is the rank's own.",
    "Under `--auto`, only rank 0's temporary files are written.",
)

# During a cell in a rehearsal, or with --auto on GPUs
_NO_MODE = "A function mode does not see it.", "Pass it the variable `device`, not a GPU's name."
GPU_CONTROLS = Patch(
    "torch", "cuda.set_device cuda.synchronize cuda.reset_peak_memory_stats", *_NO_MODE
)
SCRIPT_LOAD = Patch("torch.jit", "load", *_NO_MODE)
FREE_MEMORY = Patch("torch", "cuda.mem_get_info", *_NO_MODE)
DEFAULT_DEVICE = Patch("torch", "set_default_device", *_NO_MODE)
CURRENT_GPU = Patch("torch", "cuda.current_device", *_NO_MODE)
FAST_PATHS = Patch(
    "torch.nn",
    "MultiheadAttention.__call__ TransformerEncoderLayer.__call__ TransformerEncoder.__call__",
    "Under a function mode they leave their fused path.",
    "In a rehearsal and under `--auto`, their output for padding may differ.",
)

# In torchrun's agent
WORKER_START = Patch(
    "torch.distributed.elastic.multiprocessing.subprocess_handler",
    "SubprocessHandler._popen",
    "A fork has imported torch already.",
    "Each rank imports torch itself, which is slower.",
)

# The rank's process, and making it act like a notebook
EXIT = Patch(
    "os", "_exit", "Writes the stack first.", "The error for an `os._exit` cannot show its line."
)
SYSTEM = Patch("os", "system", "It ignores interrupts.", "A stop in it kills the rank.")
_PROMPT = "It cannot be answered in the notebook."
INPUT = Patch("builtins", "input", "A rank has no terminal.", _PROMPT)
GETPASS = Patch("getpass", "getpass", "A rank has no terminal.", _PROMPT)
DEBUGGER = Patch(
    "pdb",
    "Pdb.__init__",
    "A rank has no terminal.",
    "The debugger's output may come after its next prompt.",
)
DISPLAY = Patch(
    _home_of_display(),
    "display publish_display_data clear_output",
    "A rank has no shell.",
    "Displays are printed as text.",
)
BARS = Patch(
    "tqdm.notebook", "tqdm tqdm_notebook", "A rank has no widgets.", "Such a bar is not drawn."
)
START_PROCESSES = Patch(
    "torch.multiprocessing.spawn",
    "start_processes",
    "A script on the ranks must not start ranks of its own.",
    "A script that spawns processes on the ranks gets no explanation.",
)
SPAWN = Patch(
    "multiprocessing.reduction",
    "ForkingPickler",
    "A spawned worker cannot import the notebook.",
    "Spawned workers cannot use notebook code.",
)

# Frameworks
FULLY_SHARD = Patch(
    "torch.distributed.fsdp",
    "fully_shard|_fully_shard._fully_shard.fully_shard",
    "A model may be sharded already.",
    _ONCE,
)
SWAP = Patch(
    "torch",
    "utils.swap_tensors",
    "It refuses a tensor with weak references, such as ours to a sharded one.",
    "`.to()` fails on a model that an earlier cell has sharded.",
)
FIRST_FSDP = Patch(
    "torch.distributed.fsdp",
    "FullyShardedDataParallel.__init__",
    "It takes the model apart.",
    "Such a model stays on the ranks, and a second run needs `--fresh`.",
)
DEEPSPEED_ENGINE = Patch(
    "deepspeed",
    "DeepSpeedEngine.__init__",
    "It takes the model apart.",
    "A model under DeepSpeed stays on the ranks, and a second run needs `--fresh`.",
    "args model optimizer",
)
PARALLELIZE = Patch(
    "torch.distributed.tensor.parallel",
    "parallelize_module|api.parallelize_module",
    "A model may be parallel already.",
    _ONCE,
)
TENSORBOARD = Patch(
    "torch.utils.tensorboard",
    "FileWriter.__init__",
    "Notes each writer, to flush it.",
    "Events may be written late.",
)

ACCELERATOR_INIT = Patch("accelerate", "Accelerator.__init__", "Resets its singletons.", _ONCE)
_PREPARED = "An object may be prepared already."
PREPARE = Patch("accelerate", "Accelerator.prepare", _PREPARED, _ONCE)
PREPARE_ONE = Patch(
    "accelerate",
    " ".join(
        f"Accelerator.prepare_{it}" for it in ("model", "optimizer", "scheduler", "data_loader")
    ),
    _PREPARED,
    _ONCE,
)
CPU_STATE = Patch(
    "accelerate",
    "PartialState.__init__",
    "It takes a CPU rank for a lone process.",
    "CPU ranks need `Accelerator(cpu=True)`.",
)
_SHARING = "It takes a rank's number for its GPU's.", "accelerate fails under `--share-gpu`."
SHARED_BARRIER = Patch("accelerate", "PartialState.wait_for_everyone", *_SHARING)
SHARED_MODEL = Patch("accelerate", "Accelerator.prepare_model", *_SHARING)
P2P_CHECK = Patch(
    "accelerate",
    "state.check_cuda_p2p_ib_support",
    "The pool has tried an all-reduce already.",
    "accelerate may refuse RTX 4000 cards.",
)

ACCELERATOR_USE = Patch(
    "accelerate",
    "Accelerator.backward",
    "The kernel's Accelerator may hold a model that cannot be put under DDP.",
    "Without `--auto`, each rank may train a copy of its own.",
)
_FROM_KERNEL = "The kernel's is for one device.", "Without `--auto`, make the Trainer in the cell."
TRAINER_RUNS = Patch(
    "transformers.trainer", "Trainer.train Trainer.evaluate Trainer.predict", *_FROM_KERNEL
)
TRAINER_INIT = Patch(
    "transformers.trainer",
    "Trainer.__init__",
    "TRL refuses a kernel that sees several GPUs.",
    "There, make TRL's trainer in the %%ddp cell.",
    "args",
)
TRAINER_ARGUMENTS = Patch(
    "transformers.training_args",
    "TrainingArguments.__post_init__",
    "TRL's configs derive one of two sizes from the other, and do not say which was given.",
    "Without `--auto`, the `generation_batch_size` of the kernel's config grows with the ranks.",
)
PRETRAINED = Patch(
    "transformers.modeling_utils",
    "PreTrainedModel.from_pretrained",
    "A `device_map` names the first GPU, or all of them.",
    "Pass `device_map={'': device}`, or every rank loads onto the first GPU.",
)
LIGHTNING_RUNS = Patch(
    _TRAINER, "Trainer.fit Trainer.validate Trainer.test Trainer.predict", *_FROM_KERNEL
)
_RESUMES = "A checkpoint is the trainer's own.", "Such a run cannot be resumed."
TRAINER_TRAIN = Patch("transformers.trainer", "Trainer.train", *_RESUMES)
TRAINER_STEP_END = Patch("transformers.trainer", "Trainer._maybe_log_save_evaluate", *_RESUMES)
TRAINER_SAVE = Patch("transformers.trainer", "Trainer._save_checkpoint", *_RESUMES)
MAKE_FOLDER = Patch(
    "os", "mkdir", "A resumed cell makes its folders again.", "Such a cell needs `exist_ok=True`."
)
EVENT_WRITER = Patch(
    "tensorboard.summary.writer.event_file_writer",
    "EventFileWriter.add_event",
    "A checkpoint flushes the writer.",
    "After a resume, TensorBoard may lack some steps.",
)
MADE_BY_THE_CELL = [
    Patch(module, path, "No checkpoint can build one.", "A resume cannot restore an earlier one.")
    for module, path in {
        "transformers.trainer": "Trainer.__init__",
        _TRAINER: "Trainer.__init__",
        "fastai.data.load": "DataLoader.__init__",
    }.items()
]
LIGHTNING_FIT = Patch(_TRAINER, "Trainer.fit", *_RESUMES)
FASTAI_EPOCHS = Patch("fastai.learner", "Learner._do_fit", *_RESUMES)
FASTAI_BATCHES = Patch("fastai.learner", "Learner.all_batches", *_RESUMES)
LIGHTNING_TABLE = Patch(
    _FABRIC,
    "loggers.csv_logs._ExperimentWriter._check_log_dir_exists",
    "It deletes the table that a resumed run goes on with.",
    "After a resume, a CSVLogger with a fixed version lacks the earlier rows.",
)
LIGHTNING_STEP = Patch(_TRAINER, "loops.training_epoch_loop._TrainingEpochLoop.advance", *_RESUMES)
LIGHTNING_STEP_END = Patch(
    _TRAINER, "loops.training_epoch_loop._TrainingEpochLoop.on_advance_end", *_RESUMES
)

_BOTH = f"{_TRAINER}|{_FABRIC}"
STRATEGY = Patch(_BOTH, "strategies.Strategy.__init__", "A strategy serves once.", _ONCE)
CONNECTOR_FLAGS = Patch(
    _BOTH,
    _of_connector("_check_config_and_set_final_flags"),
    "The processes exist already.",
    _DEVICES,
)
CONNECTOR_DEVICES = Patch(
    _BOTH,
    _of_connector("_set_parallel_devices_and_init_accelerator"),
    "The pool has chosen the devices.",
    _DEVICES,
)
CONNECTOR_STRATEGY = Patch(
    _BOTH,
    _of_connector("_lazy_init_strategy"),
    "Refuses one that is not distributed.",
    "Each rank may train a copy of its own, unnoticed.",
)
RICH_BARS = Patch(
    _TRAINER,
    "trainer.connectors.callback_connector._RICH_AVAILABLE",
    "rich draws nothing until the end where there is no terminal.",
    "The bar may appear late.",
)
REDIRECTION = Patch(
    _TRAINER,
    "strategies.strategy._ForwardRedirection.__call__",
    "Each step replaces `forward` for a while.",
    "After an interrupt, `forward` may still call `training_step`.",
)
FABRIC_SETUP = Patch(
    _FABRIC,
    "Fabric.setup Fabric.setup_module Fabric.setup_optimizers Fabric.setup_dataloaders",
    "An object may be set up already.",
    _ONCE,
)

ALL = [value for value in list(globals().values()) if isinstance(value, Patch)]
ALL += NATIVE_WRITES + MADE_BY_THE_CELL
MODULES = {name for patch in ALL for name in patch.module.split("|")}


def main() -> None:
    for name in ("torch", *sys.argv[1:]):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for patch in ALL:
        for name in sys.modules.keys() & patch.module.split("|"):
            patch.within(sys.modules[name]).targets()
    print(f"\n{json.dumps(private.missing)}")


if __name__ == "__main__":
    main()
