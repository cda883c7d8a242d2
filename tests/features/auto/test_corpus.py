from pathlib import Path
import oracle, pytest
pytestmark = pytest.mark.any_pool
CORPUS = {it.stem: it.read_text().split("# %%\n") for it in sorted(Path(__file__).with_name("corpus").glob("*.py"))}
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", CORPUS)
def test_it(auto_notebook, ranks, name, lazy):
    found = oracle.run_both(auto_notebook, ranks, *CORPUS[name], lazy=lazy, tolerance=1e-5 if name=="gpt2_lora" else 1e-8)
    with open("/tmp/shares", "a") as f: print(name, lazy, [round(s,2) for s in found.shares], found.notices, file=f)
