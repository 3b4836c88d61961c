"""One worker is stopped with a batch still to hand over, while the worker that is next in turn sits idle."""

# ends: hang

import os
import signal
import sys
import time

import torch


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 1:
            time.sleep(2)
        if index == 4 and "--fixed" not in sys.argv:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGSTOP)  # blame
        return torch.ones(4)


model = torch.nn.Linear(4, 1)
for batch in torch.utils.data.DataLoader(Samples(), num_workers=2):  # blame
    model(batch).sum().backward()
    time.sleep(1)
