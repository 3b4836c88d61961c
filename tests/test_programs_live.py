"""Every broken program and its twin, run for real under `unstall run`."""

import pytest
from catalogue import RUNS
from harness import UNSTALL, WATCH

# One program of each kind runs in `make test`; `make test-all` runs the rest.
EVERYDAY = {
    "blocked-io/full_pipe",
    "busy-loop/nan_tolerance",
    "copy-on-write/dict_behind_wrappers",
    "corrupt-checkpoint/lfs_pointer",
    "cpu-affinity/worker_init",
    "disk-full/many_small_files",
    "duplicate-samples/shared_seed",
    "exit-hang/uploader_thread",
    "fd-exhausted/kept_batches",
    "file-race/index_from_a_child",
    "fork-deadlock/held_lock",
    "healthy/python_precompute",
    "healthy/trickling_download",
    "hot-spot/frequent_evaluation",
    "input-bound/slow_storage",
    "known-error/folds_in_a_pool",
    "lock-deadlock/opposite_order",
    "loop-overhead/collect_every_step",
    "lost-batch/queued_generator",
    "memory-leak/running_total",
    "memory-spike/outlier_batch",
    "out-of-memory/reloaded_batch_size",
    "rank-died/unknown_label",
    "rendezvous-stuck/world_too_large",
    "shared-file-offset/open_records",
    "shm-exhausted/large_batches",
    "slow-startup/building_vocabulary",
    "slowdown/carried_state",
    "stale-lock/exclusive_create",
    "static-tls/extension_import",
    "thread-oversubscription/too_many_torch_threads",
    "unknown-stall/long_sleep",
    "unpicklable-dataset/lambda_transform",
    "waiting-for-input/login_prompt",
    "worker-died/pool_segfault",
    "worker-restart/slow_init",
    "wrapped-model-attribute/ddp_config",
}
# Every twin is replayed there, and these also run: one for each way of hanging, failing or being measured.
EVERYDAY_TWINS = {
    "blocked-io/full_pipe",
    "copy-on-write/dict_behind_wrappers",
    "exit-hang/uploader_thread",
    "fork-deadlock/held_lock",
    "input-bound/slow_storage",
    "lock-deadlock/opposite_order",
    "shm-exhausted/large_batches",
    "worker-died/pool_segfault",
}


def case(program, fixed):
    is_measured = program.ends == "exit" and program.kind not in ("shared-file-offset", "duplicate-samples")
    is_everyday = program.name in (EVERYDAY_TWINS if fixed else EVERYDAY)
    marks = [pytest.mark.quiet] * (is_measured and not (is_everyday and program.kind == "healthy"))
    marks += [pytest.mark.thorough] * (not is_everyday)
    return pytest.param(program, fixed, marks=marks, id=program.name + "-fixed" * fixed)


@pytest.mark.parametrize(("program", "fixed"), [case(*run) for run in RUNS])
def test_a_broken_program_is_diagnosed_and_its_twin_is_left_in_peace(bench, program, fixed):
    if not program.can_run:
        pytest.skip(f"{program.imports or program.wrapper[0]} is not available")
    outcome = program.run(bench, [*UNSTALL, *WATCH, "--stall-after", "5"], fixed)

    program.check(outcome.report, fixed)
    assert outcome.status == outcome.report["job"]["exit_code"]
    assert outcome.report["remarks"] == []
