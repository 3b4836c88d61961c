# source: https://github.com/meta-pytorch/opacus/issues/176
# kind: memory-leak
# blames: .append(
# advice: take out again
# needs: gpu
# env: STAND_IN_MATMUL_MS=2.6

import argparse
import time

import torch
from torch import nn


class ExampleNorms:
    """Per-example gradient norms of the linear layers."""

    def __init__(self, model):
        self.inputs = {}
        self.norms = {}
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                self.inputs[layer] = []
                layer.register_forward_hook(self.on_forward)

    def on_forward(self, layer, args, output):
        if not layer.training:
            return
        self.inputs[layer].append(args[0].detach())
        if output.requires_grad:
            output.register_hook(lambda grad: self.on_backward(layer, grad))

    def on_backward(self, layer, grad):
        self.norms[layer] = self.inputs[layer].pop().norm(dim=1) * grad.norm(dim=1)

    def mean(self):
        return torch.stack(list(self.norms.values())).norm(dim=0).mean().item()


def guess_labels(model, x, fixed):
    if fixed:
        model.eval()
    with torch.no_grad():
        targets = (model(x) * 2).softmax(-1)
    model.train()
    return targets


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()
    model = nn.Sequential(
        nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    ).cuda()
    norms = ExampleNorms(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    began = time.time()
    for step in range(args.steps):
        labelled, labels = torch.randn(128, 256).cuda(), torch.randint(10, (128,)).cuda()
        unlabelled = torch.randn(512, 256).cuda()
        guesses = guess_labels(model, unlabelled, args.fixed)
        logits = model(torch.cat([labelled, unlabelled + 0.1 * torch.randn_like(unlabelled)]))
        loss = nn.functional.cross_entropy(logits[:128], labels) + nn.functional.mse_loss(
            logits[128:].softmax(-1), guesses
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 30 == 0:
            print(f"step {step} loss {loss.item():.4f} norm {norms.mean():.3f}", flush=True)
    torch.cuda.synchronize()
    print(f"trained in {time.time() - began:.1f} s, peak {torch.cuda.max_memory_allocated() >> 20} MB")


if __name__ == "__main__":
    main()
