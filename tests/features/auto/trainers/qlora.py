"""LoRA on a model in 4 bits, with checkpointing and an 8-bit optimizer."""

import peft
import torch
import transformers as hf
import trl

four_bits = hf.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)
model = hf.AutoModelForCausalLM.from_pretrained(
    "base", quantization_config=four_bits, device_map="auto"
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
