"""`unstall tune --vary`, on real processes. Most jobs here only allocate, to spare the import of torch."""

import json
import os
import signal

import pexpect
import pytest
from harness import UNSTALL, is_alive, wait_until

TUNE = ["tune", "--json", "out.json"]
ALLOCATES = """
    import math, sys
    data = b"x" * (1_000_000 * math.prod(map(int, sys.argv[1:])))
"""
TRAINS = """
    import argparse, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=100)
    batch = parser.parse_args().batch_size
    torch.set_num_threads(1)
    weight = torch.nn.Parameter(torch.ones(1))
    frozen = torch.nn.Parameter(torch.ones(250_000), requires_grad=False)
    try:
        while True:
            (weight * torch.ones(batch, 1_000_000)).sum().backward()
    finally:
        open("checkpoint", "w").close()
"""


def said(outcome):
    return " ".join(outcome.stdout.split())


def outcomes(outcome, purpose):
    return [trial["outcome"] for trial in outcome.report["trials"] if trial["purpose"] == purpose]


def test_finds_and_confirms_the_largest_value(bench):
    bench.write("job.py", ALLOCATES)

    outcome = bench.unstall(*TUNE, "--vary", "n=1:4096", "--memory", "150MB", "--", "python", "job.py", "{n}")

    assert outcome.status == 0
    assert 120 <= outcome.report["best"]["n"] < 145
    assert outcomes(outcome, "confirm")[-1] == "fits"
    assert outcome.report["peak_bytes"] < outcome.report["budget_bytes"] == 150_000_000
    assert (outcome.report["schema"], outcome.report["findings"]) == (1, [])
    assert "may write" in outcome.stderr.splitlines()[0]
    assert "No PyTorch loop was seen" in said(outcome)


def test_an_endless_training_loop_is_halted_without_running_its_clean_up(bench):
    bench.write("job.py", TRAINS)

    outcome = bench.unstall(*TUNE, "--vary", "b=8:8", "--steps", "2", "job.py", "--batch-size", "{b}")

    assert [trial["steps"] for trial in outcome.report["trials"]] == [2, 6]
    assert not (bench.folder / "checkpoint").exists()
    assert outcome.report["unit"] == "samples"
    assert "b=5 with 20 steps of gradient accumulation" in said(outcome)
    assert "100, the script's default" in said(outcome)
    assert "validation" in said(outcome) and "1.0 MB of frozen weights" in said(outcome)


def test_two_values_give_a_frontier(bench):
    bench.write("job.py", ALLOCATES)
    ranges = ["--vary", "batch=1:64", "--vary", "bptt=2:16"]

    outcome = bench.unstall(*TUNE, *ranges, "--memory", "100MB", "job.py", "{batch}", "{bptt}")

    frontier = {point["bptt"]: point["batch"] for point in outcome.report["frontier"]}
    assert frontier.keys() == {2, 4, 8, 16}
    assert all(70 - bptt < bptt * batch < 95 for bptt, batch in frontier.items())
    assert outcome.report["best"] in outcome.report["frontier"]


def test_nothing_fits_says_what_the_smallest_needs(bench):
    bench.write("job.py", ALLOCATES)

    outcome = bench.unstall(*TUNE, "--vary", "n=100:200", "--memory", "50MB", "job.py", "{n}")

    assert (outcome.status, outcome.report["best"]) == (1, {})
    assert 100e6 < outcome.report["smallest_needs_bytes"] < 135e6
    assert "Nothing in this range fits: n=100 needs 1" in said(outcome)


def test_a_trial_past_the_budget_is_stopped_with_its_children(bench):
    bench.write(
        "job.py",
        """
        import os, signal, sys
        if sys.argv[1] == "3":
            if not os.fork():
                os.setsid()
                open("child", "w").write(str(os.getpid()))
                data = b"x" * 150_000_000
            signal.pause()
        """,
    )

    outcome = bench.unstall(*TUNE, "--vary", "n=2:3", "--memory", "100MB", "job.py", "{n}")

    assert outcomes(outcome, "search") == ["fits", "over"]
    assert not is_alive(int((bench.folder / "child").read_text()))


def test_memory_that_forked_workers_share_counts_once(bench):
    bench.write(
        "job.py",
        """
        import os, time
        data = b"x" * 100_000_000
        children = [os.fork() or time.sleep(0.3) or os._exit(0) for _ in range(3)]
        for child in children:
            os.waitpid(child, 0)
        """,
    )

    outcome = bench.unstall(*TUNE, "--vary", "n=1:1", "job.py", "{n}")

    assert 100e6 < outcome.report["peak_bytes"] < 160e6


def test_a_winner_that_fails_the_longer_run_is_lowered(bench):
    bench.write(
        "job.py",
        """
        import os, sys
        if sys.argv[1] == "50" and os.path.exists("seen"):
            raise MemoryError
        open("seen", "w").close()
        """,
    )

    outcome = bench.unstall(*TUNE, "--vary", "n=40:50", "job.py", "{n}")

    assert "over" in [trial["outcome"] for trial in outcome.report["trials"]]
    assert 40 <= outcome.report["best"]["n"] < 50 and outcome.report["confirmed"]


def test_another_failure_stops_the_search_and_is_shown_as_text(bench):
    bench.write("job.py", "import sys\nassert sys.argv[1] == '2', 'bad shape \\x1b[2J'")

    outcome = bench.unstall(*TUNE, "--vary", "n=1:4096", "job.py", "{n}")

    assert (outcome.status, outcomes(outcome, "search")) == (1, ["fits", "failed"])
    assert "AssertionError: bad shape \\x1b[2J" in outcome.stdout and "\x1b" not in outcome.stdout
    assert not outcome.report["confirmed"]


def test_json_on_a_pipe_is_written_once(bench):
    outcome = bench.unstall("tune", "--json", "/dev/stdout", "--vary", "n=1:1", "true", "{n}")

    result, end = json.JSONDecoder().raw_decode(outcome.stdout)
    assert result["status"] == "done" and outcome.stdout[end:].split()[0] == "LARGEST"


def test_a_silent_job_is_given_up_on(bench):
    bench.write("job.py", "import signal\nsignal.pause()")

    outcome = bench.unstall(*TUNE, "--vary", "n=1:9", "--timeout", "1", "job.py", "{n}")

    assert outcome.status == 1 and "raise --timeout" in said(outcome)


def test_the_progress_line_fits_a_narrow_terminal(bench):
    bench.write("job.py", "import signal; signal.pause()")
    command = [*UNSTALL[1:], "tune", "--vary", "n=1:9", "job.py", "{n}"]
    options = {"cwd": bench.folder, "env": bench.env, "dimensions": (24, 40), "timeout": 60}

    with pexpect.spawn(UNSTALL[0], command, **options) as terminal:
        terminal.expect(r"\r\x1b\[K( +1  n=2[^\r]*)\r")
        assert len(terminal.match[1]) == 39
        terminal.sendintr()
        terminal.expect("Interrupted after 0 trials")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_keeps_what_was_learned_and_leaves_no_process(bench, number):
    bench.write(
        "job.py",
        """
        import os, signal, sys
        if sys.argv[1] != "2":
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: open("checkpoint", "w"))
            if child := os.fork():
                os.symlink(f"{os.getpid()} {child}", "pids")
            while True:
                signal.pause()
        """,
    )
    tuner = bench.start(*UNSTALL, *TUNE, "--vary", "n=1:4096", "job.py", "{n}")
    wait_until((bench.folder / "pids").is_symlink)

    os.killpg(tuner.pid, number)
    outcome = bench.finish(tuner)

    assert outcome.status == 128 + number
    assert (outcome.report["status"], outcome.report["best"]) == ("interrupted", {"n": 2})
    assert "Not confirmed" in outcome.stdout
    assert not any(is_alive(int(pid)) for pid in os.readlink(bench.folder / "pids").split())
    assert not (bench.folder / "checkpoint").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "nothing to run"),
        ("--memory lots true", "not a size"),
        ("--memory 4 true", "Give it a unit"),
        ("--vari n=1:2 true", "no such option"),
        ("absent.py", "no such script"),
        ("--json /proc/none/out.json true", "cannot write"),
    ],
)
def test_bad_input_gets_one_line(bench, words, message):
    outcome = bench.unstall("tune", *words.split())

    assert outcome.status in (2, 127)
    assert message in outcome.stderr and len(outcome.stderr.splitlines()) == 1


@pytest.mark.thorough
def test_a_trial_waits_for_the_optimizer_state_that_accumulation_puts_off(bench):
    bench.write(
        "job.py",
        """
        import itertools, torch
        weight = torch.nn.Parameter(torch.ones(10))
        optimizer = torch.optim.Adam([weight])
        for step in itertools.count(1):
            weight.sum().backward()
            if step % 8 == 0:
                optimizer.step()
        """,
    )

    outcome = bench.unstall(*TUNE, "--vary", "n=1:1", "job.py", "{n}")

    assert outcome.report["trials"][0]["steps"] == 17


@pytest.mark.thorough
def test_a_batch_larger_than_the_data_does_not_count_as_fitting(bench):
    bench.write(
        "job.py",
        """
        import sys, torch
        weight, kept = torch.ones(1, requires_grad=True), []
        for _ in range(99):
            for batch in torch.utils.data.DataLoader(range(3), int(sys.argv[1]), drop_last=True):
                (weight * batch).sum().backward()
                kept.append(torch.ones(250_000))
        """,
    )

    outcome = bench.unstall(*TUNE, "--vary", "n=2:4", "job.py", "{n}")

    assert outcome.report["best"] == {"n": 3}
    assert "no step to take" in said(outcome)
    assert "still growing by 1.0 MB a step" in said(outcome)


@pytest.mark.thorough
@pytest.mark.parametrize(("batch", "is_batch"), [("n", True), ("2", False)])
def test_a_value_counts_as_the_batch_size_only_while_the_loader_follows_it(bench, batch, is_batch):
    bench.write(
        "job.py",
        f"""
        import sys, time, torch
        n, weight = int(sys.argv[1]), torch.ones(1, requires_grad=True)
        for batch in torch.utils.data.DataLoader(range(9999), {batch}):
            (weight * batch).sum().backward()
            time.sleep(0.05 * n**0.5)
        """,
    )

    outcome = bench.unstall(*TUNE, "--vary", "n=2:32", "job.py", "{n}")

    assert (outcome.report["unit"], outcome.report["fastest"]) == ("samples", {"n": 32 if is_batch else 2})
    assert (outcome.report["accumulation"] is not None) == is_batch


@pytest.mark.thorough
def test_on_a_simulated_gpu_the_budget_is_the_cards_and_not_the_hosts(bench):
    bench.write(
        "job.py",
        """
        import sys, types, torch
        cuda, need, share = torch.cuda, int(sys.argv[1]) * 1_000_000, [1.0]
        cuda.is_initialized, cuda.device_count = lambda: True, lambda: 1
        cuda.get_device_properties = lambda i: types.SimpleNamespace(name="Pretend", uuid="0")
        cuda.mem_get_info = lambda i: (8 * 10**9 - 50_000_000 - need, 8 * 10**9)
        cuda.max_memory_reserved = cuda.memory_reserved = cuda.max_memory_allocated = lambda i: need
        cuda.memory_allocated = lambda i: need // 2
        cuda.empty_cache = cuda.synchronize = lambda *_: None
        cuda.get_per_process_memory_fraction = lambda i: share[-1]
        cuda.set_per_process_memory_fraction = lambda fraction, i: share.append(fraction)
        while need <= share[-1] * 8 * 10**9:
            torch.ones(1, requires_grad=True).backward()
        raise torch.OutOfMemoryError("CUDA out of memory.")
        """,
    )

    outcome = bench.unstall(*TUNE, "--vary", "n=1:4096", "--memory", "150MB", "job.py", "{n}")

    assert outcome.report["memory"] == "gpu" and outcome.report["confirmed"]
    assert 90 <= outcome.report["best"]["n"] <= 92  # 95% of the budget, less a context of 50 MB


@pytest.mark.thorough
def test_one_rank_running_out_of_memory_is_not_taken_for_a_broken_job(bench):
    bench.write(
        "job.py",
        """
        import os, sys, torch
        if sys.argv[1] == "3" and os.environ["RANK"] == "1":
            raise MemoryError
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        while True:
            model(torch.ones(2)).sum().backward()
        """,
    )
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]

    outcome = bench.unstall(*TUNE, "--vary", "n=2:3", *torchrun, "job.py", "{n}")

    assert outcomes(outcome, "search") == ["fits", "over"]
    assert outcome.report["best"] == {"n": 2} and outcome.report["confirmed"]
