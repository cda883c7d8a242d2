"""The five laws on 2 hosts x 2 ranks, through a real sshd. The tests share one pool."""

import json
import re
import zipfile
from pathlib import Path

import pytest
from cluster import FABRIC
from random_notebooks import assert_same_as_plain

POOL = "--hosts a,b --cpus 2"
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def warm(desk_notebook):
    desk_notebook.run("%env SET_EARLY=in the notebook\n%config DDP.link_timeout = 4")
    desk_notebook.run(f"%ddp start {POOL}")
    return desk_notebook


@pytest.fixture
def nb(warm):
    warm.clear()
    return warm


def test_each_rank_knows_its_place(nb, cluster):
    nb.run("import socket")
    homes = {name: str(host.home) for name, host in cluster.hosts.items()}
    assert nb.on_ranks("(socket.gethostname(), local_rank, world_size, os.getcwd())") == [
        (host, local_rank, 4, homes[host]) for host in "ab" for local_rank in (0, 1)
    ]
    assert nb.on_ranks(f"os.path.exists('{nb.folder}')") == [False] * 4
    assert re.search(r"rank 3 +idle +pid \d+ +cpu +on b", nb.run("%ddp status").text)
    assert nb.value("nb_ddp.run(socket.gethostname, hosts=['a', 'b'], cpus=2)") == [*"aabb"]
    assert "[rank 3] 3" in nb.run(f"%%ddp {POOL} --ranks 3\nprint(rank)").text


def test_torch_listens_only_on_the_network_that_the_hosts_share(nb, cluster):
    assert nb.on_ranks("os.environ['GLOO_SOCKET_IFNAME']") == ["fabric"] * 4
    for name, host in cluster.hosts.items():
        listening = {
            row.split()[3].rpartition(":")[::2] for row in host.run("ss -Htln").split("\n")[:-1]
        }
        others = {ip for ip, port in listening if port not in ("22", "6818")}
        assert others == {FABRIC[name]}


def test_state_crosses_once_for_each_host_and_comes_back(nb, cluster):
    def traffic_of(cell):
        before = [host.received("uplink") for host in cluster.hosts.values()]
        nb.run(cell)
        after = [host.received("uplink") for host in cluster.hosts.values()]
        return [(new - old) / (16 << 20) for old, new in zip(before, after, strict=True)]

    nb.run("data = torch.randn(4 << 20); alias = data; expected = data * 2")
    first = traffic_of("%%ddp\ntotal = data.double().sum().item()")
    assert all(1 < copies < 1.1 for copies in first)
    assert (
        nb.value("nb_ddp.gather('total')")
        == [pytest.approx(nb.value("data.double().sum().item()"))] * 4
    )
    assert all(copies < 0.1 for copies in traffic_of("%%ddp\ndata *= 2"))
    assert nb.value("alias is data and torch.equal(data, expected)")


@pytest.mark.slow
def test_random_notebooks_compute_what_they_do_without_a_pool(nb, new_notebook):
    plain = new_notebook()
    for seed in range(3):
        assert_same_as_plain(plain, nb, POOL, 4, seed)


def test_the_environment_travels_but_not_what_describes_a_machine(nb):
    nb.run("os.environ['SET_LATE'] = 'too'; os.environ['PATH'] += ':/desk/only'")
    seen = "[os.environ.get(k) for k in ('SET_EARLY', 'SET_LATE', 'IPYTHONDIR')]"
    assert nb.on_ranks(seen) == [["in the notebook", "too", None]] * 4
    assert nb.on_ranks("'/desk/only' in os.environ['PATH']") == [False] * 4


def test_all_hosts_have_one_hash_seed(nb):
    first, *others = nb.on_ranks("hash('cat')")
    assert others == [first] * 3


def test_folders_and_paths_follow_the_notebook(nb, cluster):
    for folder in (nb.folder, *(host.home for host in cluster.hosts.values())):
        (folder / "sub/lib").mkdir(parents=True)
        (folder / "sub/lib/helper.py").write_text("answer = 42")
        with zipfile.ZipFile(folder / "sub/bundle.zip", "w") as bundle:
            bundle.writestr("zipped.py", "answer = 43")
    nb.run("import sys; os.chdir('sub'); sys.path.append(os.path.abspath('lib')); import helper")
    assert nb.on_ranks("(helper.answer, os.getcwd()[-10:])")[2] == (42, "home-b/sub")
    nb.run("sys.path.append(os.path.abspath('bundle.zip')); import zipped")
    assert nb.on_ranks("zipped.answer") == [43] * 4
    assert nb.on_ranks("sum(entry.endswith('.zip') for entry in sys.path)") == [2] * 4
    nb.run("%%ddp\nos.chdir('..')")
    assert nb.value("os.getcwd()") == str(nb.folder)

    nb.run("os.mkdir('desk-only'); os.chdir('desk-only')")
    assert "cannot switch to the kernel's directory" in nb.fails("%%ddp\n1", "StateError").traceback
    nb.run("os.chdir('..')")
    (warning,) = nb.run("%%ddp\nos.makedirs('theirs', exist_ok=True); os.chdir('theirs')").warnings
    assert "The kernel cannot switch to rank 0's directory" in warning
    nb.run("%%ddp\nos.chdir('..')")


def test_a_module_that_a_host_lacks_or_has_stale_is_named(nb, cluster):
    a, b = (host.home / "layers.py" for host in cluster.hosts.values())
    for file in (nb.folder / "layers.py", a):
        file.write_text("class Layer:\n    width = 1\n")
    nb.run("from layers import Layer\nlayer = Layer()")
    for cell in ("%%ddp\nran = layer.width", "%%ddp\nimport layers\nran = 1"):
        assert "`layers` is missing on host b." in nb.fails(cell, "PreflightError").traceback
    assert nb.value("'ran' not in globals()")
    nb.run("%%ddp\ntry: import layers\nexcept ImportError: pass")

    b.write_text("class Layer:\n    width = 20\n")
    (warning,) = nb.run("%%ddp\nlayer.width").warnings
    assert "`layers` on host b differs from the notebook's" in warning
    b.write_text(a.read_text())
    assert nb.run("%%ddp\nlayer.width").warnings == []
    assert nb.on_ranks("layer.width") == [1] * 4


def test_errors_and_hangs_quote_a_file_that_only_the_hosts_have(nb, cluster):
    def write(body):
        for host in cluster.hosts.values():
            host.run('printf %s "$TEXT" > /run/local.py', TEXT=f"def step(dist):\n    {body}\n")

    write("raise KeyError('first')")
    nb.run("%%ddp\nimport sys; sys.path.append('/run')")
    cell = "%%ddp\nimport local as _local\n_local.step(dist)"
    assert "in step: raise KeyError('first')" in nb.fails(cell, "RankError").traceback
    write("dist.get_rank() or dist.barrier()")
    assert "in step: dist.get_rank() or dist.barrier()" in nb.fails(cell, "HangError").traceback


def test_a_file_of_the_same_name_on_two_hosts_is_no_clash(nb, cluster):
    for host in cluster.hosts.values():
        host.run("mkdir /run/scratch; mount -t tmpfs new /run/scratch")  # so the inodes are equal
    write = "open('/run/scratch/out', 'w').close()"
    assert nb.run(f"%%ddp\nif local_rank == 0: {write}").warnings == []
    assert "(ranks 2-3)" in nb.run(f"%%ddp\nif rank >= 2: {write}").warnings[0]
    on_shared_disk = f"open('{cluster.root}/out', 'w').close()"
    assert "(ranks 0, 2)" in nb.run(f"%%ddp\nif local_rank == 0: {on_shared_disk}").warnings[0]


def test_the_first_failure_is_the_cause_whatever_the_hosts_clocks_say(nb):
    failed = nb.fails(
        """
        %%ddp
        import sys
        _real = time.time
        time.time = lambda: _real() + (3600 if rank >= 2 else -3600)
        kept = rank
        dist.barrier()
        if rank == 3: raise KeyError("first")
        if rank == 0: time.sleep(0.25); raise ValueError("second")
        dist.barrier()
        """,
        "RankError",
    )
    nb.run("%%ddp\ntime.time = _real")
    assert "rank 3 (host b) raised KeyError" in failed.traceback
    assert nb.value("kept") == 0 and nb.on_ranks("kept") == [0, 1, 2, 3]


def test_a_hang_across_hosts_is_proven_and_training_goes_on(nb):
    nb.run("model = nn.Linear(2, 2); opt = torch.optim.Adam(model.parameters())")
    step = "opt.zero_grad(); ddp(torch.rand(2) + rank).sum().backward(); opt.step()"
    failed = nb.fails(
        f"%%ddp\nddp = DDP(model)\nfor _ in range(2 + (rank == 3)):\n    {step}", "HangError"
    )
    assert "rank 3 waits in" in failed.traceback and "the pool is ready" in failed.traceback
    assert nb.run(f"%%ddp\n{step}").warnings == []
    assert nb.on_ranks("model.weight.tolist()") == [nb.value("model.weight.tolist()")] * 4


def test_an_interrupt_stops_ranks_in_python_and_in_a_collective(nb):
    cell = nb.start("%%ddp\nn = rank\nprint('begun')\nwhile rank == 2: pass\ndist.barrier()")
    nb.wait(cell, until="waits for rank 2")
    nb.interrupt()
    assert nb.wait(cell).error == "KeyboardInterrupt" and "the pool is ready" in cell.traceback
    assert nb.on_ranks("n") == [0, 1, 2, 3]


def test_a_flood_of_output_loses_nothing(nb):
    nb.run("%%ddp\nif rank == 3: print('\\n'.join(map(str, range(300_000))))")
    nb.run("%ddp logs 3 --save out.log")
    assert (nb.folder / "out.log").read_text().endswith("\n".join(map(str, range(300_000))) + "\n")


def test_a_kernel_that_holds_the_gil_is_no_cut_link(nb):
    before = nb.on_ranks("os.getpid()")
    nb.run("import ctypes; ctypes.PyDLL(None).sleep(5)")
    assert nb.on_ranks("os.getpid()") == before


def test_recovery_unpickles_nothing_from_a_rank_without_the_pools_secret(nb):
    nb.run(
        """
        %%ddp
        from nb_ddp.rank.training.object_gather import ObjectGather
        class _Marker:
            def __reduce__(self): return os.mkdir, ("unpickled",)
        try:
            ObjectGather(b"other" if rank == 3 else b"ours").all_gather(rank == 3 and _Marker())
            verdict = "sent"
        except RuntimeError as error:
            verdict = str(error)
        """
    )
    refusal = "a peer in the process group is not one of this pool's ranks"
    assert nb.on_ranks("(verdict, os.path.exists('unpickled'))") == [(refusal, False)] * 4


# On one host, `--auto` would sum over sockets of its own, whose order rounds otherwise.
SUMS_IN_GLOO = """
from nb_ddp.rank.collectives.neighbours import Neighbours
Neighbours.is_available = property(lambda _: False)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ddp", pytest.param("quickstart", marks=pytest.mark.feature("auto"))]
)
def test_an_example_trains_as_on_four_local_ranks(nb, cluster, name):
    cells = json.loads((EXAMPLES / f"{name}.ipynb").read_text())["cells"]
    _, data, model, train, score = ("".join(c["source"]) for c in cells if c["cell_type"] == "code")
    nb.run(data)
    nb.run("%env OMP_NUM_THREADS=1\nweights = []")
    for flags in (POOL, "--cpus 4"):
        nb.run(f"%%ddp {flags}{SUMS_IN_GLOO}")
        nb.run(model)
        assert nb.run(train.replace("--gpus 2", flags).replace(".cuda()", "")).warnings == []
        assert float(re.search(r"([\d.]+)%", nb.run(score).text)[1]) > 95
        nb.run("weights.append(torch.cat([p.detach().flatten() for p in model.parameters()]))")
    assert nb.value("torch.equal(*weights)")
    assert cluster.pool_processes() == []


@pytest.mark.feature("auto")
def test_under_auto_each_folder_gets_a_file_once(nb, cluster):
    nb.run("""
        %%ddp --auto
        for path in "own.log", f"/dev/shm/both-{os.urandom(8).hex()}.log":
            with open(path, "a") as file: file.write("once")
            seen = [*globals().get("seen", ()), open(path).read()]
            os.remove(path)
    """)
    assert nb.on_ranks("seen") == [["once", "once"]] * 4
