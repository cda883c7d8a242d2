"""LoRA on a model in 8 bits, with an 8-bit optimizer."""

import peft
import torch
import transformers as hf
import trl

eight_bits = hf.BitsAndBytesConfig(load_in_8bit=True)
model = hf.AutoModelForCausalLM.from_pretrained(
    "base", quantization_config=eight_bits, device_map="auto"
)
model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora)
settings = trl.SFTConfig(per_device_train_batch_size=4, optim="adamw_8bit", **SETTINGS)
trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
# %%
trainer.train()
# %%
trainer.save_model("final")
found = trainer.state.log_history, peft.load_peft_weights("final", "cpu")
found += (model.eval()(torch.tensor([[2, 3, 4]], device=model.device)).logits,)
