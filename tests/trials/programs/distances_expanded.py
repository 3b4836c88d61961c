# source: https://github.com/hcw-00/PatchCore_anomaly_detection/issues/19
# kind: memory-spike
# blames: torch.pow(left
# advice: cdist

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SIDE, FEATURES, BANK, EPOCHS = 64, 128, 4096, 4


def make_images(count):
    coarse = torch.rand(count, 1, 8, 8)
    return nn.functional.interpolate(coarse, size=SIDE, mode="bilinear") + 0.02 * torch.randn(
        count, 1, SIDE, SIDE
    )


def embed(encoder, images):
    return encoder(images).permute(0, 2, 3, 1).reshape(-1, FEATURES)


def distances(queries, bank, options):
    if options.fixed:
        return torch.cdist(queries, bank)
    shape = (len(queries), len(bank), FEATURES)
    left, right = queries.unsqueeze(1).expand(shape), bank.unsqueeze(0).expand(shape)
    return torch.pow(left - right, 2).sum(2).sqrt()


@torch.no_grad()
def inspect(encoder, normal, suspect, options):
    bank = embed(encoder, normal)
    bank = bank[torch.randperm(len(bank))[:BANK]]
    nearest = distances(embed(encoder, suspect), bank, options).min(1).values
    return nearest.view(len(suspect), -1).max(1).values


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    normal, suspect = make_images(2048), make_images(4)
    suspect[2:, :, 20:24, 10:50] += 1.0
    loader = DataLoader(TensorDataset(normal), batch_size=32, shuffle=True)
    encoder = nn.Sequential(
        nn.Conv2d(1, 32, 4, stride=4), nn.ReLU(), nn.Conv2d(32, FEATURES, 4, stride=2, padding=1)
    )
    decoder = nn.Sequential(nn.ReLU(), nn.Conv2d(FEATURES, 64, 1), nn.PixelShuffle(8))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)
    start = time.time()
    for epoch in range(EPOCHS):
        for (images,) in loader:
            loss = nn.functional.mse_loss(decoder(encoder(images)), images)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scores = inspect(encoder, normal[:128], suspect, options)
        print(
            f"epoch {epoch} loss {loss.item():.4f} good {scores[:2].mean():.2f} "
            f"scratched {scores[2:].mean():.2f} {time.time() - start:.1f}s",
            flush=True,
        )


if __name__ == "__main__":
    main()
