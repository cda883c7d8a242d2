"""The torchrun command and the sbatch file for a pool's size."""

import os
import re
import shlex
import sys
from pathlib import Path

from nb_ddp.base import text
from nb_ddp.compat import accelerators, machine
from nb_ddp.model.options import Request

_SBATCH = """\
#!/bin/bash
{directives}
# Submit it from this folder. Add your cluster's --partition, --account, --time and --mem above.
set -euo pipefail

# A Python that has torch, on every node. Change it here, or submit with PYTHON set.
DEFAULT_PYTHON={python}
PYTHON="${{PYTHON:-$DEFAULT_PYTHON}}"
{cd}
# This file runs on the first node, which hosts the rendezvous. Jobs that share it differ in port.
MASTER_ADDR="${{MASTER_ADDR:-${{SLURMD_NODENAME:-$(hostname)}}}}"
MASTER_PORT="${{MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}}"
export PYTHON MASTER_ADDR MASTER_PORT

# torchrun, with its store kept open until every node has left. Otherwise the first node may close
# it too soon, and a job that went well ends in a traceback.
export TORCHRUN='
import os
from torch.distributed import TCPStore, run
node, nodes = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_JOB_NUM_NODES"])
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
store = TCPStore(*address, is_master=node == 0, multi_tenant=True, wait_for_workers=False)
run.main()
store.set(f"left/{{node}}", "")
if node == 0:
    store.wait([f"left/{{other}}" for other in range(nodes)])
'

# One torchrun on each node. The single quotes leave SLURM_NODEID for that node to fill in.
srun --ntasks-per-node=1 {cpus}--kill-on-bad-exit=1 bash -c '
    exec "$PYTHON" -c "$TORCHRUN" --nproc-per-node={ranks} \\
        --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \\
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" "$1"
' torchrun {script}
"""


def describe(request: Request) -> str:
    count = request.ranks_per_host
    kind = "CPU rank" if request.cpus else "GPU rank"
    each = text.count(count, kind) if count else "every GPU"
    return each if request.host_count == 1 else f"{each} on each of {request.host_count} nodes"


def _relative(path: Path, start: Path) -> str:
    relative = os.path.relpath(path, start)
    return shlex.quote(f"./{relative}" if relative.startswith("-") else relative)


def torchrun(request: Request, script: Path, folder: Path) -> str:
    """Returns the torchrun command, which is to be run in `folder`."""
    words = ["torchrun", f"--nproc-per-node={request.ranks_per_host or 'gpu'}"]
    if request.devices:
        mask = accelerators.mask_variable(machine.torch_build())
        words.insert(0, f"{mask}={','.join(map(str, request.devices))}")
    if request.host_count > 1:
        first = request.hosts[0].rpartition("@")[2] if request.hosts else "$FIRST_NODE"
        words += [
            f"--nnodes={request.host_count}",
            "--node-rank=$NODE_RANK",
            f"--master-addr={first}",
        ]
    return " ".join([*words, _relative(script, folder)])


def sbatch(request: Request, script: Path, folder: Path) -> str:
    """Returns the text of an sbatch file that lies beside the script, and runs it in `folder`."""
    count = request.ranks_per_host
    # Slurm reads its own lines with its own quoting, so only plain characters go there.
    name = re.sub(r"[^\w.-]", "_", script.stem, flags=re.ASCII)
    asked = [f"job-name={name}", f"nodes={request.host_count}", "ntasks-per-node=1"]
    asked.append(f"cpus-per-task={count}" if count else "exclusive")
    if not request.cpus:
        gpus = len(request.devices or "1") if request.share_gpu else count
        asked.append(f"gpus-per-node={gpus}" if gpus else "gpus-per-node=1  # set the number")
    is_elsewhere = folder != script.parent
    return _SBATCH.format(
        directives="\n".join(f"#SBATCH --{each}" for each in asked),
        python=shlex.quote(sys.executable),
        cd=f"cd {_relative(folder, script.parent)}  # the notebook's folder\n" * is_elsewhere,
        cpus='--cpus-per-task="$SLURM_CPUS_PER_TASK" ' if count else "",
        ranks=count or "gpu",
        script=_relative(script, folder),
    )
