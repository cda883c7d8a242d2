"""The objects that run the cells, such as IPython's shell. The scan for state stops at them.

A variable may refer to one. They hold every variable, and the object graph itself, which would grow
as fast as it was scanned.
"""

from nb_ddp.compat.adapters.base import Adapter

_KERNEL = [("IPython", "InteractiveShell"), ("ipykernel", "Kernel")]
_OURS = [("nb_ddp", name) for name in ("Session", "Worker", "Graph", "Node")]

ADAPTER = Adapter(
    bound=dict.fromkeys(_KERNEL, "it is the kernel itself")
    | dict.fromkeys(_OURS, "it is a part of nb_ddp")
)

_WITHOUT_WORK = {"ProcessGroup", "DeviceMesh", "Work", "DataLoader", "_BaseDataLoaderIter", "tqdm"}
_WITHOUT_WORK |= {"Accelerator", "PartialState", "Fabric", "TrainingArguments", "SummaryWriter"}
_WITHOUT_WORK |= {"_IOBase"}  # a rank closes its files as it ends
_WITHOUT_WORK |= {"module"}  # one that only another host has cannot come back


def holds_no_work(value: object) -> bool:
    """Whether rerunning its cell recreates the value, so ending a pool need not ask about it."""
    return any(base.__name__ in _WITHOUT_WORK for base in type(value).__mro__)
