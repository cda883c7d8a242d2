"""sentence-transformers, whose loss compares every row of a batch with every other."""

import datasets
import sentence_transformers as st

model = st.SentenceTransformer("base")
pairs = datasets.Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})
settings = st.SentenceTransformerTrainingArguments(per_device_train_batch_size=8, **SETTINGS)
losses = getattr(st, "losses", None) or st.sentence_transformer.losses  # it has moved in release 6
loss = losses.MultipleNegativesRankingLoss(model)
trainer = st.SentenceTransformerTrainer(model, settings, train_dataset=pairs, loss=loss)
# %%
trainer.train()
# %%
found = trainer.state.log_history, model.encode(texts)
