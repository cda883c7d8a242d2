"""Kills runs at random moments and resumes them. Each must end with its undisturbed twin's weights.

.venv/bin/python benchmarks/soak_checkpoints.py [KILLS] [SEED]
scripts/simulated.sh python benchmarks/soak_checkpoints.py [KILLS] [SEED] gpu
"""

import collections
import contextlib
import itertools
import queue
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, TESTS := str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, f"{TESTS}/features/checkpoint")
import twins
from notebook_driver import Notebook, survivors
from test_frameworks import HUGGING_FACE
from test_loops import FSDP, ONE_DEVICE, WRAP

WIDE = "model.insert(1, nn.Sequential(nn.Linear(16, 1 << 14), nn.Tanh(), nn.Linear(1 << 14, 16)))"
SEEDED = "torch.manual_seed(rank); random.seed(rank); np.random.seed(rank); twins.dawdle()\n"
DDP = f"""{WRAP}loader = loader_of(data, num_workers=1)
for epoch in range(8):
    loader.sampler.set_epoch(epoch)
    for x, y in loader: losses.append(step(net, opt, x, y))
"""
KINDS = {
    "DDP": ("", WIDE, DDP),
    "FSDP2": ("", WIDE, FSDP),
    "--auto": ("--auto", WIDE, ONE_DEVICE.format(0).replace("range(4)", "range(8)")),
    "Trainer": ("", HUGGING_FACE, "trainer_of(model, 80).train();"),
}
RESULT = "twins.spelled([model, losses])"


class Soak:
    def __init__(self, folder, seed, device):
        self._folder, self._random, self._pool = folder, random.Random(seed), f"--{device}s 2"
        self._places = folder / "runs/checkpoints"
        self.counts, self.faults = collections.Counter(), []
        self._open()

    def _open(self):
        env = {"NB_DDP_RUNS": str(self._folder / "runs")}
        self.nb = Notebook(self._folder, env=env, prelude=twins.PRELUDE)

    def _begin(self, kind, is_resumed):
        flags, before, source = KINDS[kind]
        self.nb.run("%ddp stop --discard" * self._is_disturbed)
        twins.begin(self.nb, before, self._folder / "work", seed=int(is_resumed))
        (started := self._folder / "work/started").unlink(missing_ok=True)
        text = "%ddp resume" if is_resumed else f"%%ddp {flags} {self._pool}\n{SEEDED}{source}"
        return self.nb.start(text), started

    def undisturbed(self, kind):
        self._is_disturbed = False
        cell = self.nb.wait(self._begin(kind, False)[0])
        assert cell.error is None, cell.traceback
        return self.nb.value(RESULT)

    def _kill(self):
        choices = {
            "everything": [self.nb.process, *self.nb.descendants()],
            "the pool": self.nb.pool_processes(),
            "one process": self._random.sample(self.nb.pool_processes(), 1),
        }
        (victims,) = self._random.choices([*choices], [1, 3, 1])
        for each in choices[victims]:
            with contextlib.suppress(psutil.Error):
                each.kill()
        assert not survivors(choices[victims], within=10)
        names = {it.name.partition(".")[0] for it in self._places.glob("*/save-*")}
        is_saving = len(names) > 1 or any(self._places.glob("*/blobs/draft-*"))
        self.counts.update(["kills", f"of {victims}", *["during a save"] * is_saving])
        self._is_disturbed = True
        return victims == "everything"

    def run(self, kind, expected):
        """One run, killed until it gets to its end. Each life may be longer than the last."""
        for life in itertools.count():
            cell, started = self._begin(kind, is_resumed := any(self._places.glob("*/latest")))
            end = time.monotonic() + 60
            while not started.exists() and time.monotonic() < end:
                time.sleep(0.01)
            end = time.monotonic() + self._random.uniform(0, 1.2 + 0.4 * life)
            while time.monotonic() < end and not self._has_ended(cell):
                time.sleep(0.01)
            if self._has_ended(cell):
                break
            self.counts[kind] += 1
            if self._kill():
                self.nb.close(), self._open()
            elif self.nb.wait(cell).error != "RankError" or "StateError" in cell.traceback:
                break
        self.counts["resumed to the end"] += is_resumed
        if cell.error or self.nb.value(RESULT) != expected:
            self.faults.append(f"{kind}: {cell.traceback or 'other weights'}")
        self.nb.run("[it.delete() for it in twins.checkpoints()];")

    def _has_ended(self, cell):
        with contextlib.suppress(queue.Empty):
            while not cell.is_done:
                self.nb._take(cell, self.nb.client.get_iopub_msg(timeout=0))
        return cell.is_done


def soak(kills=200, seed=0, device="cpu"):
    with tempfile.TemporaryDirectory() as folder:
        test = Soak(Path(folder), seed, device)
        try:
            expected = {kind: test.undisturbed(kind) for kind in KINDS}
            while test.counts["kills"] < kills:
                kind = min(KINDS, key=test.counts.__getitem__)
                test.run(kind, expected[kind])
                print(dict(test.counts), *test.faults, file=sys.stderr)
        finally:
            test.nb.close()
    return test


if __name__ == "__main__":
    result = soak(*map(int, sys.argv[1:3]), *sys.argv[3:])
    print(dict(result.counts), *result.faults, f"{len(result.faults)} faults", sep="\n")
    sys.exit(bool(result.faults))
