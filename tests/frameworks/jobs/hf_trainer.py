"""The Trainer on a `datasets` table. Its argument names a fault, and `# blame: FAULT` marks the line."""

import os
import sys
import time

import torch
from datasets import Dataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

fault = sys.argv[1]
torch.set_num_threads(1)
table = Dataset.from_dict({"start": list(range(160)), "labels": [number % 2 for number in range(160)]})
table = table.map(lambda row: {"input_ids": [(row["start"] + place) % 100 for place in range(16)]})


def augment(rows):
    if fault == "slow-items":
        time.sleep(0.3)  # blame: slow-items
    if fault == "death" and 100 in rows["start"]:
        os.abort()  # blame: death
    if fault == "one-death" and 100 in rows["start"] and not os.path.exists("died"):
        os.mkdir("died")
        os.kill(os.getpid(), 9)
    return {"input_ids": rows["input_ids"], "labels": rows["labels"]}


config = BertConfig(
    vocab_size=100, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
)
model = BertForSequenceClassification(config)
if fault == "memory":
    model.register_forward_hook(lambda *_: torch.empty(1 << 46))
arguments = TrainingArguments(  # blame: memory
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    dataloader_num_workers=0 if fault == "slow-items" else 1,
    eval_strategy="epoch",
    remove_unused_columns=False,
    report_to=[],
    use_cpu=True,
)
rows = table.with_transform(augment)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows.select(range(16))).train()
