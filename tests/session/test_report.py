"""However a run is followed, it ends with the same report."""

import json
import re
import textwrap

import pytest
from long_runs import UNTIL_GO, eventually, run_id, terminal

from nb_ddp.model import features

BEFORE = """
torch.manual_seed(0)
model = nn.Linear(4, 1)
data = torch.utils.data.TensorDataset(torch.randn(2400, 4), torch.randn(2400, 1))
"""
LOOP = """
    opt = torch.optim.SGD(model.to(device).parameters(), 0.01)
    for x, y in DataLoader(data, 40):
        time.sleep(0.04)
        opt.zero_grad(); loss = (net(x.to(device)) - y.to(device)).square().mean()
        loss.backward(); opt.step()
    seen = [loss.item()]
    nb_ddp.log(rank_squared=rank**2); print("trained on", rank)
"""
BY_HAND = f"""
    net = DDP(model.to(device)){LOOP}
    parts = {{rank: rank}}
    open("log.txt", "w").write("each rank's")
    if rank: model.bias.data += 1
"""
CELLS = {
    "warnings": ("--profile" * ("profile" in features.REGISTERED), BY_HAND),
    "auto": ("--auto", f"\n    net = model{LOOP}"),
    "error": ("", "\n    share = [rank]\n    ratio = 1 / (rank - 1)"),
}
EXPECTED = {
    "warnings": ("Several ranks wrote", "its own part of parts", "steps/s", "check: drift"),
    "auto": ("60 model calls split among", "trained on 0", "steps/s"),
    "error": ("ZeroDivisionError", "`share` differs"),
}
REPORT = "nb_ddp.jupyter.current.session().last_run.report().as_json()"


def comparable(nb):
    """Without measured numbers, and without what belongs to the kernel that shows it."""
    report = json.loads(nb.value(f"__import__('json').dumps({REPORT})"))
    del report["transfer"], report["seconds"]
    report["points"].sort()
    report["paces"] = list(map(bool, report["paces"]))
    report["timing"] = [re.sub(r"[\d.,]+", "N", each) for each in report["timing"][:1]]
    report["displays"] = [each["text/plain"].split()[:3] for each in report["displays"]]
    if failure := report["failure"]:  # its last line says where the results are
        failure["text"] = failure["text"].partition("division by zero")[:2]
    text = json.dumps(report, indent=1).replace(str(nb.folder), "")
    return re.sub(r"(In ?\[\d+\],? )", "", text)


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("NB_DDP_RUNS", str(tmp_path / "runs"))


@pytest.mark.any_pool
@pytest.mark.slow("auto", "error")
@pytest.mark.slow_on_gpus
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", CELLS)
def test_foreground_background_and_attached_runs_give_one_report(new_notebook, ranks, name):
    flags, body = CELLS[name]

    def started(how, gate=""):
        nb = new_notebook()
        nb.run(BEFORE)
        source = f"%%ddp --{ranks.kind}s 2 {flags} {how}\n{gate}{textwrap.dedent(body)}"
        return nb, nb.attempt(source)

    def attached(is_running):
        first, cell = started("--detach", UNTIL_GO)
        first.kill()
        run, second = run_id(cell), new_notebook()
        if is_running:
            second.run(f"%ddp attach {run} --background")
        (first.folder / "go").touch()
        if not is_running:
            eventually(lambda: "not collected" in terminal("ls"))
        second.attempt("%ddp wait" if is_running else f"%ddp attach {run}")
        return comparable(second).replace(str(first.folder), "")

    expected = comparable(started("")[0])
    assert [words for words in EXPECTED[name] if words not in expected] == [], expected
    background = started("--background")[0]
    background.attempt("%ddp wait")
    assert comparable(background) == expected
    assert attached(is_running=True) == expected
    assert attached(is_running=False) == expected
