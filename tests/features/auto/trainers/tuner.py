"""A class of the user's own holds the trainer, and asks the model before and after."""

import torch
import trl


class Tuner:
    def __init__(self):
        self.model = hf.AutoModelForCausalLM.from_pretrained("base", device_map=where)
        self.before = self.ask()
        settings = trl.SFTConfig(per_device_train_batch_size=4, **SETTINGS)
        self.trainer = trl.SFTTrainer(self.model, settings, train_dataset=data, peft_config=lora)

    def ask(self):
        prompt = torch.tensor([[2, 3]], device=self.model.device)
        return self.model.generate(prompt, max_new_tokens=4, do_sample=False).tolist()


tuner = Tuner()
# %%
tuner.trainer.train()
# %%
found = tuner.trainer.state.log_history, tuner.model.state_dict(), tuner.before, tuner.ask()
