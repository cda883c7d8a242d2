"""The other ways to run distributed code from a notebook."""

import contextlib
import sys

from stopwatch import kernel

IMPORTS = "import os, time, torch, torch.nn as nn, torch.distributed as dist\n"
DDP_IMPORT = "from torch.nn.parallel import DistributedDataParallel as DDP\n"


def torchrun(nb, body):
    """Writes the script, and returns the cell that runs it on 2 ranks."""
    ending = "\ndist.barrier(); dist.destroy_process_group()"
    script = f"{IMPORTS}{DDP_IMPORT}dist.init_process_group('gloo')\n{body}{ending}"
    nb.run(f"%%writefile job.py\n{script}")
    flags = "--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    nb.run(
        """
        import socket
        def free_port():
            with socket.create_server(("127.0.0.1", 0)) as probe: return probe.getsockname()[1]
        """
    )
    command = f"GLOO_SOCKET_IFNAME=lo {sys.executable} -m torch.distributed.run {flags} job.py"
    return f"!{command}\nassert _exit_code == 0"


def fork(body):
    """A cell for accelerate's fork launcher. Its kernel must have run no OpenMP threads."""
    return f"def job():\n    PartialState(cpu=True)\n    {body}\ndebug_launcher(job)"


def fork_kernel():
    setup = "torch.set_num_threads(1)\nfrom accelerate import PartialState, debug_launcher"
    return kernel(f"{IMPORTS}os.environ['GLOO_SOCKET_IFNAME'] = 'lo'\n{setup}")


def start_px(ranks):
    join = (
        "os.environ['GLOO_SOCKET_IFNAME'] = 'lo'; torch.set_num_threads(1); "
        "dist.init_process_group('gloo', init_method='file://' + os.path.abspath('store'), "
        f"rank=me, world_size={ranks})"
    )
    return f"""
        import ipyparallel
        cluster = ipyparallel.Cluster(n={ranks})
        view = cluster.start_and_connect_sync()[:]
        view.block = True; view.activate()
        view.scatter("me", range({ranks}), flatten=True)
        view.execute({IMPORTS + join!r});
        """


@contextlib.contextmanager
def px_kernel():
    with kernel(IMPORTS) as nb:
        try:
            yield nb
        finally:
            nb.attempt("cluster.stop_cluster_sync()")


_RANK = f"""{IMPORTS}import sys
os.environ["GLOO_SOCKET_IFNAME"] = "lo"; torch.set_num_threads(1)
store = "file://" + os.path.abspath("store")
dist.init_process_group("gloo", init_method=store, rank=int(sys.argv[1]), world_size=2)
for line in sys.stdin: exec(line); print(flush=True)
"""
BARE_MAGIC = f"""
import subprocess, sys
from IPython.display import HTML, display
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
ranks = [subprocess.Popen([sys.executable, "-c", {_RANK!r}, it], **pipes) for it in "01"]
def bare(_, cell):
    for each in ranks: each.stdin.write(cell.strip() + "\\n")
    for each in ranks: each.stdout.readline()
    display(HTML("done"))
get_ipython().register_magic_function(bare, "cell")
"""
"""The least that any magic must do: a line to two ranks, their answers, and a footer."""
