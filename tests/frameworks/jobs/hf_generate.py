"""Inference with transformers, with no loader and no backward pass."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
for _ in range(5):
    model.generate(torch.ones(1, 4, dtype=torch.long), min_new_tokens=6, max_new_tokens=6)
