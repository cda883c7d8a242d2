"""The probe reads the stack of a thread that runs."""

import subprocess
import sys

WATCHED = """
import gc, threading, time
from nb_ddp.rank import stacks

class Garbage:
    def __init__(self): self.cycle = self
    def __del__(self):
        if threading.current_thread() is watcher: time.sleep(0.0002)  # as a DDP wrapper's may

def watch():
    while len(depths) < 3000 or 18 not in depths:
        Garbage()
        top = stacks.tops()[threading.main_thread().ident]
        Garbage()
        depths.append(len([stacks.variables(each) for each in stacks.outward(top)]))
        time.sleep(0)

def batches(depth):
    time.sleep(0)
    yield depth and next(batches(depth - 1))

depths, watcher = [], threading.Thread(target=watch)
gc.set_threshold(5)
watcher.start()
while watcher.is_alive(): next(batches(16))
print(max(depths), gc.isenabled())
"""


def test_a_collection_during_a_look_crashes_nothing():
    ran = subprocess.run([sys.executable, "-c", WATCHED], capture_output=True, timeout=60)
    assert ran.returncode == 0, ran.stderr
    deepest, is_collecting = ran.stdout.split()
    assert int(deepest) >= 18 and is_collecting == b"True"
