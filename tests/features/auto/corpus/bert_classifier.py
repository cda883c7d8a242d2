"""BERT fine-tuned with labels, a warm-up schedule and no weight decay on biases."""

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, TensorDataset
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

mask = (torch.arange(8) < torch.randint(3, 9, (56, 1))).long()
ids = torch.randint(1, 12, (56, 8)) * mask
train_set, val_set = torch.utils.data.random_split(
    TensorDataset(ids, mask, (ids[:, 0] > 5).long()), [43, 13]
)
train_loader = DataLoader(train_set, sampler=RandomSampler(train_set), batch_size=8)
val_loader = DataLoader(val_set, sampler=SequentialSampler(val_set), batch_size=8)
config = BertConfig(
    vocab_size=12,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=16,
    max_position_embeddings=8,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
model = BertForSequenceClassification(config).to(where)
# %%
plain = [p for n, p in model.named_parameters() if "bias" in n or "LayerNorm" in n]
decayed = [p for n, p in model.named_parameters() if "bias" not in n and "LayerNorm" not in n]
optimizer = torch.optim.AdamW(
    [{"params": decayed}, {"params": plain, "weight_decay": 0.0}], lr=0.02, eps=1e-4
)
scheduler = get_linear_schedule_with_warmup(optimizer, 2, 2 * len(train_loader))
stats = []
for epoch in range(2):
    model.train()
    total = 0
    for batch in train_loader:
        b_ids, b_mask, b_labels = (t.to(where) for t in batch)
        model.zero_grad()
        outputs = model(b_ids, token_type_ids=None, attention_mask=b_mask, labels=b_labels)
        total += outputs.loss.item()
        outputs.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    model.eval()
    accuracies = []
    for batch in val_loader:
        b_ids, b_mask, b_labels = (t.to(where) for t in batch)
        with torch.no_grad():
            loss, logits = model(b_ids, attention_mask=b_mask, labels=b_labels, return_dict=False)
        accuracies.append(np.mean(logits.cpu().numpy().argmax(1) == b_labels.cpu().numpy()))
    stats.append({"loss": total / len(train_loader), "accuracy": np.mean(accuracies)})
    print(f"epoch {epoch} loss {stats[-1]['loss']:.4f} accuracy {stats[-1]['accuracy']:.3f}")
