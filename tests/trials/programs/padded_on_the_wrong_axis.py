# source: https://github.com/bshall/urhythmic/issues/3
# kind: known-error
# blames: return wav, units
# advice: pad

"""Fine-tunes a small vocoder on speech units."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
UNIT_DIM, HOP, SEGMENT = 64, 80, 26


class Utterances(Dataset):
    def __init__(self, count):
        rng = random.Random(1)
        self.frames = [int(rng.lognormvariate(4.6, 0.5)) for _ in range(count)]

    def __len__(self):
        return len(self.frames)

    def load(self, index):
        generator = torch.Generator().manual_seed(index)
        units = torch.randn(self.frames[index], UNIT_DIM, generator=generator)
        return units.T, units[:, 0].tanh().repeat_interleave(HOP)[None]

    def __getitem__(self, index):
        units, wav = self.load(index)
        start = random.randint(0, max(units.size(1) - SEGMENT, 0))
        units = units[:, start : start + SEGMENT]
        wav = wav[:, start * HOP : (start + SEGMENT) * HOP]
        missing = SEGMENT - units.size(1)
        if missing:
            wav = F.pad(wav, (0, missing * HOP))
            units = F.pad(units, (0, missing) if FIXED else (0, 0, 0, missing))
        return wav, units


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(Utterances(800), batch_size=4, shuffle=True, num_workers=2, drop_last=True)
    model = nn.Sequential(
        nn.Conv1d(UNIT_DIM, 32, 5, padding=2),
        nn.LeakyReLU(0.1),
        nn.ConvTranspose1d(32, 1, HOP, stride=HOP),
        nn.Tanh(),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for epoch in range(3):
        for step, (wav, units) in enumerate(loader):
            loss = F.l1_loss(model(units), wav)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 20 == 0:
                print(f"epoch {epoch} step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
