"""A dataset's lists and dicts give the same results bare, watched and under --fix."""

import re
import sys
from pathlib import Path

import pytest
from harness import UNSTALL
from remedy_checks import JOBS, told
from test_run import other_pythons

import unstall

JOB = JOBS / "ordinary_uses.py"
THOROUGH = pytest.mark.thorough


def assert_same(bare, other):
    assert (bare.status, other.status) == (0, 0), bare.stderr + other.stderr
    assert len(bare.stdout.splitlines()) > 500
    assert other.stdout.splitlines() == bare.stdout.splitlines()


def assert_all_were_packed(outcome, methods):
    assert re.findall(r"^packed (\w+) 1\.0$", outcome.stderr, re.MULTILINE) == methods, outcome.stderr


@pytest.mark.parametrize(
    ("seed", "methods"), [(1, ["fork"]), pytest.param(2, ["fork", "spawn", "forkserver"], marks=THOROUGH)]
)
def test_a_loader_gives_the_same_results(bench, seed, methods):
    command = [sys.executable, JOB, "loader", seed, *methods]

    bare, fixed = bench.run(*command), bench.watch("--fix", *command)

    if methods != ["fork"]:  # --fix has all of the probe's hooks too, so the quick case stops there.
        assert_same(bare, bench.run(*UNSTALL, "run", *command))
    assert_same(bare, fixed)
    assert_all_were_packed(fixed, methods)
    for reason in ("with `is` at ordinary_uses.py:", "an object's identity at", "an exact list"):
        assert reason in told(fixed, "share-data", applied=False)


@THOROUGH
@pytest.mark.parametrize("python", other_pythons())
def test_every_python_gives_the_same_results(bench, python):
    methods, env = ["fork", "spawn"], {"PYTHONPATH": str(Path(unstall.__file__).parents[1])}

    bare = bench.run(python, JOB, "process", 3, *methods, env=env)
    shared = bench.run(python, JOB, "shared-process", 3, *methods, env=env)

    assert_same(bare, shared)
    assert_all_were_packed(shared, methods)
