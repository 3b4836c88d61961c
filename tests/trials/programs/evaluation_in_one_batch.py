# source: https://github.com/quanvuong/handful-of-trials-pytorch/pull/9
# kind: memory-spike
# blames: model(inputs)
# advice: smaller batches

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
parser.add_argument("--rounds", type=int, default=8)
args = parser.parse_args()
torch.manual_seed(0)
torch.set_num_threads(1)
MEMBERS, STATE, ACTION, HIDDEN = 5, 18, 6, 200
PHYSICS = torch.randn(STATE + ACTION, STATE) / 4


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [STATE + ACTION, HIDDEN, HIDDEN, STATE]
        self.weights = nn.ParameterList(torch.randn(MEMBERS, a, b) / a**0.5 for a, b in zip(sizes, sizes[1:]))
        self.biases = nn.ParameterList(torch.zeros(MEMBERS, 1, b) for b in sizes[1:])

    def forward(self, x):
        x = x.expand(MEMBERS, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases)):
            x = torch.baddbmm(bias, x, weight)
            if layer < len(self.weights) - 1:
                x = nn.functional.silu(x)
        return x


def rollout(count):
    inputs = torch.randn(count, STATE + ACTION)
    return inputs, torch.tanh(inputs @ PHYSICS) + 0.01 * torch.randn(count, STATE)


@torch.no_grad()
def score(model, inputs, targets):
    if args.fixed:
        chosen = torch.randperm(len(inputs))[:5000]
        inputs, targets = inputs[chosen], targets[chosen]
    return ((model(inputs) - targets) ** 2).mean((1, 2))


def main():
    model = Ensemble()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    inputs, targets = torch.empty(0, STATE + ACTION), torch.empty(0, STATE)
    for number in range(args.rounds):
        new_inputs, new_targets = rollout(12_000)
        inputs, targets = torch.cat([inputs, new_inputs]), torch.cat([targets, new_targets])
        loader = DataLoader(TensorDataset(inputs, targets), batch_size=256, shuffle=True)
        for _, (x, y) in zip(range(60), loader):
            loss = ((model(x) - y) ** 2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        errors = score(model, inputs, targets)
        print(f"round {number} transitions {len(inputs)} error {errors.mean().item():.4f}", flush=True)


if __name__ == "__main__":
    main()
