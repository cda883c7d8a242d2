"""One BERT for queries and passages, trained with in-batch negatives."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import BatchEncoding, BertConfig, BertModel

passages = [torch.randint(1, 30, (5 + i % 4,)) for i in range(35)]
pairs = [(p[1 : 3 + i % 2], p) for i, p in enumerate(passages)]


def tokenize(texts):
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long()})


def collate(batch):
    return tokenize([q for q, _ in batch]), tokenize([p for _, p in batch])


def embed(features):
    features = features.to(where)
    hidden = bert(**features).last_hidden_state
    mask = features["attention_mask"].unsqueeze(-1)
    return F.normalize((hidden * mask).sum(1) / mask.sum(1), dim=-1)


config = BertConfig(
    vocab_size=30,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=16,
    max_position_embeddings=8,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
bert = BertModel(config).to(where)
loader = DataLoader(pairs, batch_size=8, shuffle=True, collate_fn=collate)
# %%
optimizer = torch.optim.AdamW(bert.parameters(), lr=0.005, eps=1e-4)
for epoch in range(2):
    running = 0.0
    for queries, documents in loader:
        scores = embed(queries) @ embed(documents).T * 20
        loss = F.cross_entropy(scores, torch.arange(len(scores)).to(where))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        running += loss.item() * len(scores)
    print(f"epoch {epoch} loss {running / len(pairs):.4f}")
bert.eval()
with torch.no_grad():
    index = torch.cat([embed(tokenize(passages[i : i + 16])) for i in range(0, 35, 16)])
    similarity = embed(tokenize([q for q, _ in pairs])) @ index.T
places = (similarity > similarity.diag()[:, None]).sum(1) + 1
print(f"MRR {(1 / places).mean().item():.4f}")
