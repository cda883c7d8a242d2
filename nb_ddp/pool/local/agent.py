"""The torchrun agent, kept on one address. It also tells the kernel how each rank ended."""

import gc
import os
import sys
import threading
import time
from pathlib import Path

from nb_ddp.base import workspace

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


def main() -> None:
    folder, passed, address, port, index, hosts, name, size, *rank_arguments = sys.argv[1:]
    reports, *listeners = map(int, passed.split(","))
    for descriptor in (reports, *listeners):
        os.set_inheritable(descriptor, False)
    gc.disable()  # it would take a quarter of the import's time, and the agent then only waits
    import torch
    from torch.distributed import TCPStore, run

    # torchrun joins a store that this process already has on its port.
    options = {"is_master": True, "multi_tenant": True, "wait_for_workers": False}
    options["use_libuv"] = torch.__version__ >= "2.8"  # before, that server takes no open socket
    _stores = [TCPStore(address, int(port), master_listen_fd=fd, **options) for fd in listeners]  # type: ignore[arg-type]
    while workspace.hold_file(Path(folder)).exists():
        time.sleep(0.02)
    threading.Thread(target=_report_exits, args=(reports,), daemon=True).start()
    run.main(
        [
            *(f"--nnodes={hosts}", f"--node-rank={index}", f"--nproc-per-node={size}"),
            *(f"--master-addr={address}", f"--master-port={port}", f"--local-addr={address}"),
            *(f"--rdzv-id={name}", "--max-restarts=0"),
            f"--log-dir={os.path.join(folder, 'torchrun')}",
            # When one rank dies, torchrun would end the rest before we can rescue their results.
            f"--monitor-interval={_A_YEAR}",
            *("--module", "nb_ddp.rank", folder, *rank_arguments),
        ]
    )


if __name__ == "__main__":
    main()
