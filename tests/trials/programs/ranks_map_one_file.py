# source: https://github.com/clemsgrs/slide2vec/pull/22
# kind: rank-died
# blames: features
# advice: memory-mapped
# needs: two-ranks

import argparse
import os
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", default="embeddings")
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

TILE, DIM, BATCH = 192, 256, 128
TILE_COUNTS = [6400, 1280, 3840, 768, 1024, 7680, 2560, 512, 8960, 1536, 640, 5120, 4480, 896, 1920, 3200]


@torch.no_grad()
def embed_slide(encoder, count, work_file):
    features = np.memmap(work_file, dtype=np.float32, mode="w+", shape=(count, DIM))
    for first in range(0, count, BATCH):
        tiles = torch.rand(BATCH, TILE)
        features[first : first + BATCH] = encoder(tiles).numpy()
    return np.asarray(features.mean(axis=0))


def main():
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    encoder = nn.Sequential(nn.Linear(TILE, 512), nn.GELU(), nn.Linear(512, DIM))
    model = DistributedDataParallel(nn.Sequential(encoder, nn.Linear(DIM, TILE)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    start = time.time()
    for step in range(args.steps):
        tiles = torch.rand(BATCH, TILE)
        loss = nn.functional.mse_loss(model(tiles), tiles)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)

    os.makedirs(args.out, exist_ok=True)
    work_file = os.path.join(args.out, f"tiles{rank}.dat" if args.fixed else "tiles.dat")
    encoder.eval()
    for slide in range(rank, len(TILE_COUNTS), world):
        vector = embed_slide(encoder, TILE_COUNTS[slide], work_file)
        np.save(os.path.join(args.out, f"slide{slide:02d}.npy"), vector)
        print(f"slide {slide}: {TILE_COUNTS[slide]} tiles", flush=True)
    dist.barrier()
    if rank == 0:
        print(f"finished in {time.time() - start:.1f}s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
