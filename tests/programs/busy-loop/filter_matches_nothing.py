"""An endless stream is filtered for a language that it does not have."""

# ends: hang

import itertools
import sys

import torch

WANTED = "de" if "--fixed" in sys.argv else "deu"


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for language in itertools.cycle(["en", "de"]):  # blame
            if language == WANTED:  # blame
                yield torch.ones(4)


model = torch.nn.Linear(4, 1)
for batch in itertools.islice(torch.utils.data.DataLoader(Stream(), batch_size=2), 10):
    model(batch).sum().backward()
