"""The job cannot tell that it is being watched."""

import os
import re
import signal
import sys

import pexpect
import psutil
import pytest
from catalogue import TORCHRUN
from harness import UNSTALL, is_alive

TRAINING = """
    import multiprocessing, random, sys
    import numpy as np, torch
    from torch.utils.data import DataLoader

    class Noisy:
        def __len__(self):
            return 24

        def __getitem__(self, i):
            return torch.randn(4) + random.random() + float(np.random.rand())

    if __name__ == "__main__":
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        for workers, method in ((0, None), (2, "fork"), (1, "spawn"), (1, "forkserver")):
            for x in DataLoader(Noisy(), 4, True, num_workers=workers, multiprocessing_context=method):
                loss = model(x).square().mean()
                loss.backward()
                print(loss.item().hex())
        sys.stdout.flush()
        sys.stdout.buffer.write(b"\\xff\\r no newline")
        print(random.random(), np.random.rand(), torch.rand(1).item(), sys.path, sys.argv, end="")
        sys.exit(3)
"""
COUNTS_SIGNALS = """
    import signal, sys, time
    seen = []
    signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
    print("ready", flush=True)
    while not seen:
        time.sleep(0.01)
    time.sleep(1)
    print("signals:", len(seen))
    sys.exit(7)
"""


def test_output_status_and_random_streams_match_a_bare_run_under_every_start_method(bench):
    bench.write("train.py", TRAINING)
    bare = bench.start(sys.executable, "train.py", "--json", "-x")
    watched = bench.watch("train.py", "--json", "-x")

    assert (watched.status, watched.stdout) == (3, bench.finish(bare).stdout)
    assert watched.report["job"]["steps"] == 24
    assert watched.report["remarks"] == []
    loaded = (bench.folder / "recording/recording.jsonl").read_text().count('"fetches":6')
    assert loaded >= 3  # in the main process, the spawned worker and the forkserver's


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 keeps the probe's frames in a traceback")
def test_an_ordinary_exception_has_its_usual_traceback_and_no_finding(bench):
    bench.write(
        "train.py",
        """
        from torch.utils.data import DataLoader
        class Broken:
            def __len__(self): return 4
            def __getitem__(self, i): return 1 / 0
        list(DataLoader(Broken()))
        """,
    )
    bare = bench.start(sys.executable, "train.py")
    watched = bench.watch("train.py")

    assert bench.finish(bare).stderr in watched.stderr
    assert (watched.status, watched.report["findings"]) == (1, [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
def test_death_by_a_signal_is_passed_on_as_that_signal(bench, number):
    outcome = bench.watch("sh", "-c", f"ulimit -c 0; kill -{number.value} $$")

    assert (outcome.status, outcome.report["job"]["exit_code"]) == (-number, 128 + number)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_job_exactly_once(bench, number, send):
    bench.write("train.py", COUNTS_SIGNALS)
    process = bench.start(*UNSTALL, "run", "train.py", number.value)
    assert process.stdout.readline() == "ready\n"

    send(process.pid, number)

    outcome = bench.finish(process)
    assert (outcome.status, outcome.stdout) == (7, "signals: 1\n")


def test_the_terminal_the_debugger_and_ctrl_c_work(bench):
    bench.write(
        "train.py",
        """
        import signal, sys, time
        from tqdm import tqdm
        print("tty", sys.stdin.isatty(), sys.stdout.isatty(), sys.stderr.isatty())
        def train(answer=21):
            breakpoint()
            signal.signal(signal.SIGINT, signal.default_int_handler)  # pdb has set its own
            print("answer", answer)
            for _ in tqdm(range(3), desc="epoch"):
                time.sleep(600)
        train()
        """,
    )
    terminal = pexpect.spawn(
        UNSTALL[0],
        [*UNSTALL[1:], "run", "--on-hang", "exit", "--json", "out.json", "train.py"],
        cwd=bench.folder,
        env=bench.env,
        timeout=90,
    )
    try:
        terminal.expect("tty True True True")
        terminal.expect(r"\(Pdb\)")
        terminal.sendline("answer = 42")
        terminal.expect(
            r"\r\nunstall: no step yet after \d+ s; the job is waiting for input at train.py:[56]"
        )
        assert [(f["kind"], f["severity"]) for f in bench.report()["findings"]] == [
            ("waiting-for-input", "note")
        ]
        terminal.sendline("continue")
        terminal.expect("answer 42")
        terminal.expect("epoch:   0%")
        terminal.sendintr()
        terminal.expect("KeyboardInterrupt")
        terminal.expect(pexpect.EOF)
    finally:
        terminal.close(force=True)
    assert terminal.signalstatus == signal.SIGINT


def test_the_users_sitecustomize_and_modules_still_win(bench):
    bench.write("site/sitecustomize.py", "MARK = 'mine'")
    bench.write("resource.py", "MARK = 'my resource'")
    bench.write("train.py", "import resource, sitecustomize; print(sitecustomize.MARK, resource.MARK)")

    outcome = bench.watch("train.py", env={"PYTHONPATH": str(bench.folder / "site")})

    assert (outcome.stdout, outcome.report["remarks"]) == ("mine my resource\n", [])


def test_ignored_signals_descriptors_and_threads_are_as_in_a_bare_run(bench):
    bench.write(
        "train.py",
        """
        import os, signal, threading
        print(signal.getsignal(signal.SIGHUP), signal.pthread_sigmask(signal.SIG_BLOCK, []), os.read(7, 99))
        print(threading.active_count(), input())
        """,
    )
    shell = ["sh", "-c", 'trap "" HUP; echo typed | "$@" 7<train.py', "sh"]

    assert (
        bench.run(*shell, *UNSTALL, "run", "train.py").stdout
        == bench.run(*shell, "python", "train.py").stdout
        != ""
    )


def test_a_signal_that_arrives_during_a_garbage_collection_is_not_lost(bench):
    bench.write(
        "train.py",
        """
        import ctypes, functools, gc, os, signal, weakref, torch

        class Cycle:
            pass

        # Compiled code sends it from within the collection, so no Python code runs until that is over.
        cycle = Cycle()
        cycle.me = cycle
        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.py_object)
        kill = signature(("kill", ctypes.CDLL(None)))
        watch = weakref.ref(cycle, functools.partial(kill, os.getpid(), signal.SIGINT))
        try:
            del cycle
            gc.collect()
            print("lost")
        except KeyboardInterrupt:
            print("interrupted")
        """,
    )

    assert bench.watch("train.py").stdout == "interrupted\n"


def test_a_fault_in_the_probe_is_reported_and_never_reaches_the_job(bench):
    bench.write(
        "train.py",
        """
        import sys, torch
        sys.modules["_unstall_probe.hooks.steps"].state = None
        for x in torch.utils.data.DataLoader(torch.ones(3, 1)):
            (x * torch.ones(1, requires_grad=True)).sum().backward()
        print("finished")
        """,
    )
    outcome = bench.watch("train.py")

    assert (outcome.status, outcome.stdout) == (0, "finished\n")
    assert "probe" in outcome.report["remarks"][0]


def test_a_job_that_reuses_every_descriptor_gets_nothing_written_into_its_files(bench):
    bench.write(
        "train.py",
        """
        import os, threading
        os.closerange(3, 64)
        files = [open(f"file{n}", "w") for n in range(20)]
        threading.Thread(target=lambda: 1 / 0).start()
        """,
    )
    assert bench.watch("train.py").status == 0
    assert [path.stat().st_size for path in bench.folder.glob("file*")] == [0] * 20


def test_looking_at_a_stalled_job_keeps_none_of_its_objects_alive(bench):
    bench.write(
        "train.py",
        """
        import pathlib, time, weakref
        class Big: pass
        def train():
            big = Big()
            watch = weakref.ref(big)
            recorded = pathlib.Path("recording/recording.jsonl")
            while not recorded.exists() or recorded.read_text().count('"Snapshot"') < 2:
                time.sleep(0.1)
            del big
            print(watch())
        train()
        """,
    )
    assert bench.watch("train.py").stdout == "None\n"


def test_looking_at_a_stalled_rank_imports_no_part_of_torch(bench):
    bench.write(
        "train.py",
        """
        import pathlib, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        before, recorded = set(sys.modules), pathlib.Path("recording/recording.jsonl")
        while '"op":"all_reduce"' not in recorded.read_text():
            time.sleep(0.1)
        assert not [name for name in set(sys.modules) - before if name.startswith("torch")]
        """,
    )
    outcome = bench.watch(sys.executable, *TORCHRUN, "train.py", env={"GLOO_SOCKET_IFNAME": "lo"})

    assert outcome.status == 0, outcome.stderr


def test_on_hang_exit_ends_the_whole_tree_and_nothing_else(bench):
    bench.write(
        "train.py",
        """
        import os, signal, subprocess, threading
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        print(os.getpid(), daemon, subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
        lock = threading.Lock()
        with lock:
            with lock:
                pass
        """,
    )
    script = 'sleep 600 >/dev/null 2>&1 & echo $!; exec "$@"'
    outcome = bench.run("sh", "-c", script, "sh", *UNSTALL, "run", "--on-hang", "exit", "train.py")

    bystander, *job = map(int, re.findall(r"\d+", outcome.stdout))
    assert outcome.status == 124
    assert "lock-deadlock" in outcome.stderr
    assert [is_alive(pid) for pid in job] == [False] * 3
    assert psutil.Process(bystander).name() == "sleep"


def test_reading_a_running_functions_variables_never_takes_them_from_eval(bench):
    """Before Python 3.13 they share one dict. The audit hook stands for the probe's thread getting a turn."""
    bench.write(
        "job.py",
        """
        import sys
        from unstall.probe.introspect.frames import local_variables

        def work(wanted):
            frame = sys._getframe()
            sys.addaudithook(lambda event, _: event == "compile" and local_variables(frame))
            return eval("wanted")

        print(work(7))
        """,
    )

    assert bench.run(sys.executable, "job.py").stdout == "7\n"
