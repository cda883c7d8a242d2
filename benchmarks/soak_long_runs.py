"""Kills the kernel at random moments of background and detached runs, and of attaching to them.

.venv/bin/python benchmarks/soak_long_runs.py --runs 200
scripts/simulated.sh python benchmarks/soak_long_runs.py --gpus
"""

import argparse
import collections
import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from long_runs import NET, run_id, terminal, training, weights
from notebook_driver import Notebook, survivors

STEPS = 40
PACE = "time.sleep(0.03)"
KEEP = "trail.append([p.tolist() for p in model.parameters()])"
# name: weight
KINDS = {
    "background": 8,
    "background, cancelled": 3,
    "background, kernel killed": 1,
    "detached": 3,
    "detached, kernel killed": 3,
    "detached, killed again in attach": 2,
    "detached, kernel killed, stopped": 1,
}
FAULTS = ("lost result", "orphan", "other weights")


class Soak:
    def __init__(self, folder, seed, pool):
        self.folder, self.rng, self.pool = folder, random.Random(seed), pool
        self.env = {"NB_DDP_RUNS": str(folder / "runs"), "JPY_SESSION_NAME": "soak.ipynb"}
        self.faults, self.kinds = [], collections.Counter()
        self.nb = self.new_kernel()
        self.nb.run(NET + "trail = []")
        self.nb.run(training(pool, STEPS, KEEP))
        self.trail = self.nb.value("trail")

    def new_kernel(self, **options):
        return Notebook(Path(tempfile.mkdtemp(dir=self.folder)), self.env, **options)

    def processes(self):
        """Whoever's children they are by now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_ours = process.environ().get("NB_DDP_RUNS") == self.env["NB_DDP_RUNS"]
                found += [process] * (is_ours and "ipykernel_launcher" not in process.cmdline())
        return found

    def kill_kernel(self, within, **options):
        time.sleep(self.rng.uniform(0, within))
        self.nb.kill()
        self.nb.close()
        self.nb = self.new_kernel(**options)

    def run(self, count):
        for number in range(count):
            (kind,) = self.rng.choices(list(KINDS), KINDS.values())
            self.kinds[kind] += 1
            self.label = f"run {number} ({kind})"
            try:
                self.one(kind)
            except AssertionError as error:
                self.faults.append(("lost result", f"{self.label}: {error}"))
                self.kill_kernel(0)
        self.label = "the end"
        self.nb.run("%ddp stop")
        self.expect_no_process()

    def one(self, kind):
        self.nb.run(NET)
        flag = "--detach" if "detached" in kind else "--background"
        started = self.nb.run(training(f"{flag} {self.pool}", STEPS, PACE))
        if "kill" not in kind:
            for _ in range(self.rng.randrange(3)):
                time.sleep(self.rng.uniform(0, 0.5))
                self.expect(weights(self.nb, "nb_ddp.peek('model')"), self.trail)
            if "cancelled" in kind:
                self.nb.run("nb_ddp.peek('losses')")  # at least one step
            self.nb.run("%ddp cancel" if "cancelled" in kind else "%ddp wait")
        elif flag == "--background":
            self.kill_kernel(2.5)
            return self.expect_no_process()
        else:
            self.collect(kind, run_id(started))
        is_whole = not ("cancelled" in kind or "stopped" in kind)
        self.expect(weights(self.nb), self.trail[-1:] if is_whole else self.trail)
        assert not is_whole or self.nb.value("len(losses)") == STEPS

    def collect(self, kind, name):
        if "stopped" in kind:
            self.nb.run("nb_ddp.peek('losses')")
            self.nb.kill()
            terminal("stop", name, env=self.env)
            self.expect_no_process()
            self.nb.close()
            self.nb = self.new_kernel()
        elif "again" in kind:
            self.kill_kernel(0.5, prelude="%load_ext nb_ddp")  # quick, to find it still running
            self.nb.wait_until_busy(self.nb.start(f"%ddp attach {name}"))
            self.kill_kernel(self.rng.choice([0.3, 2.5]))
        else:
            self.kill_kernel(3)
        self.nb.run(NET * self.rng.randrange(2))
        cell = self.nb.attempt(f"%ddp attach {name}")
        assert cell.error in (None, "stopped" in kind and "KeyboardInterrupt"), cell.traceback
        self.expect_no_process()

    def expect(self, found, allowed):
        if found not in allowed:
            self.faults.append(("other weights", self.label))

    def expect_no_process(self):
        for orphan in survivors(self.processes(), within=20):
            self.faults.append(("orphan", f"pid {orphan.pid} after {self.label}"))


def soak(runs, seed, gpus=False):
    with tempfile.TemporaryDirectory() as folder:
        result = Soak(Path(folder), seed, "--gpus 2" if gpus else "--cpus 2")
        try:
            result.run(runs)
        finally:
            result.nb.close()
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--gpus", action="store_true", help="one for each of the 2 ranks")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    result = soak(arguments.runs, arguments.seed, arguments.gpus)
    print(f"{result.kinds.total()} runs: {dict(result.kinds)}")
    counts = collections.Counter(kind for kind, _ in result.faults)
    for kind in FAULTS:
        print(f"  {kind}: {counts[kind]}")
    for kind, story in result.faults:
        print(f"{kind.upper()} {story}")
    sys.exit(bool(result.faults))


if __name__ == "__main__":
    main()
