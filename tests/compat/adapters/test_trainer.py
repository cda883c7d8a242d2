import re

import pytest
from steps import assert_in_step, interrupt, set_up, trains

pytestmark = pytest.mark.any_pool
TRAINER = "Trainer(model, args, train_dataset=table, data_collator=collator, {})"


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.slow_on_gpus
@pytest.mark.slow("False")
def test_f1_a_model_that_was_smoke_tested_in_the_kernel(nb, bf16):
    cell = set_up(nb, "trainer")
    nb.run(f"args = TrainingArguments(**options, use_cpu=True, bf16={bf16})")
    nb.run(f"trainer = {TRAINER.format('')}; trainer.train();")
    assert "stayed on the ranks" not in trains(nb, cell).text
    assert "<Trainer `trainer`, on " in nb.run("trainer").result


@pytest.mark.slow_on_gpus
def test_the_kernels_trainer_trains_as_one_that_the_ranks_have_made(nb, ranks):
    cell = set_up(nb, "trainer")
    nb.run("import copy; twin = copy.deepcopy(model)")
    trains(nb, cell)
    nb.run("model, twin, args = twin, model, TrainingArguments(**options)")
    nb.run(f"trainer = {TRAINER.format('')}")
    assert f"on each of {ranks.count} ranks" in trains(nb, "%%ddp\ntrainer.train();").text
    assert nb.value("same(weights(model), weights(twin))")
    assert nb.value("trainer.state.global_step, trainer.args is args") == (3, True)
    nb.run("found = trainer.predict(table).predictions")
    assert nb.value("len(found) == len(table)")
    nb.run("trainer.save_model('final'); saved = type(model).from_pretrained('final')")
    assert nb.value("same(weights(saved), weights(twin))")


@pytest.mark.slow_on_gpus
@pytest.mark.slow
def test_f2_arguments_made_in_the_kernel(nb, ranks, tmp_path):
    set_up(nb, "trainer")
    nb.run(f"""
        from transformers import TrainerCallback
        options.update(output_dir="{tmp_path}", save_strategy="steps", save_steps=3)
        args = TrainingArguments(**options)
    """)
    cell = f"%%ddp\ntrainer = {TRAINER.format('')}\ntrainer.train();"
    trains(nb, cell)
    everyone = range(ranks.count)
    seen = nb.on_ranks("args.world_size, args.should_save, args.device.type")
    assert seen == [(ranks.count, rank == 0, ranks.device_type) for rank in everyone]
    assert nb.value("args.world_size") == 1
    saved = {path.name for path in (tmp_path / "checkpoint-3").iterdir()}
    assert {"model.safetensors", "rng_state_0.pth", "rng_state_1.pth"} <= saved
    nb.run("args.max_steps = 5")
    trains(nb, cell.replace("train()", "train(resume_from_checkpoint=True)"))
    seen = nb.on_ranks("trainer.state.global_step, args.process_index")
    assert seen == [(5, rank) for rank in everyone]


@pytest.mark.slow
def test_it_trains_again_after_an_error_and_after_an_interrupt(nb):
    cell = set_up(nb, "trainer")
    nb.run("""
        from transformers import TrainerCallback
        class Trouble(TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                if state.global_step == 1 and args.process_index == 1:
                    act()
    """)
    troubled = cell.replace("collator)", "collator, callbacks=[Trouble()])")
    nb.run("def act(): raise KeyError('label')")
    assert "rank 1 raised KeyError" in nb.fails(troubled, "RankError").traceback
    nb.run("def act(): pass")
    trains(nb, "%%ddp --in act\ntrainer.train();")
    nb.run("def act(): print('under way'); time.sleep(600)")
    interrupt(nb, troubled)
    trains(nb, cell)


@pytest.mark.slow_on_gpus
def test_an_interrupt_of_healthy_training_leaves_a_whole_step(nb):
    cell = set_up(nb, "trainer")
    nb.run("""
        import copy
        from transformers import TrainerCallback
        twin = copy.deepcopy(model)
        class Announce(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 2: print("under way")
    """)
    train = """%%ddp
args = TrainingArguments(**options | dict(max_steps={}, lr_scheduler_type="constant"))
trainer = Trainer({}, args, train_dataset=table, data_collator=collator, callbacks=[Announce()])
trainer.train();
"""
    interrupt(nb, train.format(100_000, "model"))
    assert_in_step(nb)
    (steps,) = set(nb.on_ranks("int(trainer.optimizer.state[model.lm_head.weight]['step'])"))
    nb.run(train.format(steps, "twin"))
    assert steps >= 2 and nb.value("same(weights(model), weights(twin))")
    trains(nb, cell)


@pytest.mark.slow_on_gpus
def test_with_lora_only_the_adapters_come_back(nb):
    cell = set_up(nb, "lora")
    nb.run("%config DDP.return_limit = 300_000")
    assert nb.value("sum(each.nbytes for each in model.parameters())") > 1_500_000
    ran = trains(nb, cell)
    assert re.search(r"back: .*model", ran.text) and "stayed on the ranks" not in ran.text
    changed = "[n for (n, p), q in zip(model.named_parameters(), before) if not torch.equal(p, q)]"
    assert all("lora_" in name for name in nb.value(changed))
    prompt = "tokenizer('a b', return_tensors='pt')"
    assert nb.value(f"model.generate(**{prompt}, min_length=5, max_length=5).shape[1]") == 5


def test_a_device_map_puts_each_ranks_copy_on_its_own_device(nb):
    set_up(nb, "trainer")
    nb.run("model.save_pretrained('base')")
    nb.run("""%%ddp
        maps = "auto", {"": 0}, "cuda:0", {"transformer": 0, "lm_head": 1}
        loaded = [GPT2LMHeadModel.from_pretrained("base", device_map=it) for it in maps]
        are_here = {it.device == device for each in loaded for it in each.parameters()}
        del loaded
    """)
    assert all(each == {True} for each in nb.on_ranks("are_here"))


def test_a_weight_that_only_moved_is_copied_in_the_kernel_and_leaves_its_aliases_behind(nb):
    nb.run("%config DDP.return_limit = 100_000")
    nb.run("model = nn.Linear(512, 512); old = model.weight.detach(); values = old.clone()")
    cell = nb.run("%%ddp\nmodel.weight.data = model.weight.data.clone()")
    assert "back: model" in cell.text
    assert nb.value("torch.equal(model.weight, values)")
    nb.run("%%ddp\nmodel.weight.data.zero_();")
    assert nb.value("torch.equal(old, values) and not model.weight.any().item()")
