"""A framework's trainer goes on through the framework's own checkpoint."""

from importlib.util import find_spec

import pytest
import twins

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

HUGGING_FACE = """
import transformers as hf
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))
rows = [dict(input_ids=it, labels=it) for it in torch.randint(20, (96, 6))]
def trainer_of(model, steps, **more):
    settings = hf.TrainingArguments(
        "out", per_device_train_batch_size=4, max_steps=steps, save_strategy="no", report_to=[],
        disable_tqdm=True, logging_steps=1, use_cpu=not torch.cuda.is_available(), **more
    )
    return hf.Trainer(model, settings, train_dataset=rows)
"""
TRAIN = """
trainer = trainer_of(model, 45); trainer.train()
losses = [it["loss"] for it in trainer.state.log_history if "loss" in it]; del trainer
"""
FOLDS = """
models = []
for fold in range(2):
    trainer_of(net := copy.deepcopy(model), 15 + 20 * fold).train(); models.append(net)
"""
LIGHTNING = """
import lightning as L
random.seed(0)  # its first import draws
class Lit(L.LightningModule):
    def __init__(self): super().__init__(); self.net = make()
    def training_step(self, batch, _): return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 0.01)
class Stream(IterableDataset):
    def __iter__(self): return (data[at] for at in torch.randperm(52).tolist())
model = Lit()
"""
FIT = """
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = L.Trainer(max_steps=45, accumulate_grad_batches=BATCHES, **quiet)
trainer.fit(model, LOADER)
steps = trainer.global_step; del trainer
"""


@pytest.mark.parametrize("flags", ["", "--auto", "--auto --shard"])
@pytest.mark.feature("auto")
def test_hugging_faces_trainer(kernel, ranks, flags):
    twins.assert_resumes_exactly(kernel, f"{flags} --{ranks.kind}s 2", TRAIN, HUGGING_FACE)


def test_a_trainers_mean_losses_cover_the_steps_before_the_checkpoint(kernel, ranks):
    source = """
        trainer = trainer_of(model, 45, gradient_accumulation_steps=2)
        trainer.args.logging_steps = 17; mean = trainer.train().training_loss
        losses = [round(it["loss"], 5) for it in trainer.state.log_history if "loss" in it]
        mean = round(mean, 5); del trainer
    """
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", source, HUGGING_FACE)


def test_a_trainer_for_each_fold(kernel, ranks):
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", FOLDS, HUGGING_FACE)


def test_a_trainer_from_an_earlier_cell_goes_on_unless_its_data_has_changed(kernel, ranks):
    flags, before = f"--{ranks.kind}s 2", f"{HUGGING_FACE}trainer = trainer_of(model, 45)"
    expected = twins.undisturbed(kernel, flags, "trainer.train();", before)
    folder = twins.killed(kernel, flags, "trainer.train();", before)
    twins.begin(kernel, f"{before}; rows.reverse()", folder)
    assert "`trainer` has changed" in kernel.fails("%ddp resume", "StateError").traceback
    twins.begin(kernel, before, folder, seed=1)
    assert "Going on from step" in kernel.run("%ddp resume").text
    twins.assert_same(kernel, expected)


@pytest.mark.parametrize("place", ["memory", "files"])
@pytest.mark.feature("auto")
def test_rows_that_an_earlier_training_has_chosen_stay(kernel, ranks, place):
    before = f"""{HUGGING_FACE}from datasets import Dataset, load_from_disk
if not os.path.exists("table"): Dataset.from_list(rows).save_to_disk("table")
table = load_from_disk("table", keep_in_memory={place == "memory"})"""
    source = """
        trainer_of(model, 10).train(); model.eval()
        with torch.no_grad():
            guesses = model(torch.tensor(table[:]["labels"]).to(model.device)).logits.argmax(-1)
        made = table.map(lambda row, at: {"labels": guesses[at].tolist()}, with_indices=True)
        second = trainer_of(model, 35); second.train_dataset = made; second.train()
        found = made[:]["labels"]; del second
    """
    twins.assert_resumes_exactly(kernel, f"--auto --{ranks.kind}s 2", source, before)


def test_a_trainer_has_the_settings_that_a_sweep_has_chosen(kernel, ranks):
    source = """
        scores = {}
        for decay in 0.0, 0.5:
            scores[decay] = trainer_of(copy.deepcopy(model), 4, weight_decay=decay).train()[1]
        loss = trainer_of(copy.deepcopy(model), 6).train()[1]
        trainer_of(model, 15 * len(scores), max_grad_norm=loss / scores[0.5] / 9).train();
    """
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", source, HUGGING_FACE)


def test_an_earlier_trainer_has_its_own_model_and_history(kernel, ranks):
    source = """
        first = trainer_of(copy.deepcopy(model), 10); first.train(); trainer_of(model, 35).train()
        found = first.model, [it.get("loss") for it in first.state.log_history]; del first
    """
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", source, HUGGING_FACE)


@pytest.mark.parametrize("flags", ["", "--auto"])
@pytest.mark.parametrize(
    ("loader", "batches"),
    [
        ("DataLoader(data, 4, shuffle=True)", 1),
        ("DataLoader(data, 4, shuffle=True, num_workers=1)", 5),
        ("DataLoader(Stream(), 4)", 1),
    ],
)
@pytest.mark.feature("auto")
def test_lightning(kernel, ranks, flags, loader, batches):
    source = FIT.replace("LOADER", loader).replace("BATCHES", str(batches))
    twins.assert_resumes_exactly(kernel, f"{flags} --{ranks.kind}s 2", source, LIGHTNING)


CALLBACKS = """
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
class Tired(Lit):
    def training_step(self, batch, _):
        self.log("score", float(abs(self.global_step - 14)))
        return super().training_step(batch, _)
    def configure_optimizers(self):
        opt = super().configure_optimizers()
        cycle = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=60)
        return [opt], [dict(scheduler=cycle, interval="step")]
model = Tired()
"""
WITH_CALLBACKS = """
stop = EarlyStopping("score", patience=6, check_on_train_epoch_end=True)
trainer = L.Trainer(
    max_steps=60, callbacks=[stop], enable_checkpointing=False, enable_progress_bar=False,
    logger=CSVLogger("logs", "", "", flush_logs_every_n_steps=5), log_every_n_steps=1,
)
trainer.fit(model, DataLoader(TensorDataset(X, Y), 24))
steps = trainer.global_step; del trainer, stop
with open("logs/metrics.csv") as file: rows = file.read()
"""


@pytest.mark.feature("auto")
def test_lightning_with_early_stopping_a_schedule_and_a_table(kernel, ranks):
    flags, before = f"--auto --{ranks.kind}s 2", LIGHTNING + CALLBACKS
    twins.assert_resumes_exactly(kernel, flags, WITH_CALLBACKS, before, step=22)
    assert kernel.value("steps") < 60


ZERO = """dict(
    zero_optimization=dict(stage={}, stage3_param_persistence_threshold=0),
    train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=1,
)"""
WITH_ACCELERATE = """
from accelerate import Accelerator, DeepSpeedPlugin
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=ZERO))
opt = torch.optim.Adam(model.parameters(), 0.01)
net, opt, loader = accelerator.prepare(model, opt, DataLoader(TensorDataset(X, Y), 4))
for epoch in range(4):
    for x, y in loader:
        accelerator.backward(loss := F.cross_entropy(net(x), y)); opt.step(); opt.zero_grad()
        losses.append(loss.item())
del net, opt, loader, accelerator
"""


@pytest.mark.gpu_pool
def test_a_trainer_with_its_own_fsdp(kernel):
    source = TRAIN.replace("45", "45, fsdp=True")
    twins.assert_resumes_exactly(kernel, "--gpus 2", source, HUGGING_FACE)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("through", ["trainer", "accelerate"])
@pytest.mark.gpu_pool
def test_deepspeed(kernel, through, stage):
    if not find_spec("deepspeed"):
        pytest.skip("scripts/test_versions.sh libraries runs them")
    source, before = WITH_ACCELERATE, ""
    if through == "trainer":
        source, before = (
            TRAIN.replace("45", "45, optim='adamw_torch', deepspeed=ZERO"),
            HUGGING_FACE,
        )
    twins.assert_resumes_exactly(
        kernel, "--gpus 2", source.replace("ZERO", ZERO.format(stage)), before
    )


RECORDS = """
import torchmetrics
class Keeping(Lit):
    def __init__(self):
        super().__init__(); self.seen, self.scores = [], []
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    def training_step(self, batch, _):
        loss = F.cross_entropy(guess := self.net(batch[0]), batch[1])
        self.accuracy.update(guess, batch[1]); self.seen.append(loss.detach())
        return loss
    def on_train_epoch_end(self): self.scores.append(self.accuracy.compute()); self.accuracy.reset()
class Counting(L.Callback):
    count = 0
    def on_train_batch_end(self, *_): self.count += 1
model, counting = Keeping(), Counting()
"""


@pytest.mark.parametrize("flags", ["", "--auto"])
@pytest.mark.feature("auto")
def test_a_lightning_module_keeps_its_own_lists_and_metrics(kernel, ranks, flags):
    source = FIT.replace("LOADER", "DataLoader(data, 4)").replace(
        "BATCHES", "1, callbacks=counting"
    )
    source += "found = model.seen, model.scores, counting.count"
    twins.assert_resumes_exactly(kernel, f"{flags} --{ranks.kind}s 2", source, LIGHTNING + RECORDS)


CALLED_BACK = {
    "Lightning": (LIGHTNING, """
        class Noting(L.Callback):
            def on_train_start(self, *_): self.steps = []
            def on_train_batch_end(self, trainer, *_): self.steps.append(trainer.global_step)
            def on_train_epoch_start(self, trainer, _): self.steps.append(-trainer.current_epoch)
        trainer = L.Trainer(max_steps=60, callbacks=[Noting()], logger=False)
        trainer.fit(model, DataLoader(data, 4)); found = trainer.callbacks[0].steps; del trainer
    """),
    "Hugging Face": (HUGGING_FACE, """
        class Noting(hf.TrainerCallback):
            def on_train_begin(self, *_, **__): self.steps = []
            def on_step_end(self, args, state, *_, **__): self.steps.append(state.global_step)
        trainer = trainer_of(model, 45); trainer.add_callback(Noting()); trainer.train()
        found = trainer.callback_handler.callbacks[-1].steps; del trainer
    """),
}  # fmt: skip


@pytest.mark.parametrize("framework", CALLED_BACK)
def test_a_callback_that_only_the_trainer_holds_keeps_its_state(kernel, ranks, framework):
    before, source = CALLED_BACK[framework]
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", source, before)


def test_a_checkpoint_at_an_epochs_end_loses_no_evaluation(kernel, ranks):
    source = """
        class Noting(hf.TrainerCallback):
            def on_epoch_begin(self, args, state, *_, **__): self.begun.append(state.global_step)
        (noting := Noting()).begun = []
        trainer = trainer_of(model, 45); trainer.args.eval_strategy = "epoch"
        trainer.train_dataset = trainer.eval_dataset = rows[:8]
        trainer.add_callback(noting); trainer.train()
        losses = [it["eval_loss"] for it in trainer.state.log_history if "eval_loss" in it]
        assert len(losses) == 45; del trainer
    """
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", source, HUGGING_FACE)


KEPT_TRAINERS = {
    "a list of them, and a rate that each score changes": (HUGGING_FACE, """
        class Own(hf.Trainer): pass
        trainers, rate = [], 1e-3
        for fold in range(4):
            trainer = trainer_of(copy.deepcopy(model), 8, learning_rate=rate)
            if fold % 2: trainer = Own(trainer.model, trainer.args, train_dataset=rows)
            rate *= trainer.train().training_loss; trainers.append(trainer)
        trainers[0].args.max_steps = 2; trainers[0].train()
        found = [(it.model, it.args.learning_rate, it.state.global_step) for it in trainers]
        del trainer, trainers
    """),
    "the best of a sweep that has ended": (HUGGING_FACE, """
        best, lowest, decay = None, 99, 0
        while decay < 3:
            trainer = trainer_of(copy.deepcopy(model), 4, learning_rate=[0, 0.03, 1e-4][decay])
            if (loss := trainer.train().training_loss) < lowest: best, lowest = trainer, loss
            decay += 1
        trainer_of(model, 30).train()
        found = best.model, best.args.learning_rate; del best, trainer
    """),
    "one that only predicts": (HUGGING_FACE, """
        found = []
        for fold in range(3):
            trainer_of(net := copy.deepcopy(model), 15).train()
            judge = trainer_of(net, 1); found.append(judge.evaluate(rows[:8])["eval_loss"])
        del judge
    """),
    "Lightning's": (f"{LIGHTNING}{CALLBACKS}model = nn.Identity()", """
        trainers = []
        for fold in range(3):
            trainer = L.Trainer(max_epochs=3, logger=False, default_root_dir=f"fold{fold}")
            trainer.fit(Tired(), DataLoader(data, 10)); trainers.append(trainer)
        found = [
            (it.lightning_module, it.callback_metrics, it.global_step, it.current_epoch)
            for it in trainers
        ], [os.path.relpath(it.checkpoint_callback.best_model_path) for it in trainers]
        found += trainers[0].optimizers[0], all(map(os.path.exists, found[1]))
        del trainer, trainers
    """),
}  # fmt: skip


@pytest.mark.parametrize("flags", ["", "--auto"])
@pytest.mark.parametrize("shape", KEPT_TRAINERS)
@pytest.mark.feature("auto")
def test_the_trainers_of_earlier_iterations_come_back(kernel, ranks, shape, flags):
    before, source = KEPT_TRAINERS[shape]
    twins.assert_resumes_exactly(kernel, f"{flags} --{ranks.kind}s 2", source, before)


def test_a_trainer_that_an_earlier_step_has_made_is_named_before_anything_runs(kernel, ranks):
    source = """
        opt, judges = torch.optim.SGD(model.to(device).parameters(), 0.01), []
        for at in range(45):
            ids = rows[at]["labels"][None].to(device)
            model(ids, labels=ids).loss.backward(); opt.step()
            if at == 2: judges.append(trainer_of(model, 1))
    """
    twins.begin(
        kernel, HUGGING_FACE, twins.killed(kernel, f"--{ranks.kind}s 2", source, HUGGING_FACE)
    )
    said = kernel.fails("%ddp resume", "StateError").traceback
    assert "an earlier step has made a `Trainer`" in said and "`from_checkpoint` has" in said
