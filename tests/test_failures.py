"""Failures that leave no plain traceback behind."""

import signal

import pytest
from harness import UNSTALL, wait_until

OUT_OF_FILES = """
    import resource, sys
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    handles = []
    try:
        for _ in range(100):
            handles.append(open(__file__))
    except OSError as error:
        print(error, file=sys.stderr)
        {leave}
"""
CUT_SHORT = """
    import os, sys, torch
    torch.save(torch.ones(10_000), "last.pt")
    os.truncate("last.pt", 5000)
    weight = torch.ones(1, requires_grad=True)
    try:
        try:
            torch.load("last.pt")
        except Exception as error:
            {leave}
    except {swallowed}:
        weight.sum().backward()
        sys.exit(1)
"""


@pytest.mark.parametrize(
    ("leave", "kinds"),
    [("sys.exit(1)", ["fd-exhausted"]), ("exit('failed')", ["fd-exhausted"]), ("sys.exit()", [])],
)
def test_an_error_that_is_turned_into_a_failing_exit_is_diagnosed(bench, leave, kinds):
    bench.write("train.py", OUT_OF_FILES.format(leave=leave))

    outcome = bench.watch("train.py")

    assert (outcome.kinds, outcome.status) == (kinds, len(kinds))


@pytest.mark.parametrize(
    ("leave", "swallowed", "kinds"),
    [("raise SystemExit('cannot resume')", "()", ["corrupt-checkpoint"]), ("sys.exit(1)", "SystemExit", [])],
)
def test_a_failed_load_is_blamed_unless_the_job_trained_on(bench, leave, swallowed, kinds):
    bench.write("train.py", CUT_SHORT.format(leave=leave, swallowed=swallowed))

    outcome = bench.watch("train.py")

    assert (outcome.kinds, outcome.status) == (kinds, 1)


def test_a_lambda_inside_a_partial_is_named_whatever_the_dataset_is(bench):
    bench.write(
        "train.py",
        """
        import functools, torch
        collate = functools.partial(lambda batch, pad: batch, pad=0)
        options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=collate)
        iter(torch.utils.data.DataLoader([1], **options))
        """,
    )

    [finding] = bench.watch("train.py").problems

    assert finding["variables"] == ["collate_fn"]
    assert "top level of a module" in finding["fixes"][0]


def test_a_crash_in_the_loops_own_process_gets_its_line_and_sample(bench):
    bench.write(
        "train.py",
        """
        import ctypes, time, torch
        class Samples:
            def __len__(self): return 8
            def __getitem__(self, index):
                time.sleep(0.002)
                return ctypes.string_at(0) if index == 5 else index
        list(torch.utils.data.DataLoader(Samples(), batch_size=2))
        """,
    )

    outcome = bench.watch("train.py")

    assert outcome.status == -signal.SIGSEGV
    [found] = outcome.problems
    assert (found["kind"], found["certainty"], found["locations"][0]["line"]) == ("known-error", "likely", 6)
    assert found["evidence"] == ["It was killed by SIGSEGV, loading sample 5."]


def test_a_job_that_handles_fatal_signals_itself_keeps_its_handler(bench):
    bench.write(
        "train.py",
        """
        import faulthandler, multiprocessing, signal, torch
        signal.signal(signal.SIGSEGV, print)
        def train():
            torch.ones(1, requires_grad=True).sum().backward()
            print(faulthandler.is_enabled(), flush=True)
        child = multiprocessing.get_context("fork").Process(target=train)
        child.start()
        child.join()
        train()
        """,
    )

    assert bench.watch("train.py").stdout.split() == ["False", "False"]


ENDLESS = {
    "A regular expression": "import re\nre.search(r'(a+)+$', 'a' * 80 + 'b')\n",
    "A loader that gives no batches": "import torch\n"
    "loader = torch.utils.data.DataLoader(range(3), batch_size=4, drop_last=True)\n"
    "while True:\n    list(loader)\n",
}


@pytest.mark.parametrize("words", ENDLESS)
def test_computing_that_never_ends_is_named_at_its_line(bench, words):
    bench.write("train.py", ENDLESS[words])

    with open(bench.folder / "said", "w") as said:
        bench.start(*UNSTALL, "run", "--stall-after=2", "train.py", stderr=said)
        wait_until(lambda: "Fix" in (bench.folder / "said").read_text())

    assert "train.py:2" in (bench.folder / "said").read_text().partition(words)[2]
