"""GPT-2 with LoRA adapters and gradient checkpointing, saved and then asked to generate."""

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, default_data_collator

rows = []
for i in range(30):
    n = 5 + i % 4
    ids = [2 + (i + j) % 14 for j in range(n)] + [0] * (8 - n)
    labels = [t if 2 <= j < n else -100 for j, t in enumerate(ids)]
    rows.append({"input_ids": ids, "attention_mask": [int(t > 0) for t in ids], "labels": labels})
loader = DataLoader(rows, batch_size=8, shuffle=True, collate_fn=default_data_collator)
config = GPT2Config(
    vocab_size=16,
    n_positions=16,
    n_embd=16,
    n_layer=2,
    n_head=2,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=1,
    use_cache=False,
)
base = GPT2LMHeadModel(config)
base.gradient_checkpointing_enable()
base.enable_input_require_grads()
lora = LoraConfig(
    r=2, lora_alpha=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
)
model = get_peft_model(base, lora).to(where)
# %%
model.print_trainable_parameters()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
for epoch in range(2):
    model.train()
    total = 0
    for batch in loader:
        batch = {k: v.to(where) for k, v in batch.items()}
        loss = model(**batch).loss
        total += loss.detach()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"epoch {epoch} perplexity {torch.exp(total / len(loader)):.3f}")
model.save_pretrained("adapter")
model.eval()
prompts = torch.tensor([[2, 3, 4], [7, 8, 9], [5, 6, 7]]).to(where)
generated = model.generate(
    input_ids=prompts,
    attention_mask=torch.ones_like(prompts),
    max_new_tokens=4,
    do_sample=False,
    use_cache=True,
)
print(generated.tolist())
