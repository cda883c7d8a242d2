"""TRL loads the model by its name, and adds LoRA."""

import peft
import trl

settings = trl.SFTConfig(per_device_train_batch_size=4, gradient_accumulation_steps=2, **SETTINGS)
trainer = trl.SFTTrainer("base", settings, train_dataset=data, peft_config=lora)
# %%
trainer.train()
# %%
trainer.save_model("final")
found = trainer.state.log_history, peft.load_peft_weights("final", "cpu")
found += (trainer.model.merge_and_unload().state_dict(),)
