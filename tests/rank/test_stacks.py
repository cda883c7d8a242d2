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
    time.sleep(0.001 if depth == 0 and len(depths) >= 3000 else 0)  # so that the watcher gets to 18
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


LENDING = """
import itertools, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from nb_ddp.rank import stacks

stacks.accept_frames()
side, freed_in = ThreadPoolExecutor(1), []

def look(): stacks.of_main_thread()

class Local:
    def __del__(self): freed_in.append(threading.current_thread().name)
"""
SLOW_FINALIZER = """
class Slow(Local):
    def __del__(self):
        side.submit(look).result(); side.submit(stacks.give_back).result()
        super().__del__()

def work(kept): side.submit(look).result()

sys.setprofile(slice)  # any C function of three arguments; inside a Python one, nothing is traced
work(Slow())
side.submit(stacks.give_back).result()
print(*freed_in)
"""
AT_EVERY_INSTRUCTION = """
go_on, has_run = threading.Semaphore(0), threading.Semaphore(0)
blocked = threading.Lock(); blocked.acquire()

def work(kept):
    blocked.acquire(); has_run.release(); go_on.acquire()

def give_back_twice(moment):
    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if next(count) == moment: blocked.release(); has_run.acquire()
        return trace

    count = itertools.count()
    time.sleep(0.01); look(); stacks.give_back(); look()
    sys.settrace(trace); stacks.give_back(); sys.settrace(None)
    if is_past_the_end := next(count) <= moment: blocked.release(); has_run.acquire()
    go_on.release()
    return is_past_the_end

for moment in itertools.count():
    done = side.submit(give_back_twice, moment)
    work(Local())
    if done.result(): break
print(moment > 20, moment + 1 - len(freed_in), *set(freed_in))
"""


def printed_by(program):
    ran = subprocess.run([sys.executable, "-c", LENDING + program], capture_output=True, timeout=30)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.decode().strip()


def test_a_look_during_a_finalizer_does_not_hang_a_thread_with_a_profile_function():
    assert printed_by(SLOW_FINALIZER) == "MainThread"


def test_no_frame_is_kept_whenever_the_main_thread_runs_as_they_are_given_back():
    assert printed_by(AT_EVERY_INSTRUCTION) == "True 0 MainThread"
