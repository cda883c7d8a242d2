"""Libraries that the other tests do without. `scripts/test_versions.sh libraries` installs them.

The oracle is the same notebook with no magic.
"""

import oracle
import pytest
from test_auto import BEFORE
from test_trainers import FOLDER

pytest.importorskip("ultralytics", reason="scripts/test_versions.sh libraries runs them")
pytestmark = [pytest.mark.any_pool, pytest.mark.slow, pytest.mark.timeout(600)]

WRITES = {
    "cv2": "cv2.imwrite('a.png', image.numpy()); print(cv2.imread('a.png').sum())",
    "torchvision": (
        "torchvision.io.write_png(image[None], 'a.png')\n"
        "print(torchvision.io.read_image('a.png').sum())"
    ),
    "duckdb": (
        """duckdb.execute(f"COPY (SELECT {step} AS at, 'b.csv' AS name) TO 'a.csv'")\n"""
        """print(duckdb.sql("SELECT * FROM 'a.csv'").fetchall())"""
    ),
    "polars": "polars.DataFrame(rows).write_csv('a.csv'); print(polars.read_csv('a.csv').shape)",
    "soundfile": ("soundfile.write('a.wav', rows, 8000); print(soundfile.read('a.wav')[0].shape)"),
    "faiss": (
        "index = faiss.IndexFlatL2(6); index.add(rows); faiss.write_index(index, 'a.index')\n"
        "print(faiss.read_index('a.index').ntotal)"
    ),
    "lightgbm": (
        "lightgbm.train(dict(verbose=-1, num_threads=1), lightgbm.Dataset(rows, rows[:, 0]), 2)"
        ".save_model('a.txt'); print(lightgbm.Booster(model_file='a.txt').num_trees())"
    ),
    "xgboost": (
        "xgboost.train(dict(nthread=1), xgboost.DMatrix(rows, rows[:, 0]), 2).save_model('a.json')"
        "\nprint(xgboost.Booster(model_file='a.json').num_features())"
    ),
}


@pytest.mark.parametrize("library", WRITES)
def test_what_native_code_writes_can_be_read_and_removed_at_once(auto_notebook, ranks, library):
    write = WRITES[library].replace("\n", "; ")
    source = f"""
        def store(step):
            rows, image = (X + step).float().numpy(), (X * step).to(torch.uint8)
            {write}
            print(name := os.listdir()); os.remove(*name)
        fit(model, sgd(model), loader)
        for step in range(30): store(step)
        """
    oracle.run_both(auto_notebook, ranks, f"{BEFORE}\nimport {library}", source)


def test_the_times_that_a_library_notes_are_no_difference(auto_notebook, ranks):
    auto_notebook.run(f"where = 'cpu'\n{BEFORE}\nimport optuna; optuna.logging.set_verbosity(0)")
    source = f"""%%ddp --auto --{ranks.kind}s 2
where = device; model.to(where)
def objective(trial):
    fit(model, torch.optim.SGD(model.parameters(), trial.suggest_float("rate", 0, 0.1)), loader)
    return trial.number
study = optuna.create_study(); study.optimize(objective, 2)
from types import SimpleNamespace; own = SimpleNamespace(process=os.getpid(), time=0)"""
    said = auto_notebook.run(source).text
    assert "`own`" in said and "`study`" not in said, said


def test_torchinfo_prints_its_summary_once(auto_notebook, ranks):
    source = (
        "print(torchinfo.summary(model, input_data=X.to(where))); fit(model, sgd(model), loader)"
    )
    found = oracle.run_both(auto_notebook, ranks, f"{BEFORE}\nimport torchinfo", source)
    assert found.cell.text.count("Total params") == 1


def test_mlflow_gets_one_run(auto_notebook, ranks):
    nb = auto_notebook
    nb.clear(), oracle.begin_in(nb, ranks, BEFORE)
    nb.run("os.environ['MLFLOW_TRACKING_URI'] = f'sqlite:///{os.getcwd()}/runs.db'; import mlflow")
    nb.run(f"""%%ddp --auto {ranks.flag}
with mlflow.start_run():
    for step in range(3): fit(model, sgd(model), loader); mlflow.log_metric("n", step, step)""")
    nb.run("client = mlflow.MlflowClient(); (run,) = client.search_runs(['0'])")
    logged = "[it.value for it in client.get_metric_history(run.info.run_id, 'n')]"
    assert nb.value(logged) == [0, 1, 2]


@pytest.mark.parametrize(("name", "tolerance"), [("learner", 1e-3), ("yolo", 2e-2)])
def test_a_trainer_gives_the_run_of_one_device(auto_notebook, ranks, name, tolerance):
    nb = auto_notebook
    make, train, look = (FOLDER / f"{name}.py").read_text().split("# %%\n")
    for magic in "", f"%%ddp --auto {ranks.flag}\n":
        nb.clear(), oracle.begin_in(nb, ranks, make, "float32")
        cell = nb.run(magic + train, deadline=280)
        nb.run(look if magic else f"{look}oracle.note_found(found)")
    assert nb.value(f"oracle.compare_found(found, {tolerance})") == []
    assert cell.warnings == [] and "split among" in cell.text, cell.text


@pytest.mark.gpu_pool
def test_a_learner_of_the_kernels_gives_the_distributed_run_of_one_that_the_ranks_make(
    auto_notebook, ranks
):
    nb, found = auto_notebook, []
    make = (FOLDER / "learner.py").read_text().split("# %%\n")[0]
    first = f"import fastai.distributed\n{make}\ndata.train.shuffle = False"
    again = """
data = DataLoaders.from_dsets(rows[:32], rows[32:], bs=8, num_workers=0, shuffle=False)
learn = Learner(data, model, CrossEntropyLossFlat(), metrics=accuracy)"""
    train = "with learn.distrib_ctx(sync_bn=False): learn.fit(2, 1e-2)"
    nb.run(f"%ddp start --gpus {ranks.count} --discard")  # fastai calls `.cuda()` itself
    for there in again, "":
        nb.clear(), oracle.begin_in(nb, ranks, first, "float32")
        cell = nb.run(f"%%ddp{there}\n{train}")
        # The kernel's loaders name the first GPU, as they would in a script.
        assert all("on cuda:0" in each for each in cell.warnings), cell.text
        found.append(nb.on_ranks("model[2].bias.tolist()"))
    assert found[1] == [pytest.approx(found[0][0], abs=1e-5)] * ranks.count
