# source: https://github.com/pytorch/pytorch/issues/114454
# kind: known-error
# blames: adjacency @ hidden
# advice: check_invariants

import argparse
import time

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

PARTS, PART, DEGREE, FEATURES, WIDTH, CLASSES = 200, 2000, 4, 16, 256, 6
NODES = PARTS * PART


def make_graph():
    community = torch.arange(NODES) // PART * PART
    neighbours = torch.arange(DEGREE) * (PART // DEGREE) + torch.randint(PART // DEGREE, (NODES, DEGREE))
    columns = (community[:, None] + neighbours).flatten()
    pointers = torch.arange(NODES + 1) * DEGREE
    return torch.sparse_csr_tensor(pointers, columns, torch.full((len(columns),), 1 / DEGREE), (NODES, NODES))


def subgraph(adjacency, first, last):
    pointers = adjacency.crow_indices()[first : last + 1]
    edges = slice(int(pointers[0]), int(pointers[-1]))
    columns = adjacency.col_indices()[edges]
    if args.fixed:
        columns = columns - first
    return torch.sparse_csr_tensor(
        pointers - pointers[0], columns, adjacency.values()[edges], (last - first, last - first)
    )


class Sage(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Linear(FEATURES, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, adjacency, x):
        hidden = self.lift(x).relu()
        return self.head(hidden + adjacency @ hidden)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    graph = make_graph()
    x = torch.randn(NODES, FEATURES)
    y = x[:, :CLASSES].argmax(1)
    model = Sage()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    start = time.time()
    for step, part in enumerate(torch.randperm(PARTS).tolist()):
        first, last = part * PART, (part + 1) * PART
        logits = model(subgraph(graph, first, last), x[first:last])
        loss = nn.functional.cross_entropy(logits, y[first:last])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            print(f"step {step} loss {loss.item():.3f}", flush=True)
    print(f"finished in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
