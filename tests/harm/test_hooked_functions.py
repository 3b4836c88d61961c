"""What the probe hooks or replaces is the same to the job as in a bare run."""

import json
import sys
from pathlib import Path

import pytest

from unstall import recording
from unstall.evidence.events import Forked

JOBS = Path(__file__).parent / "jobs"
TRIAL = {"scratch": ".", "steps": 10**6, "seconds": 0, "threads": 0, "weigh": False, "loader": {}}
# These are replaced by another function, which has only the original's name and signature. The docs say so.
REPLACED = {
    "torch.distributed.distributed_c10d:Work.wait",
    "torch.storage:UntypedStorage._new_shared",
    "torch.storage:UntypedStorage.share_memory_",
    "torch.utils.data._utils.signal_handling:._set_worker_pids",
    "torch.utils.data._utils.worker:._worker_loop",
}
KNOWN = {
    ("torch.distributed.distributed_c10d:Work.wait", "pickles"),  # It never pickles, but the error differs.
    ("torch.storage:UntypedStorage._new_shared", "pickles"),  # cloudpickle takes a class method by value.
}


def test_every_patched_name_is_as_in_a_bare_run(bench):
    watched = bench.watch("--fix", JOBS / "patched_names.py", env={"UNSTALL_TRIAL": json.dumps(TRIAL)})
    assert watched.status == 0, watched.stderr
    bare = bench.run(sys.executable, JOBS / "patched_names.py")
    assert bare.status == 0, bare.stderr

    found, expected = json.loads(watched.stdout), json.loads(bare.stdout)
    differences = [
        (name, fact, found[name][part][fact], value)
        for name in expected
        for part in range(1 if name in REPLACED else 2)
        for fact, value in expected[name][part].items()
        if found[name][part][fact] != value and (name, fact) not in KNOWN
    ]
    assert not differences, "\n".join(map(str, differences))
    assert {*REPLACED, "sys:.exit", "torch.optim.optimizer:Optimizer.__init__"} <= set(found)


@pytest.mark.parametrize(
    "arguments", [[0], *(pytest.param([seed, "compiled"], marks=pytest.mark.thorough) for seed in (1, 2, 3))]
)
def test_ordinary_uses_give_their_bare_results(bench, arguments):
    job = [JOBS / "ordinary_uses.py", *arguments]
    bare = bench.run(sys.executable, *job)
    assert bare.status == 0, bare.stderr

    # --fix has all of the probe's hooks too, so the quick case stops there.
    for fix in ([], ["--fix"]) if "compiled" in arguments else (["--fix"],):
        assert bench.watch(*fix, *job).stdout.splitlines() == bare.stdout.splitlines()


def test_a_function_whose_source_has_changed_keeps_the_code_that_was_loaded(bench):
    bench.write("library.py", "def answer():\n    return 'loaded'\n")
    bench.write(
        "job.py",
        """
        import library, pathlib
        from unstall.probe.patching import around
        pathlib.Path("library.py").write_text("def answer():\\n    return 'edited'\\n")
        around(library, "answer", after=lambda _, result: print("hook saw", result))
        print(library.answer())
        """,
    )

    assert bench.run(sys.executable, "job.py").stdout == "hook saw loaded\nloaded\n"


def test_a_fork_among_many_threads_describes_a_few_and_the_odd_one_out(bench):
    bench.write(
        "train.py",
        """
        import os, threading
        done, ready = threading.Event(), threading.Barrier(201)
        def idle():
            ready.wait()
            done.wait()
        def odd():
            idle()
        for target in [idle] * 100 + [odd] + [idle] * 99:
            threading.Thread(target=target).start()
        ready.wait()
        while len(done._cond._waiters) < 200:
            os.sched_yield()
        if not os.fork():
            os._exit(0)
        os.wait()
        done.set()
        """,
    )
    bench.watch("train.py")

    [fork] = recording.read(bench.folder / "recording")[0].of(Forked)
    assert fork.thread_count == 201
    assert len(fork.others) < 50
    assert any(frame.function == "odd" for thread in fork.others for frame in thread.stack)
