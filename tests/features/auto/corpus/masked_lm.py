"""A masked language model, with the masking in collate_fn, saved and loaded back."""

import math

import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForMaskedLM

PAD, MASK, VOCAB = 0, 1, 14
sentences = [2 + (torch.arange(5 + i % 5) + i) % 12 for i in range(50)]


def collate(batch):
    ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
    chosen = torch.bernoulli(torch.full(ids.shape, 0.25)).bool() & (ids != PAD)
    chosen[0, 0] = True
    labels = ids.masked_fill(~chosen, -100)
    ids[chosen & (torch.rand(ids.shape) < 0.8)] = MASK
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


train_loader = DataLoader(sentences[:37], batch_size=8, shuffle=True, collate_fn=collate)
eval_loader = DataLoader(sentences[37:], batch_size=8, collate_fn=collate)
config = BertConfig(
    vocab_size=VOCAB,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=16,
    max_position_embeddings=10,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
model = BertForMaskedLM(config).to(where)
# %%
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
for epoch in range(2):
    model.train()
    for batch in train_loader:
        outputs = model(**{k: v.to(where) for k, v in batch.items()})
        outputs[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    losses = []
    for batch in eval_loader:
        with torch.no_grad():
            outputs = model(**{k: v.to(where) for k, v in batch.items()})
        losses.append(outputs["loss"].repeat(len(batch["labels"])))
    print(f"epoch {epoch} perplexity {math.exp(torch.cat(losses).mean()):.3f}")
model.save_pretrained("mlm")
reloaded = BertForMaskedLM.from_pretrained("mlm").to(where)
print(
    "fills:",
    reloaded(torch.tensor([[2, 3, MASK, 5]]).to(where)).logits[0, 2].topk(3).indices.tolist(),
)
