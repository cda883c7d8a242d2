"""Measures nb_ddp and its peers in one run, on 2 CPU ranks, and prints a Markdown table.

.venv/bin/python benchmarks/speed.py [part ...]
"""

import re
import statistics
import sys
import time

import audits
import growth
import hosts
import peers
import psutil
import state
import steps
from stopwatch import PATIENCE, in_turns, kernel, median, once, row, survivors

ALL_REDUCE = "dist.all_reduce(torch.ones(1));"
NEW_TENSOR = "data = torch.rand(1 << 28)"
READ = "data.sum();"
GIB = 1 << 30


def latency():
    cold, warm = {}, {}
    with peers.fork_kernel() as nb:
        cold["fork"] = warm["fork"] = median(nb, peers.fork(ALL_REDUCE))
    with kernel() as nb:
        cold["torchrun"] = warm["torchrun"] = median(nb, peers.torchrun(nb, ALL_REDUCE), 3)
        cell = f"%%ddp --cpus 2\n{ALL_REDUCE}"
        first = median(nb, cell, 3, "%ddp stop")
        with peers.px_kernel() as px, kernel(peers.BARE_MAGIC) as bare:
            cold["ipyparallel"] = once(px, peers.start_px(2))
            contenders = (nb, cell), (px, f"%%px\n{ALL_REDUCE}"), (px, "torch.ones(1).sum();")
            least = bare, f"%%bare\n{ALL_REDUCE}"
            ours, *others = in_turns(*contenders, least)
            warm |= zip(("%%px", "plain cell", "a bare magic"), others, strict=True)
            in_a_row, theirs = in_turns(*contenders[:2], turns=5, cells=40)
        row("The first cell, cold", first, cold, "torchrun", "0.6")
        row("A warm cell with one all-reduce", ours, warm, "%%px", "0.6")
        row("The same, 40 back to back", in_a_row, {"%%px": theirs}, "%%px", "0.6")
        wait = (
            "%ddp restart\npool = nb_ddp.jupyter.current.session().pool\n"
            "while not pool.is_ready: time.sleep(0.1)"
        )
        row("The first cell after `%ddp start`", median(nb, cell, 3, wait), {})
        script = {"torchrun": cold["torchrun"]}
        for name, fault in ("an exception", "1 / rank"), ("a hang", "rank or dist.barrier()"):
            after = median(nb, cell, 5, f"%%ddp\n{fault}\n{ALL_REDUCE * (name != 'a hang')}")
            row(f"The next cell after {name}", after, script, "torchrun", "0.1")
        for name, seconds in {
            "a crash": median(nb, cell, 5, "%%ddp\nos.abort()"),
            "`--fresh`": median(nb, f"%%ddp --fresh\n{ALL_REDUCE}"),
            "another size": median(nb, cell, 5, "%%ddp --cpus 3\npass"),
        }.items():
            row(f"A cell on a new pool after {name}", seconds, script, "torchrun", "0.15")
        few, many = in_turns(
            *((nb, f"%%ddp --cpus {n}\npass") for n in (2, 16)),
            turns=5,
            cells=1,
            before="%ddp stop",
        )
        row("16 ranks, cold", many, {"2 ranks": few}, "2 ranks", "1.5")


def handles():
    with kernel() as nb:
        nb.run("class Holder: pass")
        nb.run("%%ddp --cpus 2\nheld = Holder(); held.steps, held.rows = 3, (n for n in ())")
        cells = "held.steps;", "Holder.__name__;", f"%%ddp\n{ALL_REDUCE}"
        read, plain, warm = in_turns(*((nb, each) for each in cells))
        row("Added by reading a handle's attribute", read - plain, {"warm": warm}, "warm", "1")


def big_data():
    new, again, back = {}, {}, {}
    with peers.px_kernel() as nb:
        nb.run(peers.start_px(2), PATIENCE)
        new["%%px"] = median(
            nb, f"view.push({{'data': data}}); view.execute({READ!r});", 1, NEW_TENSOR
        )
        again["%%px"] = median(nb, f"%%px\n{READ}")
        back["%%px"] = once(nb, "data = view.pull('data', targets=0)")
    with peers.fork_kernel() as nb:
        new["fork"] = median(nb, peers.fork(READ), 3, NEW_TENSOR)
        again["fork"] = median(nb, peers.fork(READ))
    with kernel() as nb:
        job = peers.torchrun(nb, f"data = torch.load('data.pt'); {READ}")
        new["torchrun with a file"] = median(
            nb, f"torch.save(data, 'data.pt')\n{job}", 1, NEW_TENSOR
        )
        nb.run("%%ddp --cpus 2\npass")
        cell = f"%%ddp\n{READ}"
        row(
            "A cell that reads a new 1 GiB tensor",
            median(nb, cell, 3, NEW_TENSOR),
            new,
            "%%px",
            "0.1",
        )
        row("The same cell, tensor unchanged", median(nb, cell), again, "fork", "2")
        pulled = median(nb, "%ddp pull data", 3, "%%ddp --no-out\ndata += 1")
        row("1 GiB of weights back", pulled, back, "%%px", "0.2")


def memory():
    def growth_of_workers(nb, cell):
        def total():
            return sum(process.memory_full_info().pss for process in nb.descendants())

        nb.run(NEW_TENSOR)
        before = total()
        nb.run(cell, PATIENCE)
        return total() - before

    with peers.px_kernel() as nb:
        nb.run(peers.start_px(4), PATIENCE)
        push = f"for n in range(4): view.push({{'data': data}}, targets=n)\nview.execute({READ!r});"
        theirs = {"%%px": growth_of_workers(nb, push)}
    with kernel() as nb:
        nb.run("%%ddp --cpus 4\npass")
        ours = growth_of_workers(nb, f"%%ddp\n{READ}")
    work = "PSS for 1 GiB read on 4 ranks"
    row(work, ours, theirs, "%%px", "1.2 GiB", lambda size: f"{size / GIB:.2f} GiB")


def training():
    for name, (ours, theirs, error) in steps.compare().items():
        work = f"Steps a second, {name} (the ratio's standard error: {error:.3f})"
        row(work, ours, {"torchrun": theirs}, "torchrun", "0.99 or more", "{:.0f}".format)


def at_rest():
    loads = []
    for _ in range(5):
        with kernel("import sys") as nb:
            loads.append(once(nb, "%load_ext nb_ddp"))
            assert not nb.value("'torch' in sys.modules")
    row("`%load_ext nb_ddp`, with no torch imported", statistics.median(loads), {}, goal="150 ms")
    with kernel() as nb, kernel(peers.IMPORTS) as alone:
        nb.run("model = nn.Linear(9, 9)")
        nb.run("%%ddp --cpus 2\nmodel;")
        pairs = [(once(nb, f"x = {n}"), once(alone, f"x = {n}")) for n in range(300)]
        added = statistics.median(beside - plain for beside, plain in pairs)
        row("Time added to an ordinary cell", added, {}, goal="1 ms")
        processes = [nb.process, *nb.descendants()]
        time.sleep(3)
        before = cpu_time(processes) - cpu_time([alone.process])
        time.sleep(20)
        share = (cpu_time(processes) - cpu_time([alone.process]) - before) / 20
        row("An idle pool's share of a core", share, {}, goal="1%", unit="{:.1%}".format)


def reactions():
    def until_it_ends(nb, source, interrupt=False):
        cell = nb.start(source)
        if interrupt:
            time.sleep(1)
            nb.interrupt()
        began = time.perf_counter()
        assert nb.wait(cell).error
        return time.perf_counter() - began

    step = "net(torch.rand(1, 9)).sum().backward()"
    with kernel() as nb:
        nb.run(
            "%%ddp --cpus 2\nnet = DDP(nn.Linear(9, 9)); opt = torch.optim.Adam(net.parameters())"
        )
        for work, body, interrupt in [
            ("A barrier that one rank skips", "rank or dist.barrier()", False),
            ("Uneven batches", f"for _ in range(3 + rank): {step}", False),
            ("An interrupt during training", f"while True: {step}; opt.step()", True),
            ("An interrupt in a collective", "time.sleep(99) if rank else dist.barrier()", True),
        ]:
            worst = max(until_it_ends(nb, f"%%ddp\n{body}", interrupt) for _ in range(5))
            row(f"{work}, to the error (worst of 5)", worst, {}, goal="2 s")
        nb.start("%%ddp\ntime.sleep(99)")
        time.sleep(1)
        processes, began = nb.descendants(), time.perf_counter()
        nb.process.kill()
        assert not survivors(processes, within=10)
        row("SIGKILL of the kernel, to no process", time.perf_counter() - began, {}, goal="3 s")


def cpu_time(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main():
    parts = {
        each.__name__: each for each in (latency, big_data, memory, training, at_rest, reactions)
    }
    parts |= {"audits": audits.report, "hosts": hosts.report, "growth": growth.report}
    parts |= {"state": state.report, "handles": handles}
    with open("/proc/cpuinfo") as file:
        cpu = re.search(r"model name\s*: (.*)", file.read())
    size = psutil.virtual_memory().total / GIB
    print(f"{cpu and cpu[1]}, {psutil.cpu_count()} cores, {size:.0f} GiB\n")
    print("| Work | nb_ddp | Peers | Ratio | Goal |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
