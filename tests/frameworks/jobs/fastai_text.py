"""A language model on made-up text. Its argument names a fault, and `# blame: FAULT` marks the line."""

import random
import sys
import threading
import time

import pandas as pd
import torch
from fastai.text.all import *

fault = sys.argv[1]
torch.set_num_threads(1)
words = [f"w{number}" for number in range(50)]
table = pd.DataFrame({"text": [" ".join(random.choices(words, k=30)) for _ in range(100)]})
lock, taken = threading.Lock(), threading.Event()


def refresh_vocabulary():
    with lock:
        taken.set()
        time.sleep(600)


def checked(pair):
    with lock:  # blame: fork
        return pair


tokenizer = Tokenizer.from_df("text", tok=BaseTokenizer(), rules=[], n_workers=0)
texts = Datasets(table, [[attrgetter("text"), tokenizer, Numericalize()]], splits=EndSplitter()(table))
dls = texts.dataloaders(dl_type=LMDataLoader, bs=8, seq_len=16, num_workers=1, after_item=checked)
config = {**awd_lstm_lm_config, "emb_sz": 16, "n_hid": 16, "n_layers": 1}
learn = language_model_learner(dls, AWD_LSTM, config=config, pretrained=False)
if fault == "fork":
    threading.Thread(target=refresh_vocabulary, daemon=True).start()
    taken.wait()
learn.fit(2)
print("batches", 2 * len(dls.train))
