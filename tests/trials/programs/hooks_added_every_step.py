# source: https://github.com/greentfrapp/lucent/issues/45
# kind: slowdown
# blames: features[name]
# advice: handle.remove()

import argparse
import time

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=270)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

TAPS = ["1", "3", "5"]


def network(width):
    return nn.Sequential(
        nn.Linear(128, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    )


def run_with_features(model, inputs):
    features = {}

    def collector(name):
        def collect(module, _, output):
            features[name] = nn.functional.normalize(output.detach().mean(0), dim=0)

        return collect

    handles = [model.get_submodule(name).register_forward_hook(collector(name)) for name in TAPS]
    logits = model(inputs)
    if args.fixed:
        for handle in handles:
            handle.remove()
    return logits, [features[name] for name in TAPS]


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    teacher, student = network(224).eval(), network(224)
    optimizer = torch.optim.Adam(student.parameters(), lr=1e-3)
    data = torch.randn(8192, 128)
    start = time.time()
    for step in range(args.steps):
        inputs = data[torch.randint(len(data), (128,))]
        with torch.no_grad():
            targets, profiles = run_with_features(teacher, inputs)
        loss = nn.functional.mse_loss(student(inputs), targets)
        hidden = inputs
        for layer, profile in zip((student[:2], student[2:4], student[4:6]), profiles):
            hidden = layer(hidden)
            loss = loss + 0.1 * (1 - nn.functional.cosine_similarity(hidden.mean(0), profile, dim=0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step} loss {loss.item():.4f} elapsed {time.time() - start:.1f}s", flush=True)
    print(f"finished in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
