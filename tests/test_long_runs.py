"""A run of a week stays small, and loses nothing that matters."""

import os

import pytest
from simulated_week import GB, WEEK_S, Run

from unstall import recording, rules
from unstall.evidence.run import Evidence
from unstall.evidence.samples import Tick


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return recording.Writer(tmp_path / "run")


def both(run, writer) -> tuple[Evidence, Evidence]:
    return run.evidence, recording.read(writer.path)[0]


def test_one_spike_and_the_last_crash_survive_a_week(writer):
    run = Run(writer.write, spike_t=400_020)
    run.train_until(WEEK_S + 60, tick_s=60)
    run.lose_a_worker()
    run.end(1)

    assert writer.path.stat().st_size < 50e6
    for evidence in both(run, writer):
        report = rules.report(evidence)
        assert [finding.kind for finding in report.findings] == ["worker-died", "memory-spike"]
        assert [at.line for at in report.findings[0].locations[:2]] == [17, 6]
        assert report.job.peak_memory_bytes > 8 * GB
        assert sum(len(tick.samples) for tick in evidence.of(Tick)) <= 6000
    assert len(run.evidence.latest) < 3000  # of 40,000 workers


def test_a_slow_leak_and_a_late_hang_survive_a_week_and_the_watchers_death(writer):
    run = Run(writer.write, leak_bytes_per_s=20_000)
    run.train_until(WEEK_S + 60, tick_s=60)
    for seconds in range(3, 90, 6):
        run.look(run.t + seconds, run.t)
    run.archive.keep_stall()

    for evidence in both(run, writer):
        assert [finding.kind for finding in rules.diagnose(evidence)] == ["unknown-stall", "memory-leak"]


def test_old_recordings_are_dropped_by_number_and_by_size(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for number in range(80):
        folder = recording.runs_folder() / f"20200101-{number:06}-99999999"
        folder.mkdir(parents=True)
        (folder / recording.FILE_NAME).touch()

    recording.Writer(None)
    by_number = recording.recent_runs()
    for folder in by_number[1:]:
        os.truncate(folder / recording.FILE_NAME, 100_000_000)
    recording.Writer(None)

    assert len(by_number) == 50
    assert recording.recent_runs()[1:] == by_number[:5]


def test_a_run_that_another_machine_is_still_writing_is_not_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    nodes = [recording.runs_folder() / f"20200101-{number:06}.000@0badcafe-99999999" for number in range(60)]
    for folder in nodes:
        folder.mkdir(parents=True)
        (folder / recording.FILE_NAME).touch()
    for path in (nodes[0] / recording.FILE_NAME, nodes[0]):
        os.utime(path, (0, 0))

    recording.Writer(None)

    assert recording.recent_runs()[1:] == nodes[:0:-1]


def test_slow_loading_is_still_blamed_on_the_workers_of_which_few_are_remembered(writer):
    run = Run(writer.write, wait_share=0.3)
    run.train_until(WEEK_S // 2 + 60, tick_s=60)
    run.end(0)

    [finding] = rules.diagnose(run.evidence)
    assert finding.kind == "input-bound"
    assert "Loading a batch takes 143 ms in 8 workers" in finding.evidence[1]
