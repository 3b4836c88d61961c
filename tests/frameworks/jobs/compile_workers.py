"""A compilation that is done far from the main process, in inductor's own pool, as Triton's kernels are."""

import subprocess
import sys

import torch
from torch._inductor.compile_worker.subproc_pool import SubprocPool

# The stand-in for a compiler either computes for a while or never gets anywhere.
COMPILERS = {"none": ["timeout", "20", "sh", "-c", "while :; do :; done"], "stuck": ["sleep", "600"]}


def backend(graph, _inputs):
    pool = SubprocPool(1)
    pool.submit(subprocess.call, COMPILERS[sys.argv[1]]).result()  # blame: stuck
    pool.shutdown()
    return graph.forward


model = torch.compile(torch.nn.Linear(2, 2), backend=backend)
for _ in range(3):
    model(torch.ones(2)).sum().backward()
