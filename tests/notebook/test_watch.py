"""`unstall.watch()` in a script, and the extension in IPython's terminal."""

import json
import signal
import sys
import time

import pexpect
import psutil
import pytest
from harness import is_alive, wait_until

DEADLOCK = """
    import threading
    lock = threading.Lock()

    def twice():
        with lock:
            with lock:
                pass
"""


def python(bench, source):
    outcome = bench.run(sys.executable, bench.write("job.py", source))
    assert outcome.status == 0, outcome.stderr
    return outcome


def test_importing_unstall_loads_nothing_else(bench):
    outcome = python(
        bench,
        """
        import sys
        before = set(sys.modules)
        import unstall
        print(*set(sys.modules) - before)
        print(all(hasattr(unstall, name) for name in unstall.__all__), "IPython" in sys.modules)
        """,
    )

    assert outcome.stdout.split() == ["unstall", "True", "False"]


def test_a_block_gives_typed_findings_and_leaves_the_program_as_it_was(bench):
    outcome = python(
        bench,
        """
        import os, sys, unstall

        def state():
            return dict(os.environ), len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

        before = state()
        try:
            with unstall.watch(out="recording") as watch:
                print(sys.modules["_unstall_probe.channel"].watcher_pid)
                if os.fork() == 0:
                    watch.stop()
                    sys.exit()
                os.wait()
                try:
                    os.wait()
                except ChildProcessError:
                    print("childless")
                assert watch.findings == () and watch.report().job.exit_code is None
                bytearray(1 << 60)
        except MemoryError:
            [finding] = watch.findings
        assert isinstance(finding, unstall.Finding) and isinstance(watch.report(), unstall.Report)
        print(finding.kind, finding.locations[0].line, watch.recording.name, state() == before)
        """,
    )

    watcher, *rest = outcome.stdout.split()
    assert rest == ["childless", "out-of-memory", "19", "recording", "True"]
    assert outcome.stderr.count("PROBLEM") == 1
    wait_until(lambda: not is_alive(int(watcher)))
    assert "out-of-memory" in bench.unstall("report", "recording").stdout


def test_a_call_explains_a_hang_while_it_hangs(bench):
    bench.write("job.py", f"{DEADLOCK}\n    import unstall\n    unstall.watch(stall_after=1)\n    twice()")
    with (bench.folder / "errors").open("w") as errors:
        job = bench.start(sys.executable, "job.py", stderr=errors)

    wait_until(lambda: "job.py:6" in (bench.folder / "errors").read_text())

    assert job.poll() is None
    assert "lock-deadlock" in (bench.folder / "errors").read_text()


@pytest.mark.thorough
def test_a_suspended_program_has_not_hung(bench):
    source = "import os, signal, unstall; unstall.watch(stall_after=1); os.kill(os.getpid(), signal.SIGSTOP)"
    job = bench.start(sys.executable, "-c", source)
    wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(9)  # longer than a hang needs to be told
    job.send_signal(signal.SIGCONT)

    assert bench.finish(job).stderr == ""


@pytest.mark.thorough
def test_watches_nest_and_follow_one_another(bench):
    outcome = python(
        bench,
        """
        import torch, unstall
        loader = torch.utils.data.DataLoader(torch.ones(6, 2), num_workers=1, persistent_workers=True)

        def train():
            for batch in loader:
                batch.requires_grad_().sum().backward()

        for _ in range(2):
            outer = unstall.watch()
            train()
            with unstall.watch() as inner:
                train()
            train()
            print(inner.report().job.steps, outer.stop().job.steps)
        """,
    )

    assert (outcome.stdout.split(), outcome.stderr) == (["6", "18", "6", "18"], "")


@pytest.mark.thorough
def test_remedies_end_with_their_block(bench):
    outcome = python(
        bench,
        """
        import resource, torch, unstall
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 1000))
        loader = torch.utils.data.DataLoader(range(4))

        def show():
            list(loader), list(loader)
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            print(limit, loader.num_workers > 0, loader.persistent_workers)

        with unstall.watch():
            for _ in range(2):
                with unstall.watch(fix="raise-file-limit,worker-count,persistent-workers"):
                    show()
                show()
        """,
    )

    assert outcome.stdout.splitlines() == ["1000 True True", "200 False False"] * 2


@pytest.mark.thorough
def test_under_unstall_run_that_watcher_keeps_the_job(bench):
    bench.write(
        "job.py",
        """
        import torch, unstall
        with unstall.watch() as watch:
            for _ in range(5):
                torch.ones(1, requires_grad=True).backward()
        print(watch.findings, watch.recording.name)
        """,
    )

    outcome = bench.watch("job.py")

    assert (outcome.stdout, outcome.report["job"]["steps"]) == ("() recording\n", 5)


@pytest.mark.thorough
def test_an_uncaught_error_is_explained_at_exit(bench):
    outcome = bench.run(sys.executable, "-c", "import unstall; unstall.watch(); bytearray(1 << 60)")

    assert (outcome.status, outcome.stderr.count("out-of-memory")) == (1, 1)
    assert json.loads(bench.unstall("report", "--format", "json").stdout)["job"]["exit_code"] == 1


@pytest.mark.parametrize(
    ("arguments", "complaint"), [("fix='all'", "no remedy called 'all'"), ("stall_after=0", "1 s or more")]
)
def test_bad_arguments_are_named(bench, arguments, complaint):
    assert complaint in bench.run(sys.executable, "-c", f"import unstall; unstall.watch({arguments})").stderr


@pytest.mark.thorough
def test_ipython_in_a_terminal(bench):
    bench.write("locks.py", DEADLOCK)
    env = {**bench.env, "IPYTHONDIR": str(bench.folder / "ipython"), "TERM": "xterm"}
    command = ["-m", "IPython", "--simple-prompt", "--ext", "unstall"]
    shell = pexpect.spawn(sys.executable, command, cwd=bench.folder, env=env, timeout=90, encoding="utf-8")
    try:
        shell.expect_exact("In [1]")
        shell.sendline(
            "import locks, _unstall_probe.channel as c; print('watcher', c.watcher_pid); locks.twice()"
        )
        shell.expect(r"watcher (\d+)")
        watcher = int(shell.match[1])
        shell.expect_exact("Cell In[1]:1")
        shell.sendintr()
        shell.expect_exact("In [2]")
        shell.sendline("%unstall")
        shell.expect_exact("locks.py:6")
        shell.sendline("exit")
        shell.expect(pexpect.EOF)
    finally:
        shell.close(force=True)

    wait_until(lambda: not is_alive(watcher))
