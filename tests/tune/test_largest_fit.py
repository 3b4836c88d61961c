"""`unstall.largest_fit`. It measures its whole process, so each test has a fresh one."""

import json

import pytest

import unstall

PRELUDE = """
    import json, resource, sys, time, psutil, unstall
    unstall.largest_fit
    resident = lambda: psutil.Process().memory_info().rss
    start = resident()
"""


def run(bench, source):
    bench.write("job.py", PRELUDE + source)
    outcome = bench.run("python", "job.py")
    assert outcome.status == 0, outcome.stderr
    return json.loads(outcome.stdout)


def test_finds_the_largest_value_without_importing_torch(bench):
    best, has_torch, limit = run(
        bench,
        """
    best = unstall.largest_fit(lambda n: b"x" * (n * 1_000_000), 1, 4096, memory=start + 100_000_000)
    print(json.dumps([best, "torch" in sys.modules, resource.getrlimit(resource.RLIMIT_DATA)[0]]))
    """,
    )

    assert 90 <= best <= 100
    assert (has_torch, limit) == (False, -1)


def test_a_step_past_the_budget_is_interrupted_and_what_it_held_is_freed(bench):
    best, kept = run(
        bench,
        """
    def step(n):
        cycle = []
        cycle.append(cycle)
        if n > 5:
            cycle.append(b"x" * 80_000_000)
        while n > 5:
            try:
                time.sleep(0.001)
            except Exception:
                pass
    print(json.dumps([unstall.largest_fit(step, 1, 64, memory=start + 50_000_000), resident() - start]))
    """,
    )

    assert best == 5 and kept < 20e6


@pytest.mark.parametrize(
    ("size", "said"), [(10**8, "1 needs 1"), (10**15, "1 ran out of memory before its need")]
)
def test_nothing_fits_says_what_the_smallest_needs(bench, size, said):
    message = run(
        bench,
        f"""
    try:
        unstall.largest_fit(lambda n: b"x" * {size}, 1, 8, memory="60MB")
    except MemoryError as error:
        print(json.dumps(str(error)))
    """,
    )

    assert f"nothing in this range fits: {said}" in message


def test_another_error_is_passed_on():
    with pytest.raises(ZeroDivisionError):
        unstall.largest_fit(lambda n: n / 0, 1, 8)


@pytest.mark.parametrize(
    "arguments",
    [(3, 1, 8), (print, 0, 8), (print, 9, 8), (print, 1.5, 8), (print, 1, 8, "x"), (print, 1, 8, 4)],
)
def test_bad_arguments_are_value_errors(arguments):
    with pytest.raises(ValueError, match=r"^[^\n]+$"):
        unstall.largest_fit(*arguments)


def test_a_torch_step_fits_afterwards_and_torch_is_left_as_it_was(bench):
    share, restored = run(
        bench,
        """
    import torch
    torch.set_num_threads(1)
    weight, backward = torch.ones(1, requires_grad=True), torch.autograd.backward
    def step(batch):
        (weight * torch.ones(batch, 500_000)).sum().backward()
    step(1)
    budget = resident() + 200_000_000
    step(unstall.largest_fit(step, 1, 4096, memory=budget))
    peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
    print(json.dumps([peak / budget, torch.autograd.backward is backward]))
    """,
    )

    assert 0.85 < share <= 1 and restored


@pytest.mark.thorough
def test_an_optimizer_that_takes_most_of_the_budget_does_not_hide_how_a_pass_grows(bench):
    bench.env["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that no fragments of the heap blur the peaks
    best, tried = run(
        bench,
        """
    import torch
    torch.set_num_threads(1)
    weight, tried = torch.ones(1, requires_grad=True), set()
    def step(batch):
        tried.add(batch)
        (weight * torch.ones(batch, 125_000)).sum().backward()  # 1 MB for each sample
        torch.ones(70_000_000)  # as an optimizer's update does
    step(1)
    tried.clear()
    best = unstall.largest_fit(step, 1, 4096, memory=resident() + 300_000_000, margin=0)
    print(json.dumps([best, sorted(tried)]))
    """,
    )

    assert 285 <= best <= 300 and len(tried) <= 5, tried


@pytest.mark.thorough
def test_on_a_simulated_gpu_the_pass_is_seen_behind_the_optimizer_too(bench):
    best, tried = run(
        bench,
        """
    import types, torch
    cuda, card, tried = torch.cuda, types.SimpleNamespace(now=10**9, peak=10**9), set()
    cuda.is_initialized, cuda.device_count = lambda: True, lambda: 1
    cuda.get_device_properties = lambda i: types.SimpleNamespace(name="Pretend", uuid="0")
    cuda.mem_get_info = lambda i: (8 * 10**9 - card.now, 8 * 10**9)
    cuda.memory_reserved = cuda.memory_allocated = lambda i: card.now
    cuda.max_memory_reserved = cuda.max_memory_allocated = lambda i: card.peak
    cuda.reset_peak_memory_stats = lambda i: setattr(card, "peak", card.now)
    cuda.empty_cache = cuda.synchronize = cuda.set_per_process_memory_fraction = lambda *_: None
    cuda.get_per_process_memory_fraction = lambda i: 1.0
    def hold(megabytes):
        card.now = 10**9 + megabytes * 10**6
        card.peak = max(card.peak, card.now)
    torch.autograd.backward = lambda batch: hold(10 * batch) or hold(0)
    def step(batch):
        tried.add(batch)
        hold(5 * batch)
        torch.autograd.backward(batch)
        hold(2800) or hold(0)
    print(json.dumps([unstall.largest_fit(step, 1, 4096, memory="4GB", margin=0), sorted(tried)]))
    """,
    )

    assert 290 <= best <= 300 and len(tried) <= 5, tried
