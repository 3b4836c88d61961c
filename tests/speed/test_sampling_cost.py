"""Stack samples cost more with every thread of the job's, so their cost is measured and bounded."""

import pytest
from harness import wait_until

from unstall.sources import py_spy

IDLE_THREADS = """
    import sys, threading

    def wait(depth):
        return wait(depth - 1) if depth else threading.Event().wait()

    for _ in range(300):
        threading.Thread(target=wait, args=(40,), daemon=True).start()
"""


@pytest.mark.skipif(not py_spy.program(), reason="needs py-spy")
def test_a_reader_counts_as_unstalls_own_while_it_runs(bench):
    bench.write("job.py", f"{IDLE_THREADS}\n    print(flush=True)\n    sys.stdin.read()")
    job = bench.start("python", "job.py", stdin=-1)
    job.stdout.readline()
    before_s, burst = py_spy.cpu_spent_s(), py_spy.Burst(job.pid, 600, 100)
    try:
        wait_until(lambda: burst.done or py_spy.cpu_spent_s() > before_s + 0.2)

        assert not burst.done
    finally:
        burst.cut_short()
        wait_until(lambda: burst.done)
    assert py_spy.cpu_spent_s() - before_s == pytest.approx(burst.cpu_s(), abs=0.3)


def test_a_job_of_very_many_threads_is_sampled_from_inside(bench):
    loop = """
    import time, torch
    weight, began = torch.ones(1, requires_grad=True), time.monotonic()
    while time.monotonic() < began + 5:
        weight.sum().backward()
        time.sleep(0.02)
    """
    bench.write("train.py", IDLE_THREADS + loop)

    report = bench.watch("train.py").report

    assert any("would slow the job" in remark for remark in report["remarks"])
    assert report["job"]["lines"][0]["text"] == "time.sleep(0.02)"
