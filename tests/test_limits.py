"""Quotas, kills and other endings, on cgroup trees in a temporary folder and on changed recordings."""

import lzma

import msgspec
import pytest
from catalogue import TESTS
from msgspec.structs import replace

from unstall import recording, rules
from unstall.evidence.base import Frame
from unstall.evidence.events import Error, Raised
from unstall.evidence.run import End, Evidence
from unstall.evidence.samples import Tick
from unstall.sources.machine import Cgroups
from unstall.watcher.loop import Judge

GB = 10**9
VERSION_2 = {
    "proc/cgroup": "0::/job/step\n",
    "proc/mountinfo": "30 1 0:26 / {root}/fs rw - cgroup2 cgroup2 rw\n",
    "fs/job/cpu.max": "50000 100000\n",
    "fs/job/cpu.stat": "nr_throttled 9\nthrottled_usec 2500000\n",
    "fs/job/memory.max": f"{4 * GB}\n",
    "fs/job/memory.current": f"{3 * GB}\n",
    "fs/job/memory.stat": f"inactive_file {GB}\n",
    "fs/job/step/cpu.max": "max 100000\n",
    "fs/job/step/memory.max": "max\n",
    "fs/job/step/memory.events": "oom 3\noom_kill 2\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "proc/mountinfo": "30 1 0:26 /docker/abc {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "31 1 0:27 /docker/abc {root}/memory rw - cgroup cgroup rw,memory\n",
    "cpu/cpu.cfs_quota_us": "50000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/cpu.stat": "throttled_time 2500000000\n",
    "memory/memory.limit_in_bytes": f"{4 * GB}\n",
    "memory/memory.usage_in_bytes": f"{3 * GB}\n",
    "memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GB}\n",
    "memory/memory.oom_control": "under_oom 0\noom_kill 2\n",
}


@pytest.mark.parametrize("tree", [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_the_tightest_limit_on_any_ancestor_is_read(bench, tree):
    for name, content in tree.items():
        bench.write(name, content.format(root=bench.folder))

    found = Cgroups(bench.folder / "proc")

    assert (found.quota_cores, found.throttled_s()) == (0.5, 2.5)
    assert (found.memory_bytes, found.free_bytes(), found.oom_kills()) == (4 * GB, 2 * GB, 2)


def records_of(name):
    lines = lzma.decompress((TESTS / f"recordings/{name}.jsonl.xz").read_bytes()).splitlines()
    return [recording.decoder.decode(line) for line in lines[1:]]


def test_a_quota_is_named_and_silences_the_wait_for_data():
    start, *records = records_of("input-bound/npz_volume")
    start = replace(start, machine=replace(start.machine, cpu_quota_cores=0.5))
    throttled = [replace(r, throttled_s=3 * r.t) if isinstance(r, Tick) else r for r in records]

    (finding,) = rules.diagnose(Evidence(start, throttled))

    assert (finding.kind, finding.locations) == ("cpu-contention", ())
    assert "0.5" in finding.evidence[0]


@pytest.mark.parametrize(("kills", "kinds"), [(1, ["out-of-memory"]), (0, ["memory-leak"])])
def test_sigkill_is_out_of_memory_only_where_the_kernel_counted_a_kill(kills, kinds):
    start, *records = records_of("memory-leak/metric_graph")
    cut = [record for record in records if record.t < 0.8 * records[-1].t]
    last = next(record for record in reversed(cut) if isinstance(record, Tick))
    ending = [
        replace(last, t=last.t + 0.1, samples=(), oom_kills=last.oom_kills + kills),
        End(last.t + 0.1, -9),
    ]

    findings = rules.diagnose(Evidence(start, [*cut, *ending]))

    assert [finding.kind for finding in findings] == kinds
    assert findings[0].variables == ("scores",)
    assert ("batch size 16" in msgspec.json.encode(findings[0]).decode()) == bool(kills)


def test_a_leak_is_announced_while_the_job_still_runs():
    start, *records = records_of("memory-leak/metric_graph")

    early = Judge(
        Evidence(start, [record for record in records if record.t < 0.75 * records[-1].t])
    ).early_warnings()

    assert [finding.kind for finding in early] == ["memory-leak"]


def test_a_buffer_that_is_filling_is_at_no_moment_announced_as_a_leak():
    start, *records = records_of("healthy/replay_buffer")
    evidence = Evidence(start)

    for record in records:
        evidence.add(record)
        assert Judge(evidence).early_warnings() == []


@pytest.mark.parametrize(("line_offset", "kinds"), [(0, ["unknown-stall"]), (1, [])])
def test_a_stall_stands_only_if_the_job_failed_where_it_had_stood(line_offset, kinds):
    start, *records, end = records_of("unknown-stall/long_sleep")
    evidence = Evidence(start, records)
    (stood,) = rules.hang(evidence).locations
    error = Error("ValueError", "", (Frame(stood.file, stood.line + line_offset, user=True),))

    evidence.add(Raised(end.t, start.pid, "main", (error,)))
    evidence.add(End(end.t, 1))

    assert [finding.kind for finding in rules.diagnose(evidence)] == kinds


def test_a_worker_out_of_descriptors_is_the_cause_even_if_its_error_never_arrives():
    start, *records = records_of("fd-exhausted/cached_handles")
    cut_off = [
        replace(r, errors=(Error("EOFError", ""),), descriptors=None)
        if isinstance(r, Raised) and r.where == "main"
        else r
        for r in records
    ]

    assert [finding.kind for finding in rules.diagnose(Evidence(start, cut_off))] == ["fd-exhausted"]
