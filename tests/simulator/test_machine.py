"""The simulator behaves as CUDA and NCCL do. Nothing here uses nb_ddp."""

import concurrent.futures
import contextlib
import copy
import ctypes
import multiprocessing
import os
import threading
import time
import traceback
from multiprocessing import forkserver, resource_tracker

import pynvml
import pytest
import torch
import torch.distributed as dist
from torch import nn

from simulator import faults

MiB = 1 << 20
FOR_EVER = 10**12  # cycles
LOADED = {"CUDA_MODULE_LOADING": "EAGER"}
PROCESSES = multiprocessing.get_context("forkserver")


@pytest.fixture(scope="module", autouse=True)
def forks_with_torch_imported():
    PROCESSES.set_forkserver_preload(["torch._dynamo", "pytest"])
    yield
    forkserver._forkserver._stop()
    resource_tracker._resource_tracker._stop()


def in_processes(count=1, **variables):
    """Runs the test's body in new processes, each given its rank if there are several."""

    def decorate(body):
        def test():
            environment = faults.new_machine() | variables
            links = [PROCESSES.Pipe() for _ in range(count)]
            ranks = [
                PROCESSES.Process(
                    target=rank_main, args=(body.__name__, r, count, environment, end)
                )
                for r, (_, end) in enumerate(links)
            ]
            try:
                for process, (_, end) in zip(ranks, links, strict=True):
                    process.start()
                    end.close()
                waiting = [link for link, _ in links]
                while waiting:
                    ready = multiprocessing.connection.wait(waiting, 90)
                    assert ready, "a process hangs"
                    waiting.remove(ready[0])
                    if failure := ready[0].recv():
                        pytest.fail(failure, pytrace=False)
            finally:
                for process in ranks:
                    process.kill()
                    process.join()

        test.body = body
        return test

    return decorate


def rank_main(name, rank, count, environment, link):
    quiet = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
    os.environ.update(quiet | environment, RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    try:
        globals()[name].body(*[rank] * (count > 1))
        link.send(None)
    except BaseException:
        link.send(traceback.format_exc())
    link.poll(None)


def join_nccl(device=None, **options):
    torch.cuda.set_device(int(os.environ["RANK"]) if device is None else device)
    dist.init_process_group(
        "nccl",
        f"file://{os.environ['SIMULATED_MACHINE']}/store",
        **options,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def abort(group):
    group._get_backend(torch.device("cuda")).abort()


def meet(name):
    """A barrier on the hosts."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


def in_thread(function, *args):
    device = torch.cuda.current_device()
    threads = concurrent.futures.ThreadPoolExecutor(1, "", torch.cuda.set_device, (device,))
    return threads.submit(function, *args)


def blocks(future):
    return not concurrent.futures.wait([future], timeout=0.5).done


def stays_busy():
    time.sleep(0.5)
    return not torch.cuda.current_stream().query()


@contextlib.contextmanager
def stream_held():
    """The default stream runs nothing until the block ends."""
    release = threading.Event()
    hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: release.wait())
    assert ctypes.CDLL("libcudart.so").cudaLaunchHostFunc(None, hold, None) == 0
    yield
    release.set()
    torch.cuda.synchronize()


def nvml_card(index):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(index)


def holders(index):
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(nvml_card(index))
    return {each.pid: each.usedGpuMemory for each in running}


def in_fork(function):
    """Returns the pid of a child that has called the function, and what that gave."""
    ours, theirs = multiprocessing.Pipe()
    if not (pid := os.fork()):
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(str(error))
        os._exit(0)
    os.waitpid(pid, 0)
    return pid, ours.recv()


@in_processes()
def test_training_gives_the_cpus_numbers():
    torch.manual_seed(0)
    start = nn.Sequential(
        nn.Embedding(9, 8),
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
        nn.RMSNorm(8),
        nn.Conv1d(4, 4, 3, groups=2, bias=False),
        nn.BatchNorm1d(4),
        nn.MaxPool1d(2),
        nn.Flatten(),
    )
    x, y = torch.randint(9, (16, 4)), torch.randint(12, (16,))
    for options in {"foreach": True}, {"fused": True}:
        losses = []
        for device in "cpu", "cuda":
            model = copy.deepcopy(start).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01, **options)
            for _ in range(5):
                optimizer.zero_grad()
                losses.append(nn.functional.cross_entropy(model(x.to(device)), y.to(device)))
                losses[-1].backward()
                optimizer.step()
        losses = [loss.item() for loss in losses]
        assert losses[5:] == pytest.approx(losses[:5], rel=1e-4) and losses[4] < losses[0]


@in_processes()
def test_mistakes_raise_on_the_host():
    x = torch.arange(4, device="cuda")
    assert x[x % 2 == 1].tolist() == [1, 3]
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x[:3]
    with pytest.raises(RuntimeError, match="The GPU simulator does not have cudnn"):
        nn.LSTM(2, 2).cuda()
    assert x.to("cuda:1").sum().item() == 6


@in_processes()
def test_random_numbers_come_from_the_cuda_generator_alone():
    def draw():
        return nn.functional.dropout(torch.randn(64, device="cuda")).tolist()

    torch.manual_seed(1)
    on_cpu, first, second = torch.get_rng_state(), draw(), draw()
    assert torch.equal(on_cpu, torch.get_rng_state())
    torch.cuda.manual_seed(1)
    assert draw() == first != second and 0 in first


@in_processes(**LOADED)
def test_the_host_runs_ahead_and_other_streams_go_on():
    x, pinned = torch.zeros(1, device="cuda"), torch.zeros(1).pin_memory()
    assert x.item() == 0
    with stream_held():
        pinned.copy_(x.add_(1), non_blocking=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert x.cpu().item() == pinned.item() == 0
        read = in_thread(x.item)
        assert blocks(read)
    assert read.result() == pinned.item() == 1


@in_processes()
def test_a_first_launch_waits_for_the_gpu_and_locks_out_other_threads():
    x, side = torch.ones(1, device="cuda").add_(1), torch.cuda.Stream()
    passed, runtime = side.record_event(), ctypes.CDLL("libcudart.so")

    def copy_aside():
        with torch.cuda.stream(side):
            return x.cpu()

    torch.cuda.synchronize()
    with stream_held():
        assert not blocks(in_thread(x.add_, 1)) and not blocks(in_thread(copy_aside))
        assert blocks(first := in_thread(x.mul_, 2))
        assert blocks(in_thread(copy_aside))
        assert blocks(in_thread(runtime.cudaEventQuery, ctypes.c_void_p(passed.cuda_event)))
    assert first.result().item() == 6


@in_processes(**faults.EXCLUSIVE_PROCESS, CUDA_DEVICE_ORDER="PCI_BUS_ID")
def test_an_exclusive_card_admits_one_process():
    os.environ.update(faults.slow_release(600))
    assert in_fork(lambda: torch.ones(1, device="cuda").item())[1] == 1
    assert "busy or unavailable" in in_fork(lambda: torch.ones(1, device="cuda"))[1]
    assert torch.ones(1, device="cuda:1").item() == 1
    assert pynvml.nvmlDeviceGetComputeMode(nvml_card(0)) == 3


def misuse_nccl(fault):
    """Rank 0 of 2, whose peer never comes."""
    nccl, communicator = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()

    class Id(ctypes.Structure):
        _fields_ = (("name", ctypes.c_char * 128),)

    size = 2 if fault == "a thread inside" else 1
    join = threading.Thread(
        target=nccl.ncclCommInitRank, args=(ctypes.byref(communicator), size, Id(b"nccl-test"), 0)
    )
    join.start()
    join.join(0.5)
    nccl.ncclCommAbort(communicator)
    if fault == "a later use":
        nccl.ncclCommCount(communicator, ctypes.byref(ctypes.c_int()))


@pytest.mark.parametrize(
    ("fault", "status"), [("none", 0), ("a thread inside", -6), ("a later use", -6)]
)
def test_an_abort_frees_the_communicator(fault, status):
    process = PROCESSES.Process(target=misuse_nccl, args=(fault,))
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == status


@in_processes(**LOADED)
def test_a_full_queue_blocks_the_host():
    x, launched = torch.zeros(1, device="cuda"), []
    with stream_held():
        loop = in_thread(lambda: [launched.append(x.add_(1)) for _ in range(2000)])
        while len(launched) < 1000:
            time.sleep(0.01)
        assert blocks(loop) and len(launched) <= 1024
    loop.result()
    assert x.item() == 2000


@in_processes()
def test_a_graph_replays_and_a_synchronisation_spoils_a_capture():
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noise = torch.rand_like(x.add_(1))
    drawn = {(graph.replay(), noise.item()) for _ in range(3)}
    assert x.item() == len(drawn) == 3
    spoiled = pytest.raises(RuntimeError, match="previous error during capture")
    with spoiled, torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.item()


@in_processes(SIMULATED_GPUS="4")
def test_which_cards_a_process_sees():
    def seen(**variables):
        def look():
            os.environ.update(variables)
            count = torch._C._cuda_getDeviceCount()
            return [
                uuids.index(f"GPU-{torch.cuda.get_device_properties(i).uuid}") for i in range(count)
            ]

        return in_fork(look)[1]

    uuids = [pynvml.nvmlDeviceGetUUID(nvml_card(index)) for index in range(4)]
    assert seen() == [3, 2, 1, 0]
    assert seen(CUDA_VISIBLE_DEVICES="1,0,-1,2") == [2, 3]
    assert seen(CUDA_VISIBLE_DEVICES="1,0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [1, 0]
    assert seen(CUDA_VISIBLE_DEVICES=f"{uuids[2]},{uuids[0][:8]}") == [2, 0]
    assert seen(CUDA_VISIBLE_DEVICES="") == []
    torch.cuda.init()
    assert in_fork(lambda: ctypes.CDLL("libcudart.so").cudaSetDevice(0))[1] == 3


@in_processes(SIMULATED_GPU_MEMORY=str(100 * MiB), CUDA_DEVICE_ORDER="PCI_BUS_ID")
def test_processes_share_a_cards_memory_and_it_runs_out():
    def take(mebibytes):
        return torch.empty(mebibytes * MiB, dtype=torch.uint8, device="cuda")

    os.environ.update(faults.slow_release(600))
    dead, _ = in_fork(lambda: take(60).numel())
    assert holders(0)[dead] >= 60 * MiB and holders(1) == {}
    with pytest.raises(torch.OutOfMemoryError):
        take(60)
    os.environ.update(faults.slow_release(0))
    give_back = faults.fill_memory(leave=30 * MiB)
    with pytest.raises(torch.OutOfMemoryError):
        take(60)
    give_back()
    take(60)
    assert list(holders(0)) == [os.getpid()]


@in_processes(**LOADED)
def test_a_bad_index_is_a_late_and_sticky_assert():
    table, index = nn.Embedding(2, 2).cuda(), torch.tensor([5]).cuda()
    with pytest.raises(RuntimeError, match="device-side assert triggered"), stream_held():
        shape = table(index).shape
    assert shape == (1, 2)
    with pytest.raises(RuntimeError, match="device-side assert triggered"):
        index + 1


@in_processes(CUDA_DEVICE_ORDER="PCI_BUS_ID")
def test_a_card_falls_off_the_bus():
    card = nvml_card(0)
    torch.cuda._sleep(FOR_EVER)
    faults.fall_off_the_bus()
    with pytest.raises(RuntimeError, match="unspecified launch failure"):
        torch.cuda.synchronize()
    with pytest.raises(pynvml.NVMLError_GpuIsLost):
        pynvml.nvmlDeviceGetMemoryInfo(card)
    assert holders(1) == {}


def check_collectives(rank, is_blocking=True):
    long = torch.arange(100_000.0, device="cuda")  # more than is sent at once
    own, everyone = long + rank, torch.cat([long, long + 1, long + 2])
    for dtype in torch.float32, torch.bfloat16, torch.float16, torch.int64:
        for how, expected in ("SUM", 9), ("PRODUCT", 24), ("MAX", 4), ("MIN", 2), ("AVG", 3):
            x = torch.full((2,), rank + 2, dtype=dtype, device="cuda")
            dist.all_reduce(x, getattr(dist.ReduceOp, how))
            assert x.tolist() == [expected] * 2
    dist.broadcast(x := own.clone(), 2)
    assert x.equal(long + 2)
    dist.reduce(x := own.clone(), 1)
    assert x.equal(3 * long + 3 if rank == 1 else own)
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(3)], own)
    assert torch.cat(parts).equal(everyone)
    dist.reduce_scatter(x, parts)
    assert x.equal(3 * own)
    if is_blocking:  # torch's all2all_single_equal_split takes ncclInProgress for an error
        dist.all_to_all_single(x := torch.empty_like(everyone), own.repeat(3))
        assert x.equal(everyone)
    dist.gather(-own, parts if rank == 0 else None)
    assert rank or torch.cat(parts).equal(-everyone)
    x, before, after = torch.empty_like(own), (rank - 1) % 3, (rank + 1) % 3
    ring = [dist.P2POp(dist.isend, own, after), dist.P2POp(dist.irecv, x, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert x.equal(long + before)
    pair = dist.split_group(split_ranks=[[0, 2]])
    if rank != 1:
        dist.all_reduce(own, group=pair)
        assert own.equal(2 * long + 2)
    meet("ended")  # rank 1 gets here while the pair may still be joining
    dist.destroy_process_group()
    assert not [name for name in os.listdir(os.environ["SIMULATED_MACHINE"]) if "nccl" in name]


@in_processes(3)
def test_collectives(rank):
    join_nccl(device_id=torch.device("cuda", rank))
    check_collectives(rank)


@in_processes(3, TORCH_NCCL_USE_COMM_NONBLOCKING="1")
def test_collectives_of_a_non_blocking_communicator(rank):
    join_nccl(device_id=torch.device("cuda", rank))
    check_collectives(rank, is_blocking=False)


@in_processes(8, SIMULATED_GPUS="8")
def test_eight_cards(rank):
    join_nccl()
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda())
    model(torch.full((1, 1), float(rank), device="cuda")).backward()
    assert model.module.weight.grad.item() == 3.5
    dist.all_gather_object(uuids := [None] * 8, str(torch.cuda.get_device_properties().uuid))
    assert len(set(uuids)) == torch.cuda.device_count() == 8
    meet("done")


@in_processes(2)
def test_the_first_collective_blocks_the_host(rank):
    join_nccl(device_id=torch.device("cuda", rank))
    x = torch.ones(1, device="cuda")
    if rank == 0:
        first = in_thread(dist.all_reduce, x)
        assert blocks(first)
    meet("blocked")
    dist.all_reduce(x) if rank else first.result()
    assert x.item() == 2


@in_processes(2, **LOADED)
def test_an_abort_lets_later_kernels_run_on_garbage(rank):
    join_nccl()
    dist.barrier()
    x = torch.ones(1 + rank, device="cuda")
    dist.all_reduce(x)
    x.mul_(10)
    assert stays_busy()
    abort(dist.group.WORLD)
    garbage = torch.tensor(0x3F3F3F3F, dtype=torch.int32).view(torch.float32)
    assert x[0].item() == (10 * garbage).item()


@pytest.mark.before_torch_2_15
@in_processes(2, **LOADED)
def test_an_abort_waits_for_other_groups_kernels(rank):
    join_nccl()
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    if rank == 0:
        for group in groups:
            dist.all_reduce(torch.ones(1, device="cuda"), group=group, async_op=True)
        first = in_thread(abort, groups[0])
        assert blocks(first)
        abort(groups[1])
        first.result()


@in_processes(2)
def test_a_graph_replays_collectives_and_holds_up_an_abort(rank):
    join_nccl()
    dist.barrier()
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x, async_op=True).wait()
    for _ in range(3):
        graph.replay()
    assert x.item() == 8
    aborting = in_thread(abort, dist.group.WORLD)
    assert blocks(aborting)
    graph.reset()
    aborting.result()


@pytest.mark.before_torch_2_15
@in_processes(2)
def test_two_ranks_on_one_card_are_refused(rank):
    join_nccl(device=0)
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
        dist.all_reduce(torch.ones(1, device="cuda"))


@pytest.mark.before_torch_2_15
@in_processes(2, **LOADED)
def test_a_network_error_is_reported_by_the_work(rank):
    join_nccl()
    dist.barrier()
    if rank == 0:
        torch.cuda._sleep(FOR_EVER)
        work = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        assert not work.is_completed()
        faults.network_error()
        assert work.is_completed() and not torch.cuda.current_stream().query()


@in_processes(2, **faults.BROKEN_P2P)
def test_broken_p2p_stalls_the_first_all_reduce(rank):
    join_nccl()
    dist.all_reduce(torch.ones(1, device="cuda"))
    assert stays_busy()


@in_processes(2, **faults.BROKEN_P2P, NCCL_P2P_DISABLE="1")
def test_broken_p2p_can_be_avoided(rank):
    join_nccl()
    dist.all_reduce(x := torch.ones(1, device="cuda"))
    assert x.item() == 2
