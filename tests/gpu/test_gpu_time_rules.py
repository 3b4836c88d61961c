"""The time account on recordings of the simulated GPU, with some of their evidence changed."""

import lzma

import pytest
from gpu.gpu_stand_ins import HERE
from msgspec.structs import replace

from unstall import recording, rules
from unstall.evidence.base import Frame
from unstall.evidence.gpu import (
    CudaStarted,
    GpuBusy,
    GpuLooks,
    GpuOperations,
    GpuTenants,
    MatrixProducts,
    Tenant,
)
from unstall.evidence.run import Evidence
from unstall.evidence.samples import Hit, Profile
from unstall.recording.format import decoder
from unstall.rules.model.chores import EMPTYING_CACHE, chore_of
from unstall.rules.model.gpu_time import GpuTime
from unstall.rules.speed.loading_advice import Pipeline

LOGS = "healthy/logging_that_only_waits_for_kernels_costs_nothing"
TINY = "gpu-idle/a_host_that_cannot_queue_kernels_fast_enough"
EXPOSED = "hot-spot/host_work_after_a_result_is_read_is_blamed_and_the_reading_is_not"


def report(name, change=lambda record: record):
    """Return the report on a recording. `change` returns each record's replacement, or None to drop it."""
    path = HERE / "recordings/simulated" / f"{name}.jsonl.xz"
    start, *records = map(decoder.decode, lzma.decompress(path.read_bytes()).splitlines()[1:])
    return rules.report(Evidence(start, filter(None, map(change, records))))


def without(*kinds):
    return lambda record: None if isinstance(record, kinds) else record


def of_kind(whole, kind):
    return [finding for finding in whole.findings if finding.kind == kind]


def speed_findings(whole):
    return [finding for finding in whole.findings if finding.kind not in ("cpu-contention", "slow-startup")]


@pytest.mark.parametrize("lacking", [GpuLooks, GpuBusy])
def test_either_the_probe_or_the_driver_shows_that_a_wait_costs_nothing(lacking):
    whole = report(LOGS, without(lacking))

    assert not speed_findings(whole) and whole.job.gpu_busy_share > 0.85


def test_with_neither_a_line_that_may_be_waiting_is_never_proven():
    whole = report(LOGS, without(GpuLooks, GpuBusy))

    assert {finding.certainty for finding in speed_findings(whole)} == {"likely"}
    assert whole.job.gpu_busy_share is None


def test_the_copy_in_a_save_costs_nothing_though_it_is_seen_only_at_its_end():
    line = Frame("train.py", 9, "main", user=True)
    copying = (Frame("/lib/torch/storage.py", 0, "cpu"), line)
    writing = (Frame("/lib/torch/serialization.py", 0, "_save"), line)
    looks = GpuLooks(t=10, pid=1, seconds=10, idle=(Hit(copying, 5), Hit(writing, 50)))
    gpu = GpuTime([looks], None, None, lambda stack: "saving")

    costs = gpu.idle_seconds([(copying, "saving", "other", 9), (writing, "saving", "other", 1)])

    assert costs == pytest.approx([0, 1], abs=0.01)


def busy_by_driver(record):
    return (
        replace(record, percent=dict.fromkeys(record.percent, 97)) if isinstance(record, GpuBusy) else record
    )


@pytest.mark.parametrize("name", [TINY, EXPOSED])
def test_an_empty_default_stream_is_no_idle_gpu_while_the_driver_sees_work(name):
    assert not speed_findings(report(name, busy_by_driver))


def test_another_programs_kernels_do_not_hide_idle_time():
    def shared(record):
        if isinstance(record, GpuTenants) and record.tenants:
            return replace(record, tenants=(*record.tenants, Tenant(record.tenants[0].uuid, 1)))
        return busy_by_driver(record)

    [alone], [beside] = (of_kind(whole, "gpu-idle") for whole in (report(TINY), report(TINY, shared)))

    assert (alone.certainty, beside.certainty) == ("proven", "likely")
    assert beside.cost_seconds == alone.cost_seconds


def test_work_beside_the_model_is_gpu_idle_only_where_it_queues_kernels():
    counted, uncounted = report(TINY), report(TINY, without(GpuOperations))

    assert [finding.kind for finding in speed_findings(counted)] == ["gpu-idle"]
    assert of_kind(uncounted, "gpu-idle")[0].cost_seconds < of_kind(counted, "gpu-idle")[0].cost_seconds


@pytest.mark.parametrize(
    ("capability", "facts", "advised"),
    [
        (86, {}, ["set_float32_matmul_precision", "bfloat16"]),
        (70, {"allows_tf32": True}, ["GradScaler"]),
        (61, {}, []),
        (86, {"allows_tf32": True}, []),
        (86, {"half_elements": 10**9}, []),
        (86, {"float32_elements": 10**5}, []),
    ],
)
def test_faster_precision_is_advised_where_the_card_has_it_and_the_job_does_not(capability, facts, advised):
    def change(record):
        if isinstance(record, CudaStarted):
            return replace(record, gpus=tuple(replace(gpu, capability=capability) for gpu in record.gpus))
        if isinstance(record, MatrixProducts):
            return replace(record, **{"float32_elements": 10**8, **facts})
        return record

    fixes = [fix for note in of_kind(report(LOGS, change), "gpu-idle") for fix in note.fixes]

    assert len(fixes) == len(advised) and all(word in fix for word, fix in zip(advised, fixes, strict=True))


@pytest.mark.parametrize(("line_offset", "is_found"), [(0, False), (1, True)])
def test_the_line_that_starts_cuda_is_no_slow_start(tmp_path, line_offset, is_found):
    """Every sample of start-up is moved to the line that started CUDA, or to the one after it."""
    packed = (HERE / "recordings/simulated" / f"{LOGS}.jsonl.xz").read_bytes()
    (tmp_path / recording.FILE_NAME).write_bytes(lzma.decompress(packed))
    evidence = recording.read(tmp_path)[0]
    [started] = evidence.of(CudaStarted)
    line = replace(started.site[0], line=started.site[0].line + line_offset)
    stack = (Frame("/env/site-packages/torch/nn/modules/module.py", 0, "to"), line)

    def change(record):
        if isinstance(record, Profile) and record.t < evidence.progress(started.pid).began_t:
            return replace(record, hits=(Hit(stack, 200),), order=())
        return record

    assert bool(of_kind(report(LOGS, change), "slow-startup")) == is_found


def test_emptying_the_cache_is_known_by_its_python_frame():
    inside = Frame("/env/site-packages/torch/cuda/memory.py", 0, "empty_cache")

    assert chore_of((inside, Frame("train.py", 9, "main", "free()", user=True))) == EMPTYING_CACHE


def test_a_large_machine_is_not_filled_with_workers():
    assert Pipeline(load_s=1, load_cpu_s=1, step_s=0.001, step_cpu_s=0.001, cores=256).best_workers(0) <= 16
