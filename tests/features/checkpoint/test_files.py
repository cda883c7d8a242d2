"""The files that a run reads and writes, around a resume."""

import random
import re
import textwrap
import time

import pytest
import twins
from test_loops import WRAP

from nb_ddp.features.checkpoint.disk import appends
from nb_ddp.features.checkpoint.store import digest_of

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

ON_DISK = """
os.makedirs("images/cats", exist_ok=True)
for at in range(24):
    if not os.path.exists(name := f"images/cats/{at}.npy"): np.save(name, X[at].numpy())
if not os.path.exists("table.csv"): np.savetxt("table.csv", X.numpy())
class Images(Dataset):
    def __init__(self): self.names = sorted(os.listdir("images/cats"))
    def __len__(self): return len(self.names)
    def __getitem__(self, at): return np.load(f"images/cats/{self.names[at]}"), Y[at]
"""
READING = f"""{WRAP}table = torch.tensor(np.loadtxt("table.csv")).float()
for epoch in range(8):
    for x, y in DataLoader(Images(), 4, num_workers=1):
        losses.append(step(net, opt, x + table[0], y))
    torch.save(epoch, f"last{{rank}}.pt"); torch.load(f"last{{rank}}.pt")
"""
EDITS = {
    "the file `table.csv`": ("table.csv", lambda it: it.replace(b"1", b"2", 1)),
    "the file `images/cats/7.npy`": ("images/cats/7.npy", lambda it: it[:-1] + b"?"),
    "the folder `images/cats`": ("images/cats/new.npy", lambda _: b""),
}


def test_data_that_the_cell_has_read_from_disk_is_compared(kernel, ranks):
    two = f"--{ranks.kind}s 2"
    expected = twins.undisturbed(kernel, two, READING, ON_DISK)
    folder = twins.killed(kernel, two, READING, ON_DISK)
    for words, (name, edit) in EDITS.items():
        whole = (file := folder / name).exists() and file.read_bytes()
        file.write_bytes(edit(whole))
        twins.begin(kernel, ON_DISK, folder, seed=1)
        refusal = kernel.fails("%ddp resume", "StateError").traceback
        assert f"exactly: {words} has changed" in refusal and "from_checkpoint" in refusal
        file.write_bytes(whole) if whole else file.unlink()  # at another time, as a copy is
    twins.begin(kernel, ON_DISK, folder, seed=1)
    assert "changed" not in kernel.run("%ddp resume").text
    twins.assert_same(kernel, expected)


@pytest.mark.parametrize("auto", ["", "--auto"])
@pytest.mark.feature("auto")
def test_what_the_set_up_makes_only_once_is_made_again(kernel, ranks, auto):
    source = f"""{"" if auto else WRAP}
{"net = model.to(device); opt = torch.optim.SGD(net.parameters(), 0.1)" * bool(auto)}
own = os.environ.get("RANK", "")
log = open(f"log{{own}}.txt", "x"); os.symlink(f"log{{own}}.txt", f"link{{own}}.txt")
for count in range(45): print(step(net, opt, X[:8], Y[:8]), file=log)
log.close()
"""
    twins.assert_resumes_exactly(kernel, f"{auto} --{ranks.kind}s 2", source)


ONE_DEVICE = "net = model.to(device); opt = torch.optim.SGD(net.parameters(), 0.1)\n"
WRITERS = {
    "a table that gets its header in the set-up, and a row at each step": """
        import csv
        if first:
            with open("rows.txt", "a") as file: csv.writer(file).writerow(["at", "loss"])
        for at in range(45):
            loss = step(net, opt, X[:8], Y[:8])
            if first:
                with open("rows.txt", "a") as file: csv.writer(file).writerow([at, loss])
            if first and at >= 18:
                import pandas as pd
                frame, name = pd.DataFrame({"loss": [loss]}), f"late{at // 2}.txt"
                frame.to_csv(name, mode="a", header=not os.path.exists(name))
    """,
    "loggers and buffered files that stay open": """
        import csv, logging
        log = logging.getLogger(f"of {os.getcwd()}"); log.setLevel("INFO")
        for mode in "aw" * first: log.addHandler(logging.FileHandler(f"{mode}.txt", mode))
        held = open(f"held{first}.txt", "a")
        rows = csv.writer(open(f"rows{first}.txt", "w", buffering=1))
        log.info("begun")
        for at in range(45):
            loss = step(net, opt, X[:8], Y[:8])
            log.info("%s %s", at, loss); print(at, file=held); rows.writerow([at])
        held.close(); [it.close() for it in log.handlers]; log.handlers.clear()
    """,
    "files that the loop reads back, replaces and removes": """
        import json, pathlib, shutil
        own = pathlib.Path(f"of{first}"); own.mkdir(); (own / "history").write_text("[]")
        def fill(name):
            with open(name, "x") as file: file.write("weights" * 9)
        torch.save(0, own / "best.pt"); fill(f"last-1-{first}.txt")
        os.symlink("nothing", own / "latest"); (own / "step-1").mkdir(); fill(own / "step-1/a")
        for at in range(45):
            loss = step(net, opt, X[:8], Y[:8])
            losses.append(torch.load(own / "best.pt")); torch.save(loss, own / "best.pt")
            history = json.loads((own / "history").read_text())
            (own / "draft").write_text(json.dumps([*history, at]))
            (own / "draft").replace(own / "history")
            fill(f"last{at}-{first}.txt"); os.remove(f"last{at - 1}-{first}.txt")
            losses.append(os.readlink(own / "latest")); os.remove(own / "latest")
            os.symlink(f"{at}", own / "latest")
            os.mkdir(own / "new"); fill(own / "new/a")
            os.rename(own / "new", own / f"step{at}")
            shutil.rmtree(own / f"step{at - 1}")
            os.mkdir(own / f"shell{at}"); os.system(f"touch {own}/shell{at}/a")
    """,
    "what libraries write in native code, before the checkpoint and on the way back": """
        import h5py, pyarrow as pa, pyarrow.orc, subprocess
        def export(name, values):
            pyarrow.orc.write_table(pa.table({"loss": values}), f"{name}.orc")
            with h5py.File(f"{name}.h5", "w") as file: file["loss"] = values
        for at in range(8): losses.append(step(net, opt, X[:8], Y[:8]))
        if first:
            export("warm", losses)
            subprocess.run(f"echo {len(losses)} > count.txt", shell=True)
        for at in range(45): step(net, opt, X[:8], Y[:8])
        if first:
            read = pyarrow.orc.read_table("warm.orc").to_pydict(), h5py.File("warm.h5")["loss"][:]
    """,
    "what libraries write in native code after the checkpoint": """
        import h5py, pyarrow as pa, pyarrow.orc
        for at in range(45):
            loss = step(net, opt, X[:8], Y[:8])
            if first:
                with h5py.File("steps.h5", "a") as file: file[f"at{at}"] = [loss]
                earlier = pyarrow.orc.read_table("all.orc")["at"].to_pylist() if at else []
                pyarrow.orc.write_table(pa.table({"at": [*earlier, at]}), "all.orc")
                with h5py.File(f"step{at}.h5", "x") as file: file["loss"] = [loss]
    """,
    "lines and files that other threads write": """
        import concurrent.futures, logging.handlers, queue
        pool, records = concurrent.futures.ThreadPoolExecutor(1), queue.Queue()
        def add(at):
            time.sleep(0.02)
            with open("pool.txt", "a") as file: print("the step", at, "has ended", file=file)
            os.rename(f"{at - 1}.txt", f"{at}.txt") if at else open("0.txt", "w").close()
        handler = logging.FileHandler(f"queue{first}.txt")
        (listener := logging.handlers.QueueListener(records, handler)).start()
        for at in range(45):
            loss = step(net, opt, X[:8], Y[:8])
            records.put(logging.makeLogRecord({"msg": f"{at} {loss}"}))
            if first: pool.submit(add, at)
        pool.shutdown(), listener.stop(), handler.close()
    """,
    "a counter, and empty files that are made and removed": """
        for at in range(45):
            step(net, opt, X[:8], Y[:8])
            count = int(open(f"count{first}.txt").read()) if at else 0
            with open(f"count{first}.txt", "w") as file: file.write(str(count + 1))
            open(f"at{at}-{first}.txt", "x").close()
            if at > 4: os.remove(f"at{at - 5}-{first}.txt")
    """,
    "TensorBoard's curves": """
        from torch.utils.tensorboard import SummaryWriter
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        writers = [SummaryWriter("board", max_queue=1, flush_secs=0.01)] if first else []
        for name, count in ("warm", 5), ("loss", 45):
            for at in range(count):
                loss = step(net, opt, X[:8], Y[:8])
                for each in writers: each.add_scalar(name, loss, at)
        for each in writers: each.close()
        if dist.is_initialized(): dist.barrier()
        else: open("barrier", "w").close()
        names = (f"board/{it}" for it in sorted(os.listdir("board")))
        events = (it for name in names for it in EventFileLoader(name).Load())
        curves = [(it.step, str(it.summary)) for it in events if it.summary.value]
        assert len(curves) == 50, [it[0] for it in curves]
    """,
}  # fmt: skip


@pytest.mark.parametrize("auto", ["", pytest.param("--auto", marks=pytest.mark.feature("auto"))])
@pytest.mark.parametrize("shape", WRITERS)
def test_files_end_as_in_an_undisturbed_run(kernel, ranks, shape, auto):
    head = ONE_DEVICE + "first = True" if auto else WRAP + "first = rank == 0"
    source = head + textwrap.dedent(WRITERS[shape])
    twins.assert_resumes_exactly(kernel, f"{auto} --{ranks.kind}s 2", source)


FLAGS = {
    "made": ("not os.path.exists('died')", "open('died', 'w').close()"),
    "removed": ("os.path.exists('doom')", "os.remove('doom')"),
    "counted": ("not open('doom').read()", "open('doom', 'a').write('x')"),
}


@pytest.mark.parametrize("flag", FLAGS)
def test_only_a_flag_of_the_last_steps_stays(kernel, ranks, flag):
    is_due, note = FLAGS[flag]
    source = f"""{WRAP}
for at in range(45):
    step(net, opt, X[:8], Y[:8]); time.sleep(0.05 * (at < 20))
    if at == 19 and rank == 0: os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(1.5 * (at in (19, 20, 21)))
    if at == 38: losses.append(os.path.exists(f"done{{rank}}")); open(f"done{{rank}}", "x").close()
    if at == 42 and rank and {is_due}: {note}; os.kill(os.getpid(), 9)
"""
    (twins.begin(kernel, "import signal") / "doom").touch()
    kernel.run(f"%config DDP.checkpoint_every = 600\n%ddp restart --{ranks.kind}s 2")
    kernel.run("%%ddp\ntwins.hasten()")
    kernel.fails(f"%%ddp\n{source}", "RankError")
    assert int(re.search(r"from step (\d+)", kernel.run("%ddp resume").text)[1]) < 38
    assert kernel.value("at, losses") == (44, [False])


def test_lines_that_others_have_added_stay(kernel, ranks):
    source = f"""{WRAP}
for at in range(45):
    step(net, opt, X[:8], Y[:8])
    with open("all.log", "a") as file: print(rank, at, file=file)
    if rank == 0 and not os.path.exists("alone"): os.system(f"echo other {{at}} >> all.log")
"""
    log = (folder := twins.killed(kernel, f"--{ranks.kind}s 2", source)) / "all.log"
    log.write_text(log.read_text() + "other 0 19\n")
    others = [it for it in log.read_text().splitlines() if it.startswith("other")]
    (folder / "alone").touch()
    twins.begin(kernel, "", folder, seed=1)
    kernel.run("%ddp resume")
    own = [f"{rank} {at}" for rank in range(2) for at in range(45)]
    assert sorted(log.read_text().splitlines()) == sorted(own + others)


def test_what_has_changed_since_the_runs_end_is_kept(kernel, ranks):
    source = f"""{WRAP}
for at in range(45):
    step(net, opt, X[:8], Y[:8])
    if rank == 0: print(*range(at + 20), file=open("scores.txt", "w"), flush=True)
"""
    folder = twins.killed(kernel, f"--{ranks.kind}s 2", source)
    time.sleep(1.1)
    (folder / "scores.txt").write_text("another run's")
    twins.begin(kernel, "", folder, seed=1)
    assert "content is in `scores-before-resume-1.txt`" in kernel.run("%ddp resume").text
    assert (folder / "scores-before-resume-1.txt").read_text() == "another run's"
    assert (folder / "scores.txt").read_text().split() == [*map(str, range(64))]


def test_what_an_earlier_try_has_written_is_no_data(kernel, ranks):
    source = f"""{WRAP}
for at in range(60):
    step(net, opt, X[:8], Y[:8])
    if at == 0: torch.save(0, f"best{{rank}}.pt")
    losses.append(torch.load(f"best{{rank}}.pt"))
"""
    two = f"--{ranks.kind}s 2"
    folder = twins.killed(kernel, two, source)
    kernel.run(f"%%ddp {two}\ntwins.die_after(40)")
    twins.begin(kernel, "", folder, seed=1)
    kernel.fails("%ddp resume", "RankError")
    assert kernel.value("twins.checkpoints()[-1].latest()['data_files']") == {}


def test_a_missing_result_of_an_earlier_training_is_not_replaced_by_a_useless_one(kernel, ranks):
    source = f"""{WRAP}
for at in range(8): step(net, opt, X[:8], Y[:8])
if rank == 0: torch.save(model.state_dict(), "warm.pt")
for at in range(45): step(net, opt, X[:8], Y[:8])
"""
    folder = twins.killed(kernel, f"--{ranks.kind}s 2", source)
    (folder / "warm.pt").unlink()
    twins.begin(kernel, "", folder, seed=1)
    assert "it misses the file `warm.pt`" in kernel.fails("%ddp resume", "RankError").traceback
    assert not (folder / "warm.pt").exists()
    twins.begin(kernel, "", folder, seed=1)
    assert "Going on from step" in kernel.run("%ddp resume --force").text
    assert (folder / "warm.pt").exists()


@pytest.mark.parametrize("seed", range(20))
def test_only_the_noted_bytes_are_taken_out(tmp_path, seed):
    rng, file = random.Random(seed), tmp_path / "log"
    whole, rest, noted = b"", b"", set()
    for _ in range(rng.randrange(30)):
        line, kind = rng.randbytes(rng.randint(1, 40)), rng.choice(["ours", "theirs", "lost"])
        if kind != "theirs":
            noted.add((len(whole), len(line), digest_of([line])))
        whole += line * (kind != "lost")
        rest += line * (kind == "theirs")
    file.write_bytes(whole)
    appends.take_out(str(file), noted)
    assert file.read_bytes() == rest
