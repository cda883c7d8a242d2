"""The model samples its own completions, and a function rewards them."""

import trl


def has_many_a(completions, **_):
    return [float(each.count("a")) for each in completions]


settings = trl.GRPOConfig(
    per_device_train_batch_size=8, num_generations=4, max_completion_length=5, **SETTINGS
)
prompts = data.rename_column("text", "prompt")
trainer = trl.GRPOTrainer("base", has_many_a, settings, train_dataset=prompts, peft_config=lora)
# %%
trainer.train()
# %%
found = trainer.state.log_history, trainer.model.state_dict()
