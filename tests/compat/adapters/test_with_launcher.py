"""These replace the pool with a rehearsal, so the file's name puts them last."""

import pytest
from recipes import DATA, MLP
from steps import trains


@pytest.fixture
def launched(nb):
    if nb.value("torch.cuda.is_available()"):
        pytest.skip("`num_processes` means GPUs here")
    nb.run(DATA + MLP)
    nb.run("""
        from nb_ddp import notebook_launcher
        def train(model, lr):
            from accelerate import Accelerator
            accelerator = Accelerator()
            print(accelerator.num_processes, accelerator.mixed_precision)
            opt = torch.optim.SGD(model.parameters(), lr)
            model, opt, loader = accelerator.prepare(model, opt, DataLoader(data, batch_size=4))
            for a, b in loader:
                opt.zero_grad(); accelerator.backward(mse(model(a), b)); opt.step()
            accelerator.end_training()
            return accelerator
    """)
    return nb


def test_notebook_launcher(launched):
    call = "notebook_launcher(train, (model, 0.1), num_processes=2, use_port='29501', {})"
    assert trains(launched, call.format("mixed_precision='bf16'")).lines(1) == ["2 bf16"]
    assert trains(launched, call.format("")).lines(1) == ["2 no"]
    assert "--hosts a,b" in launched.fails(call.format("num_nodes=2"), "PreflightError").traceback
    assert "fp16" in launched.fails(call.format("mixed_precision='half'"), "ValueError").traceback


def test_notebook_launcher_restarts(launched):
    launched.run("tries = []\ndef flaky(): tries.append(1); assert len(tries) > 2")
    launched.fails("notebook_launcher(flaky, max_restarts=1)", "RankError")
    launched.run("tries.clear(); notebook_launcher(flaky, max_restarts=5)")
    assert launched.value("len(tries)") == 3


def test_notebook_launcher_has_accelerates_parameters(nb):
    nb.run("import accelerate, inspect")
    ours, theirs = (
        nb.value(f"[(p.name, repr(p.default)) for p in inspect.signature({f}).parameters.values()]")
        for f in ("nb_ddp.notebook_launcher", "accelerate.notebook_launcher")
    )
    assert ours == theirs
