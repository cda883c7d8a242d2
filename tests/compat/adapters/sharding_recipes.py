"""Frameworks that shard a model themselves, as recipes. They need GPUs."""

from recipes import DATA, LANGUAGE_MODEL, LIGHTNING_MODULE, MLP, recipe

HF = """
    args = TrainingArguments(**options, optim="adamw_torch", {})
    trainer = Trainer(model, args, train_dataset=table, data_collator=collator)
    trainer.train();
"""
ZERO = """dict(
        zero_optimization=dict(stage={}, stage3_param_persistence_threshold=0),
        train_micro_batch_size_per_gpu={}, gradient_accumulation_steps=1,
    )"""
LIGHTNING = """
    from lightning.pytorch.strategies import FSDPStrategy
    strategy = FSDPStrategy(auto_wrap_policy={nn.Linear})
    trainer = L.Trainer(devices=world_size, strategy=strategy, max_epochs=2, **quiet)
    trainer.fit(model, DataLoader(data, batch_size=4))
"""
ACCELERATE = """
    from accelerate import Accelerator, DeepSpeedPlugin
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config={}))
    opt = torch.optim.Adam(model.parameters(), 0.05)
    net, opt, loader = accelerator.prepare(model, opt, DataLoader(data, batch_size=4))
    for a, b in loader:
        accelerator.backward(mse(net(a), b)); opt.step(); opt.zero_grad()
"""
RECIPES = {
    "trainer_fsdp": recipe(LANGUAGE_MODEL, HF.format("fsdp=True")),
    "lightning_fsdp": recipe("import lightning as L", DATA, LIGHTNING_MODULE, LIGHTNING),
}
for stage in 1, 2, 3:
    setting = "deepspeed=" + ZERO.format(stage, "'auto'")
    RECIPES[f"deepspeed_trainer_{stage}"] = recipe(LANGUAGE_MODEL, HF.format(setting))
    RECIPES[f"deepspeed_accelerate_{stage}"] = recipe(
        DATA, MLP, ACCELERATE.format(ZERO.format(stage, 4))
    )
