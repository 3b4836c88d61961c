"""What `unstall run` accepts, counts and says."""

import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from catalogue import TESTS
from harness import UNSTALL, wait_until

from unstall import recording
from unstall.evidence.events import Raised
from unstall.sources import lockfiles

LOOPS = """
    import os, sys, torch
    from torch.utils.checkpoint import checkpoint
    from torch.utils.data import DataLoader

    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(12, 2, requires_grad=True)

    def plain():
        for _ in range(7):
            model(x).sum().backward()

    def two_phases():
        plain()
        for _ in range(5):
            model(x).sum().backward()

    def gan():
        for _ in range(9):
            model(x).sum().backward()
            torch.autograd.grad(model(x).sum(), x)
            model(x).mean().backward()

    def with_validation():
        for batch in DataLoader(x, 2):
            checkpoint(model, batch, use_reentrant=True).sum().backward()
        for batch in DataLoader(x, 3):
            model(batch)

    def inference():
        for batch in DataLoader(x, 3):
            model(batch)

    def no_loader_or_gradients():
        with torch.no_grad():
            for _ in range(11):
                model(x)

    for name in sys.argv[1:]:
        if not (pid := os.fork()):
            globals()[name]()
            os._exit(0)
        os.waitpid(pid, 0)
        print(pid)
"""
STEPS = {
    "plain": 7,
    "two_phases": 12,
    "gan": 9,
    "with_validation": 6,
    "inference": 4,
    "no_loader_or_gradients": 11,
}


def test_steps_are_counted_in_every_kind_of_loop(bench):
    from unstall import recording

    bench.write("train.py", LOOPS)
    outcome = bench.watch("train.py", *STEPS)

    evidence, _ = recording.read(bench.folder / "recording")
    assert (
        dict(
            zip(
                STEPS, (evidence.progress(int(pid)).iterations for pid in outcome.stdout.split()), strict=True
            )
        )
        == STEPS
    )
    job = outcome.report["job"]
    assert job["steps"] == 7 + 12 + 9 + 6
    assert sum(job["seconds"].values()) == pytest.approx(job["wall_seconds"], abs=0.1)


@pytest.mark.thorough
def test_a_compiled_model_has_no_graph_break_and_its_steps_are_counted(bench):
    bench.write(
        "train.py",
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        whole = torch.compile(model, fullgraph=True, backend="aot_eager")

        @torch.compile(backend="aot_eager")
        def step(batch):
            model(batch).sum().backward()

        for batch in torch.utils.data.DataLoader(torch.ones(10, 2), 2):
            whole(batch).sum().backward()
        for batch in torch.utils.data.DataLoader(torch.ones(10, 2), 2):
            step(batch)
        print(dict(torch._dynamo.utils.counters["frames"]))
        """,
    )
    outcome = bench.watch("train.py")

    assert (outcome.report["job"]["steps"], outcome.report["remarks"]) == (10, [])
    assert outcome.stdout == bench.run("python", "train.py").stdout


@pytest.mark.thorough
def test_ranks_under_torchrun_count_as_one_loop(bench):
    bench.write(
        "train.py",
        """
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(13):
            model(torch.ones(2)).sum().backward()
        torch.distributed.destroy_process_group()
        """,
    )
    meet = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    outcome = bench.watch(
        "torchrun", *meet, "--nproc-per-node=2", "train.py", env={"GLOO_SOCKET_IFNAME": "lo"}
    )

    assert (outcome.status, outcome.report["job"]["steps"], outcome.kinds) == (0, 13, [])


@pytest.mark.parametrize(
    "command", [["-m", "pkg.train"], ["--", "-m", "pkg.train"], ["./job.sh"], ["job.sh"], ["pkg/train.py"]]
)
def test_modules_scripts_and_commands_get_their_own_options(bench, command):
    bench.write("pkg/train.py", "import sys; print(sys.argv[1:], '_unstall_probe' in sys.modules)")
    bench.write("job.sh", 'python pkg/train.py "$@"').chmod(0o755)

    assert bench.watch(*command, "--help", "--", "--out").stdout == "['--help', '--', '--out'] True\n"


def other_pythons():
    folders = [
        *glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin")),
        *os.environ["PATH"].split(os.pathsep),
    ]
    found = (shutil.which(f"python3.{minor}", path=os.pathsep.join(folders)) for minor in range(10, 15))
    works = [
        p for p in found if p and subprocess.run([p, "-V"], capture_output=True, check=False).returncode == 0
    ]
    return [pytest.param(python, id=Path(python).name) for python in works]


@pytest.mark.parametrize("python", other_pythons())
@pytest.mark.parametrize(
    "name",
    ["fork-deadlock/helper_thread"]
    + [
        pytest.param(name, marks=pytest.mark.thorough)
        for name in (
            "lock-deadlock/join_under_lock",
            "worker-died/pool_segfault",
            "exit-hang/uploader_thread",
            "busy-loop/nan_tolerance",
        )
    ],
)
def test_a_job_in_another_python_is_diagnosed(bench, python, name):
    outcome = bench.watch("--stall-after", "5", python, TESTS / "programs" / f"{name}.py")

    assert (outcome.kinds, outcome.report["remarks"]) == ([name.partition("/")[0]], [])


@pytest.mark.parametrize("python", ["python", *other_pythons()[:1]])
def test_a_python_that_skips_the_probe_is_watched_from_outside_and_that_is_said(bench, python):
    outcome = bench.watch(python, "-I", TESTS / "programs/lock-deadlock/opposite_order.py")

    assert outcome.kinds == ["lock-deadlock"]
    assert "-I" in outcome.report["remarks"][0]


@pytest.mark.parametrize("reader", ["missing", "refused"])
def test_a_hang_is_diagnosed_without_the_stack_reader(bench, reader):
    bench.write("refused", "#!/bin/sh\necho 'Permission Denied' >&2; exit 1").chmod(0o755)
    program = TESTS / "programs/fork-deadlock/helper_thread.py"

    outcome = bench.watch(program, env={"UNSTALL_PY_SPY": str(bench.folder / reader)})

    assert outcome.kinds == ["fork-deadlock"]
    assert {"missing": "not installed", "refused": "does not allow"}[reader] in outcome.report["remarks"][0]


@pytest.mark.skipif(os.geteuid() != 0, reason="every test already runs as an ordinary user")
def test_an_ordinary_user_gets_a_diagnosis_and_may_not_visit_anothers_process(bench):
    # The one capability kept lets that user read an interpreter that is installed in root's home.
    caps = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *caps]
    shutil.copy(TESTS / "programs/fork-deadlock/native_mutex.py", bench.folder / "train.py")

    outcome = bench.run(*nobody, *UNSTALL, "run", "--on-hang", "exit", "env", sys.executable, "train.py")
    refused = bench.run(*nobody, *UNSTALL, "why", os.getpid())

    assert "fork-deadlock, proven" in outcome.stderr
    assert (refused.status, refused.stderr.count("\n")) == (1, 1)
    assert "belongs to root" in refused.stderr


def test_a_quiet_job_gets_one_calm_line_and_a_hang_that_ends_is_taken_back(bench):
    bench.write(
        "train.py",
        "import sys\nprint('50%|##  |', end='', file=sys.stderr, flush=True)\nopen('gate').read()\n",
    )
    os.mkfifo(bench.folder / "gate")
    process = bench.start(*UNSTALL, "run", "--json", "out.json", "--stall-after", "14", "train.py")
    assert wait_until(lambda: (bench.report() or {}).get("findings"))[0]["kind"] == "blocked-io"

    (bench.folder / "gate").write_text("go")

    outcome = bench.finish(process)
    assert outcome.stderr.startswith("50%|##  |\n")
    assert len(re.findall(r"\nunstall: no step yet after 1\d s; .* at train.py:3", outcome.stderr)) == 1
    assert (outcome.status, outcome.report["findings"]) == (0, [])


def test_fail_on_problem_fails_a_job_that_succeeded(bench):
    outcome = bench.watch("--fail-on-problem", TESTS / "programs/shared-file-offset/open_records.py")

    assert (outcome.status, outcome.report["job"]["exit_code"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.py"], 127, "no such script or command: missing.py"),
        (["no-such-\x1b[2Jtool"], 127, "no-such-\\x1b[2Jtool"),
        ([], 2, "nothing to run"),
        (["--jsn", "x", "train.py"], 2, "no such option: --jsn"),
        (["."], 126, "is a folder"),
    ],
)
def test_bad_input_gets_one_clear_line(bench, arguments, status, message):
    outcome = bench.unstall("run", *arguments)

    assert (outcome.status, outcome.stderr.count("\n")) == (status, 1)
    assert message in outcome.stderr


@pytest.mark.parametrize(
    ("before", "options", "message"),
    [
        ([], ["--out", "/proc/nowhere"], "cannot record in /proc/nowhere"),
        ([], ["--json", "/dev/full"], "cannot write /dev/full: No space left"),
        (["prlimit", "--fsize=100"], [], "the recording stops here"),
    ],
)
def test_the_job_runs_where_nothing_can_be_written(bench, before, options, message):
    outcome = bench.run(*before, *UNSTALL, "run", *options, "python", "-c", "print('trained')")

    assert (outcome.status, outcome.stdout) == (0, "trained\n")
    assert outcome.stderr.count(message) == 1
    assert "Traceback" not in outcome.stderr


def test_another_system_gets_one_clear_line(bench):
    outcome = bench.run(
        "python", "-c", "import sys, unstall.cli; sys.platform = 'darwin'; unstall.cli.main()"
    )

    assert (outcome.status, outcome.stderr) == (
        2,
        "unstall: only Linux is supported (WSL 2 counts), and this is darwin\n",
    )


@pytest.mark.parametrize(
    ("save", "load"),
    [
        ("np.save('data', rows)", "np.load('data.npy')"),
        ("pickle.dump(rows, open('data.npy', 'wb'))", "pickle.load(open('data.npy', 'rb'))"),
    ],
)
def test_a_file_made_by_an_older_script_is_noted_until_it_is_made_again(bench, save, load):
    def run(size):
        source = (
            f"import os, pickle, numpy as np\nrows = [0] * {size}\n"
            f"if not os.path.exists('data.npy'): {save}\n{load}\n"
        )
        bench.write("train.py", source)
        findings = bench.watch("train.py").report["findings"]
        return [(f["kind"], f["severity"], f["locations"][0]["line"]) for f in findings]

    assert run(10) == run(10) == []
    assert run(20) == [("stale-cache", "note", 4)]
    (bench.folder / "data.npy").unlink()
    assert run(20) == []


@pytest.mark.quiet
def test_other_programs_having_the_cores_is_not_blamed_on_the_job(bench):
    for _ in range(2 * len(os.sched_getaffinity(0))):  # They leave the import of torch in peace.
        bench.start("sh", "-c", "until [ -e imported ]; do sleep 0.1; done; while :; do :; done")
    bench.write(
        "train.py",
        """
        import time, torch
        open("imported", "w").close()
        weight, until = torch.ones(300, 300, requires_grad=True), time.monotonic() + 9
        while time.monotonic() < until:
            (weight @ weight).sum().backward()
        """,
    )
    findings = bench.watch("train.py").report["findings"]

    assert [(finding["kind"], finding["locations"]) for finding in findings] == [("cpu-contention", [])]


def test_an_error_whose_errno_is_not_a_number_is_still_recorded(bench):
    bench.write("train.py", "raise OSError('no such shard', 'part-7')")

    bench.watch("train.py")

    [raised] = recording.read(bench.folder / "recording")[0].of(Raised)
    assert (raised.errors[0].type, raised.errors[0].errno) == ("OSError", 0)


def test_a_lock_that_is_a_link_is_not_read_through(tmp_path):
    (tmp_path / "shard").write_text(f"{os.getpid()} " + "x" * 1000)
    (tmp_path / "data.lock").symlink_to("shard")

    assert lockfiles.describe(str(tmp_path / "data.lock"), waiter=0).holders == ()


@pytest.mark.parametrize("seconds", [0.0001, 0.003])
def test_time_off_a_core_goes_to_the_part_of_the_step_that_slept(bench, seconds):
    bench.write(
        "train.py",
        f"""
        import time, torch
        weight = torch.ones(1, requires_grad=True)
        loader = torch.utils.data.DataLoader(range(400), collate_fn=lambda _: time.sleep({seconds}))
        began = time.thread_time()
        for _ in loader:
            weight.sum().backward()
        print(time.thread_time() - began)
        """,
    )

    cpu_s = float(bench.watch("train.py").stdout)

    evidence = recording.read(bench.folder / "recording")[0]
    loop = evidence.progress(evidence.trainers[0])
    assert loop.wait_s - loop.wait_cpu_s > 0.7 * 400 * seconds
    assert loop.loop_cpu_s == pytest.approx(cpu_s, rel=0.2)
