"""`--background`, `%ddp wait` and `cancel`, `nb_ddp.peek` and futures."""

import time

import pytest
from long_runs import NET, UNTIL_GO, eventually, shown, training, weights


@pytest.fixture
def nb(nb):
    (nb.folder / "go").unlink(missing_ok=True)
    yield nb
    nb.attempt("%ddp cancel")


def go(nb):
    (nb.folder / "go").touch()


@pytest.mark.any_pool
def test_peeks_are_whole_steps_and_change_nothing(nb):
    keep = "trail.append([p.tolist() for p in model.parameters()])"
    nb.run(NET + "trail = []")
    nb.run(training(steps=60, each_step=keep))
    undisturbed, trail = weights(nb), nb.value("trail")

    nb.run(NET)
    slow = "time.sleep(0 if os.path.exists('go') else 0.3)"
    nb.run(training("--background", steps=60, each_step=slow))
    peeked = [weights(nb, "nb_ddp.peek('model')") for _ in range(3)]
    places = [trail.index(each) for each in peeked]
    assert places == sorted(set(places)) and places[-1] < 59
    assert nb.value("type(nb_ddp.peek('model')) is Net")
    assert 0 < nb.value("max(it['step'] for it in nb_ddp.history())") < 59
    assert (
        "there is no variable `modle`" in nb.fails("nb_ddp.peek('modle')", "StateError").traceback
    )
    go(nb)
    waited = nb.run("%ddp wait")
    assert "has finished" in waited.text and "trained" in shown(waited)
    assert weights(nb) == undisturbed


@pytest.mark.any_pool
def test_a_peek_gathers_a_sharded_model(nb):
    sharded = """%%ddp {}
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.device_mesh import init_device_mesh
        torch.manual_seed(rank)
        fully_shard(model.to(device), mesh=init_device_mesh(device.type, (world_size,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(20):
            optimizer.zero_grad()
            model(torch.randn(8, 4, device=device)).square().mean().backward()
            optimizer.step()
            {}
        """.replace("\n        ", "\n")
    nb.run(NET + "trail = []")
    nb.run(
        sharded.format("", "trail.append([p.full_tensor().tolist() for p in model.parameters()])")
    )
    undisturbed, trail = weights(nb), nb.value("trail")
    nb.run(NET)
    nb.run(sharded.format("--background", "time.sleep(0 if os.path.exists('go') else 0.5)"))
    nb.run(
        "copy = nb_ddp.peek('model'); copy(torch.ones(1, 4, device=next(copy.parameters()).device))"
    )
    assert weights(nb, "copy") in trail[:-1]
    go(nb)
    nb.run("%ddp wait")
    assert weights(nb) == undisturbed


@pytest.mark.any_pool
def test_a_peek_gathers_shards_that_no_optimizer_has_stepped(nb):
    nb.run(NET + "import copy; teacher = copy.deepcopy(model); taught = copy.deepcopy(model)")
    nb.run("""%%ddp --background
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.device_mesh import init_device_mesh
        fully_shard(teacher.to(device), mesh=init_device_mesh(device.type, (world_size,)))
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
        for step in range(100):
            optimizer.zero_grad()
            model(torch.ones(8, 4, device=device)).square().mean().backward()
            optimizer.step()
            torch.distributed.barrier()
            time.sleep(0 if os.path.exists('go') else 0.3)
        """)
    assert weights(nb, "nb_ddp.peek('teacher')") == weights(nb, "taught")
    assert "in the background" in nb.run("%ddp status").text
    go(nb)
    nb.run("%ddp wait")


def test_interrupting_a_wait_or_a_peek_leaves_the_run_alone(nb):
    nb.run(f"%%ddp --background\nanswer = 1\n{UNTIL_GO}\nanswer = 42")
    for source, announcement, ending in [
        ("%ddp wait", "Waiting for cell In[", "goes on"),
        ("%%ddp\nanswer = 0", "This cell waits for", "This cell has not run"),
        ("nb_ddp.peek('answer')", "peek waits for", "only the peek"),
    ]:
        cell = nb.wait(nb.start(source), until=announcement)
        assert "%ddp cancel" not in cell.text  # the kernel could not run it now
        assert not any(each["content"].get("name") == "stderr" for each in cell.messages)
        nb.interrupt()
        assert nb.wait(cell).error == "KeyboardInterrupt" and ending in cell.traceback
    assert "in the background" in nb.run("%ddp status").text
    queued = nb.wait(nb.start("%%ddp\nprint(answer + 1)"), until="This cell waits for")
    go(nb)
    assert nb.wait(queued).lines(1) == ["43"]


@pytest.mark.parametrize("step", ["has_ended.wait", "view.ask"])
def test_an_interrupt_at_any_step_of_a_wait_is_explained(nb, step):
    nb.run(f"%%ddp --background\n{UNTIL_GO}")
    cell = nb.attempt(f"""
        import signal, unittest.mock
        with unittest.mock.patch(
            "nb_ddp.jupyter.current.opened.background.{step}",
            lambda *_: signal.raise_signal(signal.SIGINT),
        ):
            %ddp wait
    """)
    assert cell.error == "KeyboardInterrupt" and "goes on" in cell.traceback


def test_results_come_between_cells_and_both_versions_stay(nb):
    nb.run("rate, seen, same, best = 1, [1], 5, 0")
    nb.run(f"%%ddp --background\n{UNTIL_GO}\nrate = 2; seen.append(2); same = 6; best = 9; new = 3")
    unseen = "get_ipython().user_ns['nees'[::-1]].append(10)"  # or the cell would wait
    nb.run(f"rate = 10; {unseen}; same = 6; best = 0")
    during = nb.run("""
        open('go', 'w').close()
        import nb_ddp.jupyter.current as _current
        assert _current.opened.background.has_ended.wait(60)
        assert 'new' not in globals()
    """)
    assert "`rate_ddp`" in during.text and "`seen_kernel`" in during.text
    assert nb.value("rate, rate_ddp, best, best_ddp, new") == (10, 2, 0, 9, 3)
    assert nb.value("seen, seen_kernel, 'same_ddp' in globals()") == ([1, 2], [1, 10], False)
    assert nb.on_ranks("rate, best, seen") == [(10, 0, [1, 2])] * 2


@pytest.mark.any_pool
def test_an_error_is_shown_in_the_view_and_raised_once(nb):
    nb.run("%%ddp --background\nif rank == 1: 1 / 0\ndist.barrier()")
    waited = nb.fails("%ddp wait", "RankError")
    assert "1 / 0" in waited.traceback and "ZeroDivisionError" in shown(waited)
    assert "ZeroDivisionError" in nb.run("%ddp logs").text
    nb.run("%ddp wait")
    assert set(nb.on_ranks("1")) == {1}


def test_a_timeout_acts_while_the_kernel_holds_the_gil(nb):
    nb.run("%%ddp --background --timeout 1\ntry: time.sleep(60)\nfinally: open('go', 'w').close()")
    # PyDLL keeps the GIL, and the shell ends only when the ranks have been stopped.
    held = nb.run("""
        import ctypes
        wait = b"for i in $(seq 300); do [ -e go ] && exit 0; sleep 0.1; done; exit 1"
        assert ctypes.PyDLL(None).system(wait) == 0
    """)
    waited = nb.attempt("%ddp wait")
    assert waited.error and "timeout" in waited.traceback, held.text


def test_an_audit_speaks_while_the_run_goes_on(nb):
    nb.run(NET)
    nb.run(training("--background", 10**7).replace("ddp(torch", "model(torch"))
    record = "nb_ddp.jupyter.current.opened.running"
    assert "drifted apart" in eventually(lambda: nb.value(f"{record}.warnings"))[0]


def test_a_hang_is_proved_and_stops_a_queued_cell(nb):
    nb.run("%%ddp --background\nif rank == 0: dist.barrier()")
    queued = nb.fails("%%ddp\nran = True", "HangError")
    assert "barrier" in queued.traceback and "This cell has not run" in queued.traceback
    assert not nb.value("'ran' in globals()")


@pytest.mark.any_pool
def test_cancel_brings_back_the_steps_so_far(nb):
    nb.run(NET)
    nb.run(training("--background", steps=10**6))
    nb.run("nb_ddp.peek('losses')")
    assert "was stopped" in nb.run("%ddp cancel").text
    assert nb.value("len(losses)") > 0
    assert all(
        each == weights(nb) for each in nb.on_ranks("[p.tolist() for p in model.parameters()]")
    )
    assert "Nothing runs" in nb.run("%ddp cancel").text


def test_a_prompt_is_answered_in_a_wait(nb):
    nb.front_end = True
    try:
        nb.run("%%ddp --background\nif rank == 0: name = input('name?')")
        cell = nb.start("%ddp wait")
        assert nb.client.get_stdin_msg(timeout=60)["content"]["prompt"] == "[rank 0] name?"
        nb.client.input("ada")
        assert nb.wait(cell).error is None
    finally:
        nb.front_end = False
    assert nb.value("name") == "ada"


def test_a_prompt_from_before_a_slow_keeper_gets_its_answer(nb):
    nb.run(
        """
        import signal, threading
        from nb_ddp.views import prompts
        session, _pause, prompts._PAUSE = nb_ddp.jupyter.current.session(), prompts._PAUSE, 60
        def _leave_once_asked():
            while not (session.running and any(it.prompt for it in session.running.outputs)):
                time.sleep(0.01)
            session.send_to_background()
        threading.Thread(target=_leave_once_asked).start()
        """
    )
    nb.run("%%ddp\nif rank == 0: name = input('name?')")
    (keeper,) = [it for it in nb.descendants() if "keeper" in str(it.cmdline())]
    keeper.suspend()
    nb.run("prompts._PAUSE = _pause")
    nb.front_end = True
    try:
        cell = nb.start("%ddp wait")
        time.sleep(1.5)
        keeper.resume()
        nb.client.get_stdin_msg(timeout=60)
        nb.client.input("ada")
        assert nb.wait(cell, deadline=20).error is None
    finally:
        nb.front_end = False
    assert nb.value("name") == "ada"


def test_a_future(nb):
    nb.run(f"""
        import concurrent.futures as cf
        def work(n):
            {UNTIL_GO}
            return 10 // n + dist.get_rank()
        future = nb_ddp.run(work, 2, background=True)
        assert isinstance(future, cf.Future) and future.running()
    """)
    nb.fails("future.result(0.1)", "TimeoutError")
    go(nb)
    assert nb.value("[it.result() for it in cf.as_completed([future], 60)]") == [[5, 6]]
    assert (
        nb.value("type(nb_ddp.run(work, 0, background=True).exception()).__name__") == "RankError"
    )
    nb.run("future = nb_ddp.run(time.sleep, 60, background=True); assert future.cancel()")
    nb.fails("future.result()", "CancelledError")
    assert nb.value("nb_ddp.run(work, 5)") == [2, 3]


def test_the_run_outlives_a_killed_keeper(nb):
    nb.run(NET)
    nb.run(training(steps=30))
    undisturbed = weights(nb)
    nb.run(NET)
    nb.run(training("--background", steps=30, each_step=f"if step == 9:\n        {UNTIL_GO}"))
    eventually(lambda: nb.value("len(nb_ddp.history())") == 20)
    (keeper,) = [it for it in nb.descendants() if "keeper" in str(it.cmdline())]
    keeper.kill()
    go(nb)
    assert "Another has taken over" in shown(nb.run("%ddp wait"))
    assert weights(nb) == undisturbed


LEARNER = f"""
import pathlib
cfg, stats, data = {{"steps": 3}}, {{"seen": []}}, torch.ones(4, 1)
model, other, folder = nn.Linear(1, 1), nn.Linear(1, 1), pathlib.Path("saved")
weight = model.weight.data
def evaluate(): return model.bias.item()
def note(table): table["seen"].append(1)
class Learner:
    def __init__(self): self.net = model
    def fit(self):
        {UNTIL_GO}
        self.net.bias.data.fill_(cfg["steps"]); self.net.weight.data.fill_(len(data)); note(stats)
learner = Learner()
"""


@pytest.mark.parametrize(
    "reading",
    [
        "seen = evaluate()",
        "torch.save(model.state_dict(), 'ddp_model.pt'); seen = torch.load('ddp_model.pt')['bias']",
        "seen = weight.item() - 1",
        "seen = new",
        "seen = 3 * len(stats['seen'])",
        "seen = torch.load('trained.pt')",
        "%time seen = eval('evaluate()')",
    ],
)
def test_a_cell_that_reads_what_the_run_changes_waits_and_others_do_not(nb, reading):
    nb.run(LEARNER)
    nb.run("%%ddp --background\nimport time\nlearner.fit(); new = 3\ntorch.save(3, f'trained.pt')")
    for free in ("other(data), cfg['steps'], time.time()", "!ls"):
        assert "waits" not in nb.run(free, deadline=20).text
    cell = nb.wait(nb.start(reading), until="This cell waits for")
    assert "nb_ddp.peek" in cell.text
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt" and "goes on" in cell.traceback
    assert not nb.value("'seen' in dir()")
    cell = nb.wait(nb.start(reading), until="This cell waits for")
    go(nb)
    assert nb.wait(cell).error is None and nb.value("int(seen)") == 3
    assert "during the run" not in cell.text


def test_a_waiting_cell_does_not_run_after_the_run_has_failed(nb):
    nb.run(f"%%ddp --background\nscore = 1\n{UNTIL_GO}\n1 / 0")
    cell = nb.wait(nb.start("report = score"), until="This cell waits for")
    go(nb)
    assert nb.wait(cell).error == "RankError" and "This cell has not run" in cell.traceback
    assert not nb.value("'report' in dir()")


def test_a_futures_error_has_the_ranks_own_exception(nb):
    nb.run("error = nb_ddp.run(lambda: {}['key'], background=True).exception()")
    assert nb.value("repr(error.cause), 'the pool is ready' in str(error)") == (
        "KeyError('key')",
        True,
    )
