"""Memory that a job frees goes back to the system, as it does without the probe."""

import sys

JOB = """
from unstall.probe.hooks import steps

def resident():
    return int(open("/proc/self/statm").read().split()[1])

steps.time_collections()
before = resident()
rows = [(f"user-{n:012}", [n]) for n in range(200_000)]
grown = resident() - before
del rows
print((resident() - before) / grown, steps.gc_total_ns[0])
"""


def test_timing_collections_leaves_nothing_among_the_jobs_objects(bench):
    outcome = bench.run(sys.executable, bench.write("train.py", JOB))

    kept_share, collecting_ns = map(float, outcome.stdout.split())
    assert kept_share < 0.3 and collecting_ns > 0
