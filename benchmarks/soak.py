"""Runs cells with random faults at random moments, and reports what went wrong.

.venv/bin/python benchmarks/soak.py --cells 250 --ranks 2 4
scripts/simulated.sh python benchmarks/soak.py --gpus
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

sys.path.insert(0, TESTS := str(Path(__file__).resolve().parent.parent / "tests"))
from notebook_driver import Notebook, survivors

SETUP = '''
%config DDP.kill_after = 3
import copy, whole_steps
model, opt, sched = whole_steps.problem()
sched.gamma = 0.99999
twin = copy.deepcopy((model, opt, sched))
cargo, diary, originals = torch.zeros(16 << 20), [], [model, opt]
def train(*arguments):
    whole_steps.train(model, opt, sched, *arguments)
def equals_twin():
    """The twin takes the same steps in one process. Rounding must not add up over the cells."""
    whole_steps.catch_up(*twin, sched.last_epoch)
    states = whole_steps.state_of(model, opt, sched), whole_steps.state_of(*twin)
    for its, ours in zip(twin, (model, opt, sched)):
        its.load_state_dict(copy.deepcopy(ours.state_dict()))
    torch.testing.assert_close(*states, atol=1e-9, rtol=1e-7)
'''
# After any fault, this must give the right sum, and no warning that replicas have drifted.
HEALTHY = (
    "train(3); total = torch.ones(1, device=device); dist.all_reduce(total); "
    "assert total == world_size"
)
RECEIVE = "dist.recv(torch.ones(1, device=device), (rank + 1) % world_size)"
FAIL_AT = "whole_steps.fault({place!r}, 2, [{victim}], whole_steps.fail)"
# name: (weight, body, the errors that it may end with, what strikes it at a random moment)
CELLS = {
    "healthy": (30, HEALTHY, {None}, None),
    "slow rank": (5, f"time.sleep(0.8 * (rank == {{victim}})); {HEALTHY}", {None}, None),
    "error": (4, "train(2); 1 / (rank - {victim}); train(2)", {"RankError"}, None),
    "error in a step": (6, f"train(9, {FAIL_AT})", {"RankError"}, None),
    "uneven batches": (6, "train(2 + (rank == {victim}))", {"HangError"}, None),
    "absent rank": (5, "rank == {victim} or dist.barrier()", {"HangError"}, None),
    "receive cycle": (4, RECEIVE, {"HangError"}, None),
    "interrupted training": (12, "train(10**9)", {"KeyboardInterrupt"}, "interrupt"),
    "interrupted transfer": (14, "cargo += 1", {None, "KeyboardInterrupt"}, "interrupt"),
    "interrupted start": (1, "train(10**9)", {"KeyboardInterrupt"}, "interrupt"),
    "killed in training": (1, "train(10**9)", {"RankError"}, "kill"),
    "killed in transfer": (2, "cargo += 1", {None, "RankError"}, "kill"),
    "killed at start": (1, "train(1)", {None, "RankError", "PreflightError"}, "kill"),
    "crash": (1, "rank == {victim} and os.abort(); dist.barrier()", {"RankError"}, None),
}
FAULTS = ("hang", "orphan", "false alarm", "missed fault", "lost variable", "unlike the twin")
PIDS = "[s.pid for s in nb_ddp.jupyter.current.session().pool.statuses]"


class Soak:
    def __init__(self, notebook, ranks, seed, gpus):
        self.nb, self.ranks, self.rng = notebook, ranks, random.Random(seed)
        self.magic = f"%%ddp --{'gpus' if gpus else 'cpus'} {ranks}"
        self.steps = 0
        self.faults = []
        self.kinds = collections.Counter()
        self.seen = set()
        self.pids = []
        self.kernel_use = []
        self.rank_use = collections.defaultdict(list)

    def run(self, cells):
        self.nb.run(f"import sys; sys.path.insert(0, {TESTS!r})")
        self.nb.run(SETUP)
        self.healthy_cell("the first cell")
        for number in range(cells):
            (kind,) = self.rng.choices(list(CELLS), [each[0] for each in CELLS.values()])
            self.kinds[kind] += 1
            self.nb.run(f"diary.append({number})" + "; cargo += 1" * ("transfer" in kind))
            self.faulty_cell(kind, f"cell {number} ({kind})")
            self.healthy_cell(f"after cell {number} ({kind})")
            if not self.nb.value(
                f"diary == list(range({number + 1})) and originals == [model, opt]"
            ):
                self.faults.append(("lost variable", f"cell {number} ({kind})"))
            # A pool has a reaper, an agent and its ranks. Those of earlier pools must be gone.
            ours = set(self.nb.descendants())
            current = {process for process in ours if process.pid in self.pids}
            current |= {parent for rank in current for parent in rank.parents()} & ours
            for orphan in survivors(self.seen - current, within=5):
                self.faults.append(("orphan", f"pid {orphan.pid} after cell {number} ({kind})"))
            self.seen = current
            self.kernel_use.append(use(self.nb.process))
            for process in current:
                if process.pid == self.pids[0]:
                    self.rank_use[process.pid].append(use(process))

    def faulty_cell(self, kind, label):
        _, body, endings, strike = CELLS[kind]
        victim = self.rng.randrange(self.ranks)
        fresh = " --fresh" * ("start" in kind)
        place = self.rng.choice(["forward", "backward", "update", "schedule"])
        cell = self.nb.start(f"{self.magic}{fresh}\n{body.format(victim=victim, place=place)}")
        if strike:
            self.nb.wait_until_busy(cell)
            time.sleep(self.rng.uniform(0.01, 0.4))
            self.seen.update(self.nb.descendants())
            if strike == "interrupt":
                self.nb.interrupt()
            else:
                # The newest process is a rank, or at the very start one of its ancestors.
                with contextlib.suppress(psutil.Error, IndexError):
                    newest = sorted(self.nb.descendants(), key=lambda each: each.create_time())
                    ranks = [each for each in newest if each.pid == self.pids[victim]]
                    (newest if fresh else ranks)[-1].kill()
                time.sleep(0.5)  # if the cell was over, the next must not begin beside a dying rank
        self.check(cell, endings, label)

    def healthy_cell(self, label):
        self.seen.update(self.nb.descendants())
        cell = self.nb.start(f"{self.magic}\n{HEALTHY}")
        self.check(cell, {None}, label)
        if self.pids != (pids := self.nb.value(PIDS)):
            self.nb.run("%%ddp\ncargo += 1")  # so that its first arrival is not taken for growth
        self.pids = pids

    def check(self, cell, endings, label):
        try:
            self.nb.wait(cell, deadline=90)
        except AssertionError:
            self.faults.append(("hang", f"{label}: {cell.text}"))
            raise
        warnings = [each for each in cell.warnings if "A new pool is starting" not in each]
        if cell.error not in endings or warnings:
            kind = "false alarm" if cell.error or warnings else "missed fault"
            self.faults.append((kind, f"{label}: {cell.text}{cell.traceback}"))
        if (comparison := self.nb.attempt("equals_twin()")).error:
            story = f"{label}: {cell.text}{cell.traceback}{comparison.traceback[-600:]}"
            self.faults.append(("unlike the twin", story))
        self.steps = self.nb.value("sched.last_epoch")

    def growth(self):
        """Descriptors and MiB: the least in the last quarter, less the least in the second."""
        longest = max(self.rank_use.values(), key=len)
        found = {}
        for name, series in (("kernel", self.kernel_use), ("rank 0", longest)):
            quarter = max(1, len(series) // 4)
            early, late = series[quarter : 2 * quarter] or series, series[-quarter:]
            grown = [
                min(b) - min(a)
                for a, b in zip(zip(*early, strict=True), zip(*late, strict=True), strict=True)
            ]
            found[f"{name}, over {len(series)} rounds"] = grown
        return found


def use(process):
    return process.num_fds(), process.memory_full_info().uss >> 20


def soak(ranks, cells, seed, gpus=False):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Notebook(Path(folder))) as nb:
        result = Soak(nb, ranks, seed, gpus)
        try:
            result.run(cells)
        except AssertionError as error:
            result.faults.append(("stopped early", str(error)))
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=250, help="for each size of pool")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--gpus", action="store_true", help="one for each rank")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    failed = False
    for ranks in arguments.ranks:
        result = soak(ranks, arguments.cells, arguments.seed + ranks, arguments.gpus)
        print(f"{ranks} ranks, {result.kinds.total()} cells: {dict(result.kinds)}")
        print(f"  optimizer steps: {result.steps}")
        counts = collections.Counter(kind for kind, _ in result.faults)
        for kind in FAULTS:
            print(f"  {kind}: {counts[kind]}")
        for name, (descriptors, memory) in result.growth().items():
            print(f"  growth of {name}: {descriptors:+} descriptors, {memory:+} MiB")
        for kind, story in result.faults:
            print(f"{kind.upper()} {story}")
        sys.stdout.flush()
        failed = failed or bool(result.faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
