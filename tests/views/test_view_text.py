"""Progress bars and floods. These do not depend on the version of ipykernel."""

import re

import pytest
from saved_output import saved, size


@pytest.fixture(autouse=True)
def with_front_end(nb):
    nb.front_end = True
    yield
    nb.front_end = False


@pytest.mark.parametrize("where", ["kernel", "cell"])
@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_tqdm_gives_one_bar_per_loop(nb, module, where):
    imports = f"from {module} import tqdm, trange"
    nb.run(imports if where == "kernel" else "")
    source = f"""
        %%ddp --ranks 1
        {imports if where == "cell" else ""}
        for _ in tqdm(range(3), desc="outer", mininterval=0):
            for _ in trange(5, desc="inner", leave=False, mininterval=0): time.sleep(0.002)
        """
    bars = [line for line in saved(nb.run(source))[1] if "%|" in line]
    assert len(bars) == 1 and re.match(r"\[rank 1\] outer: 100%.* 3/3", bars[0])


@pytest.mark.parametrize("flag", ["", "--plain"])
@pytest.mark.slow("--plain")
def test_a_million_lines_leave_a_small_notebook(nb, flag):
    source = "for n in range(1_000_000): sys.stdout.write(f'{rank} <{n}>\\n')"
    cell = nb.run(f"%%ddp {flag}\nimport sys\n{source}")
    text = cell.text if flag else "\n".join(saved(cell)[1])
    assert size(cell) < 1_000_000
    for rank in (0, 1):
        assert f"[rank {rank}] {rank} <0>" in text and f"[rank {rank}] {rank} <999999>" in text
    assert "lines not shown: see `%ddp logs`" in text
    ending = nb.run("%ddp logs 1")
    assert ending.text.endswith("1 <999999>\n") and size(ending) < 1_000_000
    nb.run("%ddp logs 1 --save whole.log")
    whole = (nb.folder / "whole.log").read_bytes()
    assert whole.endswith("".join(f"1 <{n}>\n" for n in range(1_000_000)).encode())


@pytest.mark.parametrize("flag", ["", "--plain"])
def test_one_huge_line_is_cut(nb, flag):
    cell = nb.run(f"%%ddp --ranks 0 {flag}\nprint('x' * 100_000_000)\nprint('after')")
    text = cell.text if flag else "\n".join(saved(cell)[1])
    assert size(cell) < 1_000_000 and "x ... (line cut)\n[rank 0] after" in text


@pytest.mark.any_pool
def test_what_a_loop_prints_stands_above_its_bar(nb):
    nb.front_end = False
    cell = nb.run("""
        %%ddp
        from tqdm.auto import tqdm
        for at in tqdm(range(2), mininterval=0):
            print("step", at); tqdm.write("written"); print("two\\nlines"); print("open", end="")
        """)
    *lines, bar = [it.rstrip() for it in cell.lines(1)]
    assert lines == [it for at in "01" for it in (f"step {at}", "written", "two", "lines", "open")]
    assert bar.startswith("100%")


@pytest.mark.slow
def test_bars_stay_apart_once_wandb_listens_to_the_output(new_notebook):
    cell = new_notebook().run("""
        %%ddp --cpus 2
        from tqdm import tqdm
        import wandb.sdk.lib.console_capture
        for at in tqdm(range(2), mininterval=0): print("step", at)
        """)
    *lines, bar = [it.rstrip() for it in cell.lines(1)]
    assert lines == ["step 0", "step 1"] and "2/2" in bar
