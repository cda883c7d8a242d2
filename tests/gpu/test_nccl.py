"""Groups, hangs and CUDA graphs on NCCL. The functions that are not tests run on ranks."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from simulator import faults
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import nb_ddp
from nb_ddp.compat import machine
from nb_ddp.compat.private import has_torch
from nb_ddp.jupyter import current

KEPT = {}  # each rank has its own, from call to call
SLOW = 2_000_000_000  # cycles: a second or two, and many probes
# Elements: more than NCCL and its sockets buffer, so a send cannot end before its recv begins.
BIG = 1 << (22 if faults.is_simulated() else 26)

pytestmark = pytest.mark.usefixtures("two_gpus", "exclusive_cards")


def on(ranks, function, *args):
    if 1 < len(machine.snapshot().gpus) < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    return nb_ddp.run(function, *args, gpus=ranks, timeout=60)


def ones(count=4):
    return torch.ones(count, device="cuda")


def health():
    totals = [ones(1), torch.ones(1)]
    for total in totals:
        dist.all_reduce(total)
    return os.getpid(), [total.item() for total in totals]


def assert_hang(ranks, function, *phrases):
    """The error has these phrases, and the same processes then add up correctly."""
    pids = on(ranks, os.getpid)
    with pytest.raises(nb_ddp.HangError) as caught:
        on(ranks, function)
    message = " ".join(str(caught.value).split())
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    printed = b"".join(each.tail for each in current.session().last_run.outputs)
    assert b"frame #" not in printed, printed
    assert on(ranks, health) == [(pid, [ranks, ranks]) for pid in pids]


def other_group():
    if "group" not in KEPT:
        KEPT["group"] = dist.new_group()
    return KEPT["group"]


def in_own_order(*things):
    return things if dist.get_rank() == 0 else things[::-1]


def batch(*transfers):
    return dist.batch_isend_irecv([dist.P2POp(*each) for each in transfers])


def swap(count=4):
    peer, got = 1 - dist.get_rank(), ones(count)
    for work in batch((dist.isend, ones(count) * dist.get_rank(), peer), (dist.irecv, got, peer)):
        work.wait()
    return got[0].item()


def connect_both_ways():
    for sender in (0, 1):
        (dist.send if dist.get_rank() == sender else dist.recv)(ones(), 1 - dist.get_rank())


def gather_unevenly():
    parts = [ones(1 + rank) for rank in range(dist.get_world_size())]
    dist.all_gather(parts, ones(1 + dist.get_rank()) * 3)
    return parts


# Groups


def pasted_script():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    sums = []
    for group in (None, dist.new_group()):
        for value in (torch.ones(1), ones(1)):
            dist.all_reduce(value, group=group)
            sums.append(value.item())
    dist.destroy_process_group()
    return sums, dist.get_backend(), dist.get_backend(group), dist.group.WORLD.bound_device_id.index


@pytest.mark.own_cards
def test_a_group_takes_cpu_and_gpu_tensors():
    assert on(2, pasted_script) == [([2] * 4, "nccl", "nccl", rank) for rank in range(2)]


def init_with(options):
    dist.init_process_group(**options)


def split_into(parts):
    dist.split_group(split_ranks=parts)


@pytest.mark.parametrize(
    "function, argument, words",
    [
        pytest.param(
            init_with,
            {"device_id": 0},
            "device_id=0, but rank 1 is on cuda:1",
            marks=pytest.mark.own_cards,
        ),
        (init_with, {"backend": "mpi"}, "asks for the backend 'mpi'"),
        (split_into, [[0, 2]], "ranks 0 to 1"),
    ],
    ids=["device", "backend", "split"],
)
def test_what_the_pool_cannot_give_is_refused(function, argument, words):
    with pytest.raises(nb_ddp.RankError, match=words):
        on(2, function, argument)


def barrier_after_a_slow_kernel():
    torch.cuda._sleep(SLOW // 4)
    dist.barrier()
    return torch.cuda.current_stream().query()


def test_a_barrier_waits_for_the_gpu():
    assert on(2, barrier_after_a_slow_kernel) == [True, True]


# Hangs


def crossed_groups():
    for group in in_own_order(None, other_group()):
        dist.all_reduce(ones(), group=group)


def crossed_and_waited_for():
    for group in in_own_order(None, other_group()):
        dist.all_reduce(ones(), group=group, async_op=True).wait()
    ones().sum().item()


def crossed_through_an_event():
    first, second = in_own_order(None, other_group())
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        dist.all_reduce(ones(), group=first)
    torch.cuda.current_stream().wait_stream(side)
    dist.all_reduce(ones(), group=second)


def crossed_with_ddp():
    group, model = other_group(), DDP(nn.Linear(4, 1).cuda())
    loss = model(ones()).sum()
    for step in in_own_order(loss.backward, lambda: dist.all_reduce(ones(), group=group)):
        step()


def crossed_far_ahead():
    groups, value = in_own_order(None, other_group()), ones()
    for _ in range(3000):
        for group in groups:
            dist.all_reduce(value, group=group)


def never_waiting_far_ahead():
    value = ones()
    for _ in range(3000 * dist.get_rank()):
        dist.all_reduce(value, async_op=True)


def sending_far_ahead():
    connect_both_ways()
    value = ones(BIG)
    for _ in range(3000 * dist.get_rank()):
        dist.send(value, 0)


def both_send():
    connect_both_ways()
    dist.send(ones(BIG), 1 - dist.get_rank())
    dist.recv(ones(BIG), 1 - dist.get_rank())


def lone_batched_receive():
    swap()
    if dist.get_rank():
        batch((dist.irecv, ones(), 0))[0].wait()
        ones().sum().item()


def after_an_uneven_all_gather():
    gather_unevenly()
    if dist.get_rank():
        dist.all_reduce(ones())


def lone_uneven_all_gather():
    if dist.get_rank():
        gather_unevenly()


def blocked_in_item():
    if dist.get_rank():
        dist.all_reduce(value := ones())
        value.sum().item()


def blocked_in_an_event():
    if dist.get_rank():
        dist.all_reduce(ones())
        (event := torch.cuda.Event(blocking=True)).record()
        event.synchronize()


def blocked_in_a_full_queue():
    if dist.get_rank():
        dist.all_reduce(value := ones())
        for _ in range(100_000):
            value += 1


def uneven_batches():
    model = DDP(nn.Linear(4, 1).cuda())
    for _ in range(3 + 4 * dist.get_rank()):
        model(ones() * dist.get_rank()).sum().backward()


def different_collectives():
    dist.broadcast(ones(), 1) if dist.get_rank() == 0 else dist.all_reduce(ones())


def cpu_against_gpu():
    dist.all_reduce(ones() if dist.get_rank() else torch.ones(4))


def first_call_of_a_group():
    group = dist.new_group()
    if dist.get_rank():
        dist.all_reduce(ones(), group=group)


def lone_new_group():
    if dist.get_rank():
        dist.new_group(backend="cuda:nccl")


def lone_split():
    if dist.get_rank():
        dist.split_group(split_ranks=[[0], [1]])


def lone_ddp():
    if dist.get_rank():
        DDP(nn.Linear(4, 1).cuda())


def first_sends():
    dist.send(ones(), 1 - dist.get_rank(), dist.new_group())


def first_batch():
    group = dist.new_group()
    if dist.get_rank():
        batch((dist.irecv, ones(), 0, group))


def first_all_to_all():
    group = dist.new_group()
    if dist.get_rank():
        dist.all_to_all_single(ones(), ones(), group=group)


HANGS = {
    crossed_groups: ["dist.all_reduce(ones(), group=group)", "wait for each other"],
    crossed_and_waited_for: ["async_op=True).wait() (waits in all_reduce", "wait for each other"],
    crossed_through_an_event: ["dist.all_reduce(ones(), group=first)"],
    crossed_with_ddp: ["step() (waits in all_reduce", "wait for each other"],
    crossed_far_ahead: ["wait for each other"],
    never_waiting_far_ahead: ["rank 1 waits in all_reduce"],
    sending_far_ahead: ["rank 1 waits in send to rank 0"],
    both_send: ["dist.send(ones(BIG)", "send to rank 0", "send to rank 1", "batch_isend_irecv"],
    lone_batched_receive: ["rank 1 waits in recv from rank 0"],
    after_an_uneven_all_gather: ["rank 1 waits in all_reduce", "dist.all_reduce(ones())"],
    lone_uneven_all_gather: ["rank 1 waits in all_gather"],
    blocked_in_item: ["dist.all_reduce(value := ones()) (waits", "value.sum().item()"],
    blocked_in_an_event: ["dist.all_reduce(ones()) (waits", "event.synchronize()"],
    blocked_in_a_full_queue: ["dist.all_reduce(value := ones()) (waits", "value += 1"],
    uneven_batches: ["backward() (waits in all_reduce", "ddp.join()"],
    different_collectives: ["broadcast(float32[4]", "all_reduce(float32[4])"],
    cpu_against_gpu: ["on the CPU", "the two never meet"],
    first_call_of_a_group: ["rank 1 waits in all_reduce"],
    lone_new_group: ["Every rank must call `new_group`"],
    lone_split: ["Every rank must call `split_group`"],
    lone_ddp: ["DDP(nn.Linear(4, 1).cuda()) (waits in"],
    first_sends: ["send to rank 0", "send to rank 1"],
    first_batch: ["rank 1 waits in recv from rank 0"],
    first_all_to_all: ["rank 1 waits in all_to_all"],
}


@pytest.mark.parametrize("function", HANGS, ids=lambda function: function.__name__)
def test_a_hang_is_named(function):
    assert_hang(2, function, *HANGS[function])


# What is slow, or only looks crossed


def crossed_but_asynchronous():
    values, works = [ones(), ones()], []
    for group, value in zip(in_own_order(None, other_group()), values, strict=True):
        works.append(dist.all_reduce(value, group=group, async_op=True))
        torch.cuda._sleep(SLOW)
    for work in works:
        work.wait()
    return sum(values)[0].item() == 4


def crossed_on_two_streams():
    values, groups = [ones(), ones()], in_own_order(None, other_group())
    torch.cuda.synchronize()
    for delay, group, value in zip((1, SLOW), groups, values, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            dist.all_reduce(value, group=group)
    torch.cuda.synchronize()
    return sum(values)[0].item() == 4


def an_early_receive():
    connect_both_ways()
    value = ones() * dist.get_rank()
    if dist.get_rank() == 0:
        work = dist.irecv(value, 1)
        torch.cuda._sleep(SLOW)
        ones().sum().item()
        dist.all_reduce(ones())
        work.wait()
    else:
        dist.all_reduce(ones())
        dist.send(value, 0)
    return value[0].item() == 1


def a_busy_host_between_gpu_and_cpu():
    value = ones()
    if dist.get_rank() == 0:
        dist.all_reduce(value)
        time.sleep(1)
        until, square = time.monotonic() + 1.5, torch.ones(200, 200)
        while time.monotonic() < until:
            square @ square
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 1:
        dist.all_reduce(value)
    return value[0].item() == 2


def a_pipeline_with_a_slow_stage():
    swap()
    rank, got = dist.get_rank(), ones()
    for step in range(2):
        time.sleep(1.0 * (rank == step))
        for work in batch((dist.irecv, got, 0) if rank else (dist.isend, got * 2, 1)):
            work.wait()
        torch.cuda._sleep(SLOW // 2)
        got.sum().item()
    return got[0].item() == 1 + rank


def a_batch_then_slow_kernels():
    got = swap()
    dist.all_reduce(ones())
    torch.cuda._sleep(SLOW * dist.get_rank())
    return got == 1 - dist.get_rank()


def coalesced_and_uneven():
    values = [ones(), ones(2)]
    torch.cuda._sleep(SLOW * dist.get_rank())
    with dist._coalescing_manager(device=values[0].device):
        for value in values:
            dist.broadcast(value, 0)
    with dist._coalescing_manager():
        for value in values:
            dist.all_reduce(value)
    parts = gather_unevenly()
    torch.cuda._sleep(SLOW * (1 - dist.get_rank()))
    return torch.cat(values + parts).tolist() == [2] * 6 + [3] * 3


def fsdp2_with_a_slow_rank():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
    for module in (*model, model):
        fully_shard(module)
    for step in range(2):
        loss = model(ones()).sum()
        torch.cuda._sleep(SLOW // 2 * (dist.get_rank() == step))
        loss.backward()
    return model[1].bias.grad.full_tensor().tolist() == [2] * 4


@pytest.mark.parametrize(
    "function",
    [
        crossed_but_asynchronous,
        crossed_on_two_streams,
        a_busy_host_between_gpu_and_cpu,
        a_pipeline_with_a_slow_stage,
        a_batch_then_slow_kernels,
        coalesced_and_uneven,
        fsdp2_with_a_slow_rank,
    ],
    ids=lambda function: function.__name__,
)
def test_no_false_alarm(function):
    on(2, torch.cuda._sleep, 1)  # a first launch would wait for the GPU, and so for the peer
    on(2, lambda: ones().sum().item())
    assert on(2, function) == [True, True]


# CUDA graphs


def test_an_early_receive_hangs_only_where_it_shares_a_communicator():
    if has_torch("2.15"):
        assert_hang(2, an_early_receive, "wait for each other")
    else:
        assert on(2, an_early_receive) == [True, True]


def capture(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph


def replay_with_a_slow_rank():
    value = ones()
    graph = capture(lambda: dist.all_reduce(value))
    torch.cuda._sleep(SLOW * dist.get_rank())
    for _ in range(3):
        graph.replay() if dist.get_rank() else dist.all_reduce(value)
    return value[0].item()


def replay_unevenly():
    value = ones()
    KEPT["graph"] = graph = capture(lambda: dist.all_reduce(value))
    for _ in range(2 + dist.get_rank()):
        graph.replay()


def replay_the_kept_graph():
    KEPT.pop("graph").replay()


def test_collectives_count_at_each_replay():
    assert on(2, replay_with_a_slow_rank) == [16, 16]
    assert_hang(2, blocked_in_item, "dist.all_reduce(value := ones()) (waits")


def test_a_hang_in_a_replay_is_named_and_the_graph_is_dropped():
    assert_hang(2, replay_unevenly, "rank 1 waits in all_reduce", "graph.replay()")
    with pytest.raises(nb_ddp.RankError, match="Capture the graph again"):
        on(2, replay_the_kept_graph)


def capture_a_ddp_step():
    """The capture is of step 16, whose batch the check for equal batches would like to read."""
    side, graph, inputs = torch.cuda.Stream(), torch.cuda.CUDAGraph(), ones() * dist.get_rank()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model = DDP(nn.Linear(4, 1).cuda())
        for _ in range(15):
            model(inputs).sum().backward()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with torch.cuda.graph(graph):
        loss = model(inputs).sum()
        time.sleep(1)  # probes come meanwhile
        loss.backward()
    inputs *= 4
    graph.replay()
    return model.module.weight.grad[0, 0].item()


def test_neither_checks_nor_probes_break_a_capture():
    assert on(2, capture_a_ddp_step) == [2, 2]


def forward_behind_a_slow_kernel():
    model, inputs = DDP(nn.Linear(4, 1).cuda()), ones() * dist.get_rank()
    model(inputs)
    torch.cuda._sleep(SLOW)
    model(inputs)
    return torch.cuda.current_stream().query()


def test_the_check_of_batches_does_not_wait_for_the_gpu():
    assert on(2, forward_behind_a_slow_kernel) == [False, False]


# Four ranks


def make_subgroups():
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("rows", "columns"))
    KEPT["names"] = [
        mesh.get_group("rows").group_name,
        mesh.get_group("columns").group_name,
        getattr(dist.split_group(split_ranks=[[1, 2, 3]]), "group_name", None),
        getattr(dist.new_group([0, 3]), "group_name", None),
    ]


def subgroups():
    return [name and dist.distributed_c10d._resolve_process_group(name) for name in KEPT["names"]]


def sum_of_ranks_in_subgroups():
    sums = []
    for group in filter(None, subgroups()):
        dist.all_reduce(value := ones(1) * dist.get_rank(), group=group)
        sums.append(value.item())
    return sums


def go_round_the_mesh():
    rows, columns = subgroups()[:2]
    for group in (rows, columns) if dist.get_rank() in (0, 3) else (columns, rows):
        dist.all_reduce(ones(), group=group)


@pytest.mark.slow_on_gpus
def test_split_groups_hang_and_work_again():
    on(4, make_subgroups)
    expected = [[2, 1, 3], [4, 1, 6], [2, 5, 6], [4, 5, 6, 3]]
    assert on(4, sum_of_ranks_in_subgroups) == expected
    assert_hang(4, go_round_the_mesh, "of ranks 0, 2", "of ranks 2-3", "wait for each other")
    assert on(4, sum_of_ranks_in_subgroups) == expected


def lone(count):
    if dist.get_rank() == 0:
        dist.all_reduce(ones(count))


def three_wait_for_the_fourth():
    time.sleep(2 * (dist.get_rank() == 3))
    dist.all_reduce(total := ones(1))
    return total.item()


@pytest.mark.slow_on_gpus
def test_a_call_from_before_a_recovery_is_not_taken_for_one_after_it():
    """The numbers start again, so the last two calls have the same."""
    for _ in range(2):
        with pytest.raises(nb_ddp.HangError, match="will never join"):
            on(4, lone, 8)
    assert on(4, three_wait_for_the_fourth) == [4] * 4
