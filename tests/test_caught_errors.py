"""Errors that a script catches before it exits, and dataset objects that are no torch Dataset."""

import pytest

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
