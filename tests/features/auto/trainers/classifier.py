"""A text classifier with metrics, early stopping and the best checkpoint loaded at the end."""

import os

import numpy as np
import torch
import transformers as hf

config = hf.BertConfig(
    vocab_size=30,
    hidden_size=8,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=8,
    hidden_dropout_prob=0,
    attention_probs_dropout_prob=0,
)
model = hf.BertForSequenceClassification(config)
rows = [{"input_ids": it, "labels": int(it[0] > 14)} for it in torch.randint(30, (37, 6))]


def accuracy(found):
    return {"accuracy": float(np.mean(found.predictions.argmax(1) == found.label_ids))}


settings = hf.TrainingArguments(
    "out",
    per_device_train_batch_size=6,
    num_train_epochs=6,
    learning_rate=0.2,
    adam_epsilon=1e-3,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    logging_steps=2,
    load_best_model_at_end=True,
    report_to=[],
)
trainer = hf.Trainer(
    model,
    settings,
    train_dataset=rows[:24],
    eval_dataset=rows[24:],
    compute_metrics=accuracy,
    callbacks=[hf.EarlyStoppingCallback(1)],
)
# %%
trainer.train()
# %%
trainer.save_model("final")
saved = hf.BertForSequenceClassification.from_pretrained("final")
found = trainer.state.log_history, trainer.predict(rows).predictions, saved.state_dict()
found += sorted(os.listdir("out")), model.state_dict()
