"""A notebook with GPU ranks. The tests marked `any_pool` in other files run with these."""

import json
import re
from pathlib import Path

import pytest
from notebook_driver import survivors
from simulator import faults

pytestmark = pytest.mark.gpu_pool
QUICKSTART = Path(__file__).parents[2] / "examples/quickstart.ipynb"
DEAF = """
%%ddp
import signal
for s in (signal.SIGINT, signal.SIGTERM): signal.signal(s, signal.SIG_IGN)
dist.barrier(); print("deaf")
time.sleep(600)
"""


@pytest.mark.own_cards
def test_the_quickstart_learns_and_cuda_never_starts_in_the_kernel(new_notebook, ranks):
    nb = new_notebook()  # other tests' ordinary cells start the driver in the shared one
    nb.clear(with_prelude=False)
    cells = json.loads(QUICKSTART.read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    *_, training, _ = (nb.run(source.replace("--gpus 2", ranks.flag)) for source in sources)
    assert training.warnings == [] and nb.value("accuracy") > 0.95
    places = nb.on_ranks("torch.distributed.get_backend(), str(model.head.weight.device)")
    assert places == [("nccl", f"cuda:{rank}") for rank in range(ranks.count)]
    assert not nb.value("torch.cuda.is_initialized()")
    # The driver's own word, which also covers what goes round torch: 3 is "not initialized".
    nb.run("import ctypes; count = ctypes.byref(ctypes.c_int())")
    assert nb.value("ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(count)") == 3


def test_an_unused_layer_is_named(nb):
    source = """
        %%ddp
        net = nn.Linear(2, 1); net.spare = nn.Linear(2, 2); m = DDP(net.to(device))
        for _ in range(2): m(torch.ones(1, 2, device=device)).sum().backward()
        """
    shown = nb.fails(source, "RankError").traceback
    for words in "spare.weight", "requires_grad_(False)", "find_unused_parameters=True":
        assert words in shown


def test_a_model_without_ddp_drifts(nb):
    nb.run("net = nn.Linear(1, 1)")
    source = """
        %%ddp
        opt = torch.optim.SGD(net.to(device).parameters(), 0.1)
        net(torch.full((1, 1), rank + 1.0, device=device)).sum().backward(); opt.step()
        """
    (warning,) = nb.run(source).warnings
    assert warning.startswith("`net` has drifted apart")


@pytest.mark.slow_on_gpus
def test_ranks_deaf_to_an_interrupt_are_killed(nb, ranks):
    nb.run("%config DDP.kill_after = 1")
    cell = nb.wait(nb.start(DEAF), until="deaf")
    processes = nb.pool_processes()
    nb.interrupt()
    assert "had to be killed" in nb.wait(cell).traceback
    assert survivors(processes, within=10) == []
    assert nb.on_ranks("rank") == list(range(ranks.count))


@pytest.mark.slow_on_gpus
@pytest.mark.own_cards
def test_masked_gpus_and_a_restart_of_the_kernel(new_notebook):
    nb = new_notebook(env={"CUDA_VISIBLE_DEVICES": "1,2"})
    cell = nb.run("%%ddp --gpus 2\nstray = torch.ones(1 << 20, device='cuda:0')")
    warnings = " ".join(cell.warnings)
    assert 'hard-coded "cuda:0"' in warnings and "Rank 1 holds" in warnings

    # The physical numbers in the view are those of the cards that the ranks are really on.
    uuids = nb.on_ranks("f'GPU-{torch.cuda.get_device_properties(device).uuid}'")
    nb.run("import pynvml; pynvml.nvmlInit()")
    number = "pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID({!r}))"
    physical = [nb.value(number.format(uuid)) for uuid in uuids]
    shown = re.findall(r"cuda:(\d) \(GPU (\d), physical (\d)", nb.run("%ddp status").text)
    assert shown == [(str(i), str(i), str(card)) for i, card in enumerate(physical)]
    assert len(set(physical)) == 2
    assert uuids == nb.value("[f'GPU-{torch.cuda.get_device_properties(i).uuid}' for i in (0, 1)]")

    nb.wait(nb.start(DEAF), until="deaf")
    processes = nb.descendants()
    nb.manager.shutdown_wait_time = 1
    nb.manager.shutdown_kernel(restart=True)
    assert survivors(processes, within=10) == []


def test_a_full_gpu_names_the_kernel_and_a_variable(new_notebook):
    nb = new_notebook()
    nb.run("held = torch.empty(1 << 28, device='cuda:0')")
    nb.run("%%ddp --devices 0 --no-out\nkept = {'outputs': [torch.ones(1 << 22, device=device)]}")
    words = nb.fails("%%ddp\ntorch.empty(1 << 40, device=device)", "RankError").traceback
    assert re.search(r"16\.0 MiB  `kept`\n.*1\.\d GiB  the notebook's kernel", words, re.S), words


@pytest.mark.skipif(not faults.is_simulated(), reason="only a simulator can change its mode")
def test_cards_that_admit_one_process(new_notebook):
    nb = new_notebook(env=faults.EXCLUSIVE_PROCESS | {"SIMULATED_GPUS": "3"})
    mode = "admits one process (exclusive-process mode)"
    assert (
        f"{mode}, so 2 ranks"
        in nb.fails("%%ddp --devices 0 --gpus 2 --share-gpu\npass", "PreflightError").traceback
    )
    nb.run("%%ddp --gpus 3\npass")
    assert mode in nb.fails("%%ddp\ntorch.ones(1, device='cuda:0')", "RankError").traceback
    nb.run("%%ddp --auto\ntorch.ones(1, device='cuda:0'), torch.cuda.mem_get_info(0)")
    assert "%ddp stop" in nb.attempt("torch.ones(1, device='cuda:1')").text
    nb.run("%ddp stop")
    nb.run("held = torch.ones(1, device='cuda:1')")
    refusal = nb.fails("%%ddp --gpus 3\npass", "PreflightError").traceback
    assert f"GPU 1 {mode}, and this kernel has it" in refusal
    assert mode in nb.run("%ddp doctor").text
    assert nb.run("%%ddp --gpus 2\nheld.item()").result == "1.0"
