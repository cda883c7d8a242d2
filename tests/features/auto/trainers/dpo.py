"""Preference tuning, against a frozen reference model."""

import datasets
import transformers as hf
import trl

model, reference = (hf.AutoModelForCausalLM.from_pretrained("base") for _ in range(2))
pairs = {"prompt": texts, "chosen": [" a b"] * 16, "rejected": [" c d e"] * 16}
settings = trl.DPOConfig(per_device_train_batch_size=4, **SETTINGS)
pairs = datasets.Dataset.from_dict(pairs)
trainer = trl.DPOTrainer(
    model, reference, settings, train_dataset=pairs, processing_class=tokenizer
)
# %%
trainer.train()
# %%
found = trainer.state.log_history, model.state_dict()
