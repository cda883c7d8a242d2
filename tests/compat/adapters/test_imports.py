import pytest


def test_code_that_a_library_writes_is_not_taken_for_an_edited_module(nb, tmp_path):
    nb.run(f"""
        %%ddp
        import sys, pathlib
        from torch._inductor.codecache import PyCodeCache
        PyCodeCache.load(f"made_at = {{time.time()}}, {{rank}}");
        pathlib.Path(f"{tmp_path}/written{{rank}}.py").write_text("")
        sys.path.append("{tmp_path}"); __import__(f"written{{rank}}"); sys.path.pop();
    """)
    assert "reloaded" not in nb.run("%%ddp\npass").text


@pytest.mark.slow
def test_no_library_is_imported_until_a_cell_does_and_then_its_adapter_acts_at_once(new_notebook):
    nb = new_notebook()
    nb.run("import sys")
    nb.run("%%ddp --cpus 2\nmodel = DDP(nn.Linear(1, 1))")
    libraries = {"accelerate", "lightning", "pytorch_lightning", "transformers", "wandb"}
    loaded = f"sorted(sys.modules.keys() & {libraries})"
    assert [nb.value(loaded), *nb.on_ranks(loaded)] == [[], [], []]
    assert nb.on_ranks("__import__('accelerate').Accelerator().num_processes") == [2, 2]
