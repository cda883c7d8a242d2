"""Kernels for the tests. Jupyter is imported late, since the GPU tests run without it."""

import pytest

pytest.register_assert_rewrite("whole_steps")

SLOWEST = ("frameworks", "test_pages", "test_lifetime", "test_one_rank_is_no_magic")


@pytest.fixture(scope="session")
def shared_notebook(tmp_path_factory):
    from notebook_driver import Notebook

    notebook = Notebook(tmp_path_factory.mktemp("shared"))
    yield notebook
    notebook.close()


@pytest.fixture
def nb(shared_notebook):
    """An empty notebook with a warm pool of 2 CPU ranks, which the tests share."""
    shared_notebook.clear()
    shared_notebook.run("%ddp start --cpus 2")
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
    """A worker takes all tests that share a kernel, and the slowest groups start first."""

    def group(item):
        is_framework = item.path.parent.name == "frameworks"
        return "frameworks" if is_framework else item.path.stem

    if config.pluginmanager.hasplugin("xdist"):
        items.sort(key=lambda item: [*SLOWEST, group(item)].index(group(item)))
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group(item)))
