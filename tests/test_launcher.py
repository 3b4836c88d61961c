"""To the job and to its caller, `unstall run COMMAND` is the same as COMMAND."""

import os
import signal
import subprocess
import sys

import pexpect
import psutil
import pytest
from harness import UNSTALL, is_alive, wait_until

RUN = [*UNSTALL, "run", "--json", "out.json"]
CATCHABLE = sorted(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))
ECHOES_SIGNALS = """
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print("ready", flush=True)
    while True:
        print(int(signal.sigwait(signal.valid_signals())), flush=True)
"""
WAITS = ["sh", "-c", "echo $$; read line; exit 7"]


def bare_and_watched(bench, *command, before=(), env=None):
    outcomes = [bench.run(*before, *prefix, *command, env=env) for prefix in ([], RUN)]
    return [(outcome.status, outcome.stdout) for outcome in outcomes]


def waiting_job(bench):
    command = bench.start(*RUN, *WAITS, stdin=subprocess.PIPE)
    return command, psutil.Process(int(command.stdout.readline()))


@pytest.mark.parametrize(
    "settings",
    [
        "signal(SIGCHLD, SIG_IGN)",
        "[signal(n, SIG_IGN) for n in valid_signals() - {SIGKILL, SIGSTOP}]",
        "pthread_sigmask(SIG_BLOCK, valid_signals())",
        "pthread_sigmask(SIG_BLOCK, [SIGCHLD, SIGTERM, SIGRTMIN + 2])",
    ],
)
def test_the_job_inherits_the_callers_signal_settings_and_its_status_comes_back(bench, settings):
    pipes = "signal(SIGPIPE, SIG_DFL); signal(SIGXFSZ, SIG_DFL)"
    caller = (
        f"import os, sys; from signal import *; {settings}; {pipes}; os.execvp(sys.argv[1], sys.argv[1:])"
    )
    job = ["sed", "-nE", "/^Sig(Blk|Ign)/p; $q7", "/proc/self/status"]

    bare, watched = bare_and_watched(bench, *job, before=[sys.executable, "-c", caller])

    assert watched == bare
    assert (bare[0], bare[1].count("\n")) == (7, 2)


def test_death_by_a_signal_that_the_caller_had_blocked_is_passed_on(bench):
    block = "import os, sys, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [15])"
    caller = [sys.executable, "-c", f"{block}; os.execvp(sys.argv[1], sys.argv[1:])"]
    job = "import os, signal; signal.pthread_sigmask(signal.SIG_SETMASK, []); os.kill(os.getpid(), 15)"

    assert bare_and_watched(bench, "python", "-c", job, before=caller) == [(-15, "")] * 2


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_reaches_the_job_once_and_the_watcher_outlives_them(bench, send):
    bench.write("train.py", ECHOES_SIGNALS)
    command = bench.start(*RUN, "train.py")
    assert command.stdout.readline() == "ready\n"
    [job] = [p for p in psutil.Process(command.pid).children(True) if p.cmdline()[1:] == ["train.py"]]
    marker, heard = int(signal.SIGRTMAX), []

    for number in CATCHABLE[:-1]:
        send(command.pid, number)
        os.kill(command.pid, marker)  # It comes last, so a second copy of the signal would be seen before it.
        heard += [int(line) for line in iter(command.stdout.readline, f"{marker}\n")]
    job.kill()

    assert heard == CATCHABLE[:-1]
    assert bench.finish(command).report["job"]["exit_code"] == 128 + signal.SIGKILL


@pytest.mark.parametrize("is_typed", [True, False], ids=["Ctrl-Z", "SIGTSTP"])
def test_ctrl_z_gives_the_prompt_back_and_fg_carries_on(bench, is_typed):
    bench.write("job.sh", "echo pid $$.; read line; exit 7")
    shell = pexpect.spawn("bash --norc -i", cwd=bench.folder, env=bench.env, timeout=90, encoding="utf-8")
    try:
        shell.sendline(f"{' '.join(RUN)} --on-hang exit job.sh")
        shell.expect(r"pid (\d+)\.")
        job = psutil.Process(int(shell.match[1]))
        relay = job.parent().parent()
        if is_typed:
            shell.sendcontrol("z")
        else:
            relay.send_signal(signal.SIGTSTP)
        shell.expect("Stopped")
        assert job.status() == psutil.STATUS_STOPPED
        shell.sendline("echo status $?")
        shell.expect(f"status {128 + signal.SIGTSTP}")
        shell.sendline("fg")
        wait_until(lambda: psutil.STATUS_STOPPED not in (job.status(), relay.status()))
        shell.sendline("an answer")
        wait_until(lambda: not is_alive(relay.pid))
        shell.sendline("echo status $?")
        shell.expect("status 7")
    finally:
        shell.close(force=True)


def test_a_job_that_is_stopped_and_continued_by_its_own_pid_takes_the_command_with_it(bench):
    command, job = waiting_job(bench)

    job.suspend()
    assert os.WSTOPSIG(os.waitpid(command.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
    job.resume()

    assert bench.finish(command, "\n").status == 7


def test_killing_the_command_kills_the_job_and_leaves_a_report(bench):
    command, job = waiting_job(bench)
    watcher = job.parent()

    command.kill()

    wait_until(lambda: not is_alive(job.pid) and not is_alive(watcher.pid))
    assert bench.report()["job"]["exit_code"] == 128 + signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_signals_and_status_do_not_depend_on_the_watcher(bench, number):
    job = "trap 'exit 5' USR1; echo $PPID; while :; do sleep 0.1; done"
    command = bench.start(*RUN, "sh", "-c", job)
    os.kill(int(command.stdout.readline()), number)

    command.send_signal(signal.SIGUSR1)

    outcome = bench.finish(command)
    assert outcome.status == 5
    assert ("the watcher died" in outcome.stderr) == (number == signal.SIGKILL)


def test_what_the_job_leaves_in_the_background_carries_on(bench):
    os.mkfifo(bench.folder / "gate")

    assert bench.run(*RUN, "sh", "-c", "(read x <gate; python -c 'print(6 * 7)') >log 2>&1 &").status == 0

    (bench.folder / "gate").write_text("go\n")
    assert wait_until((bench.folder / "log").read_text).strip() == "42"


def test_a_program_that_cannot_be_executed_gets_one_clear_line(bench):
    bench.write("job", "#!/no/such/interpreter").chmod(0o755)

    outcome = bench.run(*RUN, "./job")

    assert (outcome.status, outcome.stderr) == (126, "unstall: cannot run ./job: No such file or directory\n")


@pytest.mark.parametrize("locale", [["LANG=C"], ["LC_CTYPE=POSIX"], []])
def test_a_command_gets_the_callers_environment(bench, locale):
    caller = ["env", "-u", "LC_ALL", "-u", "LC_CTYPE", "-u", "LANG", *locale]

    bare, watched = (set(out.splitlines()) for _, out in bare_and_watched(bench, "env", before=caller))

    assert {line for line in bare ^ watched if not line.startswith(("UNSTALL_", "PYTHONPATH="))} == set()


@pytest.mark.parametrize(
    ("line", "is_probed"),
    [
        ("export PYTHONPATH=$PYTHONPATH:$PWD/extra", True),
        ('export PYTHONPATH="extra:${PYTHONPATH:-}"  # or ${PYTHONPATH:-$PWD}', True),
        ("export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}extra", True),
        ('. "$(dirname "$0")/paths.sh"', True),
        (":", True),
        ("export PYTHONPATH=${PYTHONPATH:-$PWD}", False),
        ('[ -z "$PYTHONPATH" ] && export PYTHONPATH=extra', False),
    ],
)
def test_a_script_that_builds_on_an_empty_pythonpath_gets_the_same_modules(bench, line, is_probed):
    bench.write("tools/train.py", "import sys; print(sys.path); print('_unstall_probe' in sys.modules)")
    bench.write("tools/paths.sh", "export PYTHONPATH=$PYTHONPATH:extra")
    bench.write("tools/job", f"#!/bin/sh\n{line}\npython tools/train.py").chmod(0o755)

    bare, watched = bare_and_watched(bench, "tools/job", before=["env", "-u", "PYTHONPATH"])

    assert watched[1].splitlines() == [bare[1].splitlines()[0], str(is_probed)]
    assert ("PYTHONPATH" in " ".join(bench.report()["remarks"])) != is_probed


def test_a_program_that_builds_on_an_empty_pythonpath_still_finds_the_current_folder(bench):
    bench.write("models.py", "print('found')")
    bench.write("tools/train.py", "import models")
    bench.write("start.py", "import os; os.system('PYTHONPATH=$PYTHONPATH:extra python tools/train.py')")

    outcomes = bare_and_watched(bench, "python", "start.py", before=["env", "-u", "PYTHONPATH"])

    assert outcomes == [(0, "found\n")] * 2


@pytest.mark.parametrize(
    ("caller", "words"),
    [
        ([], ["own/train.py"]),
        ([], ["link.py"]),
        ([], ["own"]),
        (
            [],
            [
                "-c",
                "import sys; sys.path.insert(0, 'own'); import resource, dis; print(dis.MINE, resource.MINE)",
            ],
        ),
        (["env", "-C", "own"], ["-m", "train"]),
        (["env", "-C", "own"], ["-c", "import train"]),
        (["env", "PYTHONPATH=own"], ["-m", "train"]),
    ],
)
def test_the_jobs_modules_win_over_standard_ones_of_the_same_name(bench, caller, words):
    for name in ("resource", "dis", "json"):
        bench.write(f"own/{name}.py", f"MINE = True; print('importing {name}')")
    for name in ("train", "__main__"):
        bench.write(f"own/{name}.py", "import resource, dis, json; print(resource.MINE, dis.MINE, json.MINE)")
    (bench.folder / "link.py").symlink_to("own/train.py")

    bare = bench.run(*caller, "python", *words)
    watched = bench.run(*caller, *UNSTALL, "run", "python", *words)

    assert (watched.status, watched.stdout) == (0, bare.stdout)
    assert "no problem found" in watched.stderr
    assert "without the probe" not in watched.stderr
