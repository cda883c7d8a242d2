"""A batch of one sample, with accumulation, as on a GPU that has room for no more."""

import peft
import trl

settings = trl.SFTConfig(per_device_train_batch_size=1, gradient_accumulation_steps=5, **SETTINGS)
trainer = trl.SFTTrainer("base", settings, train_dataset=data, peft_config=lora)
# %%
trainer.train()
# %%
trainer.save_model("final")
found = trainer.state.log_history, peft.load_peft_weights("final", "cpu")
found += (trainer.model.merge_and_unload().state_dict(),)
