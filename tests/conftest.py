"""Kernels for the tests. Jupyter is imported late, since the GPU tests run without it."""

import collections
import functools
import os
import shutil
import tempfile
from typing import NamedTuple

import pytest
import selection
from simulator import faults

pytest.register_assert_rewrite("whole_steps")

SLOWEST = (
    *("notebook", "frameworks", "browser", "test_views", "test_lifetime"),
    *("test_stopping", "test_hangs", "test_one_rank_is_no_magic", "test_threads"),
)


class Ranks(NamedTuple):
    """The pool that tests in a notebook share."""

    count: int
    kind: str

    @property
    def flag(self):
        return f"--{self.kind}s {self.count}"

    @property
    def device_type(self):
        return "cuda" if self.kind == "gpu" else "cpu"


def pytest_addoption(parser):
    words = "run only the tests for GPUs, and give those in a notebook N GPU ranks"
    parser.addoption("--gpus", type=int, metavar="N", help=words)
    parser.addoption("--quick", action="store_true", help="leave out the slow tier")
    parser.addoption("--skips", metavar="FILE", help="add the groups that were skipped to it")


def pytest_configure(config):
    os.environ.update(faults.new_machine())  # so that no worker meets another's faults
    runs = os.environ["NB_DDP_RUNS"] = tempfile.mkdtemp(prefix="runs-")  # never the user's own
    config.add_cleanup(functools.partial(shutil.rmtree, runs, ignore_errors=True))
    if config.getoption("gpus"):
        from nb_ddp.compat import machine

        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerances are those of single precision
        # xdist's workers do this for themselves, and must not be patched like a kernel.
        if len(machine.snapshot().gpus) == 1 and not config.getoption("numprocesses", None):
            hook = os.path.join(os.path.dirname(__file__), "one_card")
            os.environ["PYTHONPATH"] = os.pathsep.join([hook, os.environ.get("PYTHONPATH", "")])


def pytest_runtest_setup(item):
    is_on_gpus = item.config.getoption("gpus") or item.get_closest_marker("gpu")
    if is_on_gpus and selection.is_marked(item, "own_cards"):
        from nb_ddp.compat import machine

        if len(machine.snapshot().gpus) < 2:
            pytest.skip("this needs two GPUs")


@pytest.fixture(scope="session")
def ranks(pytestconfig):
    gpus = pytestconfig.getoption("gpus")
    return Ranks(gpus, "gpu") if gpus else Ranks(2, "cpu")


@pytest.fixture(scope="session")
def shared_notebook(tmp_path_factory):
    from notebook_driver import Notebook

    notebook = Notebook(tmp_path_factory.mktemp("shared"))
    yield notebook
    notebook.close()


@pytest.fixture
def nb(shared_notebook, ranks):
    """An empty notebook with a warm pool, which the tests share: 2 CPU ranks, or `--gpus`."""
    shared_notebook.clear()
    shared_notebook.run(f"%ddp start {ranks.flag}")
    return shared_notebook


@pytest.fixture
def new_notebook(tmp_path_factory):
    """Makes kernels of the test's own."""
    from notebook_driver import Notebook

    notebooks = []

    def make(**options):
        notebooks.append(Notebook(tmp_path_factory.mktemp("own"), **options))
        return notebooks[-1]

    yield make
    for notebook in notebooks:
        notebook.close()


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    import hosted

    return hosted.wheel(tmp_path_factory.mktemp("built"))


@pytest.fixture(scope="session")
def hosted_python(tmp_path_factory, wheel):
    """Makes one of `hosted.PINS`, and checks that installing nb_ddp changes nothing else in it."""
    import hosted

    @functools.cache
    def make(name):
        python = hosted.environment(tmp_path_factory.mktemp(name), hosted.PINS[name])
        assert hosted.install_offline(python, wheel) == ["nb_ddp"]
        return str(python)

    return make


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Hosts `a` and `b`, and a desk from which ssh reaches them."""
    import cluster

    if obstacle := cluster.obstacle(cluster.SSH_TOOLS):
        pytest.skip(obstacle)
    machines = cluster.Cluster(tmp_path_factory.mktemp("cluster"))
    yield machines
    machines.close()


@pytest.fixture(scope="module")
def desk_notebook(cluster):
    notebook = cluster.new_notebook()
    yield notebook
    notebook.close()
    cluster.assert_no_process_is_left(within=10)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    on_gpus, is_quick = bool(config.getoption("gpus")), config.getoption("quick")
    taken = {item for item in items if selection.is_taken(item, on_gpus, is_quick)}
    config.hook.pytest_deselected(items=[item for item in items if item not in taken])
    items[:] = [item for item in items if item in taken]
    for item in items if selection.TORCH < (2, 8) and not on_gpus else ():
        if selection.is_marked(item, "needs_gloo_of_torch_2_8"):
            item.add_marker(pytest.mark.skip("they need torch 2.8"))
    if config.pluginmanager.hasplugin("xdist"):
        # A worker takes all tests that share a kernel, and the slowest groups start first.
        items.sort(key=lambda item: [*SLOWEST, _group(item)].index(_group(item)))
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_group(item)))


def pytest_terminal_summary(terminalreporter, config):
    groups = collections.Counter(
        (os.path.dirname(report.nodeid.partition("::")[0]), report.longrepr[2])
        for report in terminalreporter.stats.get("skipped", ())
    )
    if config.getoption("skips") and not hasattr(config, "workerinput"):
        with open(config.getoption("skips"), "a") as file:
            for (folder, reason), count in sorted(groups.items()):
                print(f"{count} in {folder}: {reason.removeprefix('Skipped: ')}", file=file)


def _group(item):
    if item.path.parent.name == "adapters":
        return "frameworks"
    if item.path.parent.name == "browser":
        return "browser"
    if item.path.stem == "test_hosted":  # they share a wheel and Colab's environment
        return "test_views"
    is_on_shared_gpus = item.config.getoption("gpus") and "nb" in item.fixturenames
    return "notebook" if is_on_shared_gpus else item.path.stem


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The simulator has all that a test could need, so a skip there would hide a fault."""
    report = yield
    if report.skipped and faults.is_simulated() and item.config.getoption("gpus"):
        report.outcome, report.longrepr = "failed", f"It must not be skipped: {report.longrepr}"
    return report
