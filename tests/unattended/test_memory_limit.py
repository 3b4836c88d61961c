"""What is said of a job at its cgroup's memory limit. `tests/systems` has a real kernel do the same."""

import json

import pytest
from catalogue import TESTS

from unstall import recording, rules
from unstall.evidence.run import End, Evidence, Machine, Start
from unstall.evidence.samples import HeldForMemory, Sample, Tick
from unstall.watcher.retention import Archive

GB, DAY_S = 10**9, 86400
BEGAN = json.loads((TESTS / "formats/status-1.json").read_text())["began_unix_time"]


@pytest.fixture
def own_state(bench, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", bench.env["XDG_STATE_HOME"])


def recorded(save, left_gb, **limit):
    """A day at half of the limit, and then a second at each of these amounts left."""
    start = Start(0, ("train.py",), "/job", BEGAN, 7, Machine((0,), memory_bytes=16 * GB, **limit))
    save(start)
    archive = Archive(evidence := Evidence(start), save)
    steady = [(t, 8) for t in range(0, DAY_S + 1, 3600)]
    for t, left in [*steady, *enumerate(left_gb, DAY_S + 1)]:
        used = int((16 - left) * GB)
        archive.tick(Tick(t, (Sample(7, used, used),), used, int(left * GB)))
    return evidence


@pytest.mark.parametrize(
    ("left_gb", "is_lost", "kinds"),
    [
        ([6, 4, 2], True, ["out-of-memory"]),
        ([8 - n / 10 for n in range(80)], True, ["out-of-memory"]),
        ([6, 4, 2], False, []),
        ([8] * 9, True, []),
        ([4] * 9, True, []),
    ],
)
@pytest.mark.usefixtures("own_state")
def test_a_recording_that_stops_as_memory_runs_out_is_explained_once_its_watcher_is_lost(
    bench, left_gb, is_lost, kinds
):
    recorded(recording.Writer(bench.folder / "job").write, left_gb, kills_whole_group=True)
    if is_lost:
        bench.write("job/status-1.json", (TESTS / "formats/status-1.json").read_text())

    outcome = bench.unstall("report", "job", "--format", "json", "-o", "out.json")

    assert outcome.kinds == kinds
    assert any("OOMKilled" in remark for remark in outcome.report["remarks"]) == is_lost


@pytest.mark.parametrize(
    ("share", "is_throttled", "verdicts"),
    [(0.5, True, [("problem", "proven")]), (0.5, False, [("problem", "likely")]), (0.01, True, [])],
)
def test_time_spent_waiting_for_memory_is_a_cost(share, is_throttled, verdicts):
    evidence = recorded(lambda _record: None, [0], memory_is_throttled=is_throttled)
    evidence.add(HeldForMemory(DAY_S, share * DAY_S))
    evidence.add(End(DAY_S + 2, 0))

    found = [each for each in rules.diagnose(evidence) if each.kind == "out-of-memory"]

    assert [(each.severity, each.certainty) for each in found] == verdicts
