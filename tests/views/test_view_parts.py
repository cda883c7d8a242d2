"""The parts of the views that need no kernel."""

import json
import os
import subprocess
import sys
import types

import pynvml
import pytest

from nb_ddp.compat.accelerators.base import Card, Gpu
from nb_ddp.model.lines import Lines
from nb_ddp.model.protocol import Display
from nb_ddp.output.record import MOST_RICH_OUTPUTS, Output, RankStatus, RunRecord
from nb_ddp.pool.local import usage
from nb_ddp.views import plain, saved

BARE = """
import sys
for name in ("IPython", "ipywidgets", "anywidget", "comm"):
    open(f"{sys.argv[1]}/{name}.py", "w").write("raise ImportError('not installed')")
sys.path.insert(0, sys.argv[1])
import nb_ddp

def work():
    display({"a": 1})
    nb_ddp.log(loss=2)
    return input("name? ")

print(nb_ddp.run(work, cpus=1), nb_ddp.history())
"""


def record_of(size):
    record = RunRecord(lines=Lines(""), selected=tuple(range(size)))
    record.ranks = [RankStatus(rank, "cpu") for rank in range(size)]
    record.outputs = [Output(rank, record.metrics) for rank in range(size)]
    return record


@pytest.mark.parametrize("size", [2, 16, 256])
@pytest.mark.parametrize("line", ["", "short", '"&<' * 300, "\x1b[31m█\x1b[32mé" * 20], ids=len)
def test_the_saved_output_is_small_for_any_text_and_any_pool(size, line):
    record = record_of(size)
    for output in record.outputs:
        output.write("".join(f"{output.rank}{line}\n" for _ in range(4000 // size)).encode())
    bundle = saved.bundle(record)
    assert "not shown" in bundle["text/html"]
    assert len(json.dumps([each.splitlines() for each in bundle.values()], indent=8)) < 1_000_000


def test_old_displays_are_dropped_and_counted():
    record = record_of(1)
    for number in range(MOST_RICH_OUTPUTS + 3):
        record.outputs[0].show(Display({"text/html": f"<i>{number}</i>"}, {}))
    html = saved.bundle(record)["text/html"]
    assert "3 displays not shown" in html and "<i>2</i>" not in html and "<i>3</i>" in html


def test_plain_text_shows_a_slow_bar_now_and_then(monkeypatch, capsys):
    record = record_of(1)
    view = plain.PlainView(record)
    record.outputs[0].write(b"start\n\r10%")
    view.draw()
    monkeypatch.setattr(plain, "_SIGN_OF_LIFE_EVERY", -1)
    record.outputs[0].write(b"\r20%")
    view.draw()
    view.draw()
    record.outputs[0].write(b"\r100%\n")
    view.close()
    assert capsys.readouterr().out == "[rank 0] start\n[rank 0] 20%\n[rank 0] 100%\n"


def test_a_card_without_utilisation_still_shows_its_memory(monkeypatch):
    def unsupported(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    memory = types.SimpleNamespace(used=1, total=4)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card, version: memory)
    gpu = Gpu(0, "GPU-1", "A100", (8, 0), Card(0, "GPU-1", "A100"))
    sample = usage.Meter(os.getpid(), gpu).sample()
    assert sample.keys() == {"cpu", "ram", "gpuUsed", "gpuTotal"} and sample["gpuTotal"] == 4


@pytest.mark.slow
def test_a_script_needs_none_of_jupyter(tmp_path):
    command = [sys.executable, "-c", BARE, tmp_path]
    done = subprocess.run(command, input="Ada\n", capture_output=True, text=True, timeout=120)
    assert [line for line in done.stdout.splitlines() if "starting" not in line] == [
        "[rank 0] {'a': 1}",
        "[rank 0] name? [ddp] logged: loss 2",
        "['Ada'] [{'step': 0, 'rank': 0, 'loss': 2.0}]",
    ], done.stderr
