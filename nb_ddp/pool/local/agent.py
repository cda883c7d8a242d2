"""Runs the torchrun agent on one network address, and tells the kernel how each rank ended."""

import gc
import os
import threading
import time

from nb_ddp.base import workspace
from nb_ddp.pool.local import forked_ranks
from nb_ddp.pool.local.order import Files, Order

_A_YEAR = 365 * 24 * 3600


def _report_exits(reports: int) -> None:
    has_seen_one = False
    while True:
        try:
            pid, status = os.wait()
        except ChildProcessError:
            if has_seen_one:
                os._exit(0)
            time.sleep(0.05)
        else:
            has_seen_one = True
            line = f"{pid} {os.waitstatus_to_exitcode(status)}\n"
            try:
                os.write(reports, line.encode())
            except OSError:
                continue


def run(order: Order, files: Files, can_fork_ranks: bool) -> None:
    os.close(files.lifeline)
    own = [each for each in (files.reports, files.store) if each is not None]
    for descriptor in own:
        os.set_inheritable(descriptor, False)
    if can_fork_ranks:
        forked_ranks.prepare(order.folder, order.size, own)  # before the store starts its thread
    gc.disable()  # the agent only starts up, and then waits
    import torch
    from torch.distributed import TCPStore
    from torch.distributed import run as torchrun

    # If this process already has a store on the port, torchrun uses that store.
    options = {"is_master": True, "multi_tenant": True, "wait_for_workers": False}
    options["use_libuv"] = torch.__version__ >= "2.8"  # before 2.8, libuv takes no open socket
    if files.store is not None:
        _store = TCPStore(order.address, order.port, master_listen_fd=files.store, **options)  # type: ignore[arg-type]
    while workspace.hold_file(order.folder).exists():
        time.sleep(0.02)
    threading.Thread(target=_report_exits, args=(files.reports,), daemon=True).start()
    torchrun.main(
        [
            *order.torchrun_flags,
            *(f"--nproc-per-node={order.size}", "--max-restarts=0"),
            *(f"--master-addr={order.address}", f"--master-port={order.port}"),
            *(f"--local-addr={order.address}", f"--log-dir={order.folder / 'torchrun'}"),
            # When one rank dies, torchrun would end the rest before we can rescue their results.
            f"--monitor-interval={_A_YEAR}",
            *("--module", "nb_ddp.rank", str(order.folder), *order.rank_arguments),
        ]
    )
