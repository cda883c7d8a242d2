"""Preflight names each host that cannot be used, and why. Names and paths stay text."""

import json
import re
import shutil
import sys
import venv
from pathlib import Path

import pytest
from cluster import wait_for

import nb_ddp


@pytest.fixture(scope="module")
def desk_notebook(cluster):
    notebook = cluster.new_notebook(prelude="%load_ext nb_ddp\nimport os")
    yield notebook
    notebook.close()
    cluster.assert_no_process_is_left(within=10)


@pytest.fixture
def nb(desk_notebook):
    desk_notebook.run("%ddp stop")
    desk_notebook.clear()
    return desk_notebook


def refusals(nb, hosts):
    failed = nb.fails(f"%%ddp --cpus 1 --hosts {hosts}\npass", "PreflightError")
    lines = failed.traceback.removeprefix("PreflightError: ").splitlines()
    return {line.split()[1]: line for line in lines}


def test_hosts_that_ssh_cannot_enter(nb):
    nb.run("%config DDP.connect_timeout = 4")
    said = refusals(nb, "b,keyless,stranger,refusing,absent,nowhere")
    assert "b" not in said
    assert "wants a password" in said["keyless"] and "ssh-copy-id keyless" in said["keyless"]
    assert "has a host key that ssh does not trust" in said["stranger"]
    for name in ("refusing", "absent", "nowhere"):
        assert f"host {name} is unreachable (ssh: " in said[name]


def test_the_doctor_examines_each_host(nb):
    report = nb.run("%ddp doctor --hosts a,refusing").text
    assert re.search(r"--- a\nok +torch .*--- refusing\nproblem +host .*unreachable", report, re.S)
    tool = Path(sys.executable).with_name("nb-ddp")
    printed = nb.run(f"!{tool} doctor --json --hosts b,refusing > report.json; echo $?").text
    hosts = json.loads((nb.folder / "report.json").read_text())["hosts"]
    assert hosts["b"]["machine"]["cores"] > 0 and "unreachable" in hosts["refusing"]["problem"]
    assert printed.strip() == "1"
    for option, complaint in [
        ("--remote-python=/no/python", "host b has no Python at /no/python"),
        ("--remote-python=-c", "remote_python takes the path of a Python"),
        ("--remote-directory=nowhere", "host b has no folder nowhere"),
    ]:
        assert complaint in nb.run(f"!{tool} doctor --hosts b {option}").text


def test_the_limit_on_ranks_counts_every_host(nb):
    nb.run("%config DDP.max_ranks = 3")
    refusal = nb.fails("%%ddp --hosts a,b --cpus 2\npass", "PreflightError").traceback
    assert "4 ranks are more than the limit of 3" in refusal and "2 hosts would run 2" in refusal


def test_hosts_with_the_wrong_software(nb, cluster):
    root, python = cluster.root, sys.executable
    venv.create(root / "bare", symlinks=True)
    shutil.copytree(Path(nb_ddp.__file__).parent, root / "edited/nb_ddp")
    with open(root / "edited/nb_ddp/text.py", "a") as file:
        file.write("# another build\n")
    (root / "older/torch").mkdir(parents=True)
    (root / "older/torch/__init__.py").touch()
    (root / "older/torch/version.py").write_text("__version__ = '2.1.0+cpu'")
    (root / "other").mkdir()
    (root / "other/sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 0)")

    def with_path(folder):
        return cluster.script(
            f"{folder}.sh", f'PYTHONPATH={root / folder}:$PYTHONPATH exec {python} "$@"'
        )

    pythons = {
        "a-bare": cluster.script("bare.sh", f'exec {root}/bare/bin/python -I "$@"'),
        "a-edited": with_path("edited"),
        "a-older": with_path("older"),
        "a-other": with_path("other"),
        "a-none": "/no/python",
        "a-broken": cluster.script("broken.sh", "echo no licence >&2; exit 3"),
    }
    nb.run(f"%config DDP.remote_python = {pythons}")
    nb.run("%config DDP.remote_directory = {'b': 'no such folder'}")
    said = refusals(nb, ",".join([*pythons, "b"]))
    assert "lacks nb_ddp" in said["a-bare"] and "bare/bin/python" in said["a-bare"]
    assert "has another nb_ddp" in said["a-edited"]
    assert "has torch 2.1.0+cpu, and the kernel has" in said["a-older"]
    assert f"has Python 3.9 ({python})" in said["a-other"]
    assert "has no Python at /no/python" in said["a-none"]
    assert "did not start Python through ssh (no licence)" in said["a-broken"]
    assert "has no folder no such folder" in said["b"]


def test_a_host_that_never_answers_is_given_up_or_interrupted(nb, cluster):
    nb.run(f"%config DDP.remote_python = {cluster.script('mute.sh', 'exec cat >/dev/null 3>&1')!r}")
    nb.run("%config DDP.connect_timeout = 1")
    assert "did not answer in 1 s" in refusals(nb, "a")["a"]
    nb.run("%config DDP.connect_timeout = 100")
    cell = nb.wait(nb.start("%%ddp --hosts a\npass"), until="Waiting for a to answer")
    nb.interrupt()
    assert nb.wait(cell, deadline=10).error == "KeyboardInterrupt"
    cluster.assert_no_process_is_left(within=10)


def test_an_interface_that_a_host_lacks(nb):
    nb.run("%config DDP.interface = 'ib0'")
    failed = nb.fails("%%ddp --hosts a,b --cpus 1\npass", "PreflightError")
    assert (
        "host a has no interface ib0" in failed.traceback and "fabric 10.9.0.1" in failed.traceback
    )

    def states():
        return re.findall(r"rank \d +(\w+)", nb.run("%ddp status").text)

    wait_for(lambda: states() == ["dead", "dead"], 20, "the end of ranks that were not launched")


@pytest.mark.slow
def test_one_host_with_odd_paths_and_a_talkative_login(nb, cluster):
    home, odd = cluster.hosts["b"].home, '-it\'s $(touch made) `touch made`; \\ "x" *'
    (home / odd).mkdir()
    wrapper = cluster.script("talker", f'printf "Welcome"; exec {sys.executable} "$@"')
    shutil.copy(wrapper, home / odd / "python")
    nb.run(
        "import nb_ddp.jupyter.current\nsettings = nb_ddp.jupyter.current.session().settings\n"
        f"settings.remote_directory, settings.remote_python = {odd!r}, {f'~/{odd}/python'!r}"
    )
    cell = nb.run("%%ddp --hosts root@b --gpus 1\nprint(os.getcwd())")
    assert cell.lines(0) == [str(home / odd)] and "REHEARSAL: the hosts have no GPU" in cell.text
    assert not list(cluster.root.rglob("made"))
    sockets = cluster.hosts["b"].run("ss -Htln 'sport != 22 and sport != 6818'").splitlines()
    assert sockets and all("127.0.0.1:" in row for row in sockets)


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a;b", "$(a)", "me@-a", "a/b", "a\nb", "é"])
def test_a_name_that_could_pass_for_an_option_or_for_shell_is_refused(host):
    from nb_ddp.model.options import BadOption, Request

    with pytest.raises(BadOption, match="takes names as ssh does"):
        Request(hosts=("a", host))
