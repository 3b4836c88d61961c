"""The GPU waits for a host that cannot queue kernels fast enough, or a setting leaves its speed unused."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ...evidence.base import Stack, user_frames
from ...evidence.gpu import GpuLooks, GpuMemory, MatrixProducts
from ...evidence.run import Evidence
from ...findings import Finding
from ...units import duration
from ..certainty import proven_if_excluded
from ..model import gpu_time, time_account, timeline
from ..model.chores import chore_of
from ..model.compiling import compilations
from ..model.known_frames import marks_of
from ..model.time_account import Account, Estimate, Spent, grouped
from ..phrases import blame, library_part, locations, sentence
from ..registry import on_cost
from ..severity import severity_of_time
from ..speed.loop_costs import (
    denied_share,
    gain,
    has_exact_samples,
    how_much,
    in_any_account,
    loop_name,
    place_of,
    top_lines,
)
from .fit import setup_of
from .gpu_unused import ALLOCATIONS_A_STEP

FEWEST_STEPS = 10  # The first few load kernels and try out algorithms, with the GPU idle meanwhile.
READING_SHARE = 0.05  # A line that reads a result for less of the loop is not what holds the host back.
OPTIMIZER_SHARE = 0.2  # With less of the idle time than this, fusing the optimizer is not worth an edit.
MANY_OPERATIONS = 20  # A line that makes fewer tensors in a step is not slow for their number.
BUSY_SHARE = 0.7  # A GPU that is less busy gains more from being fed than from faster kernels.
LARGE_PRODUCTS = 8e6  # Products with fewer elements in a step's results are too small to be the GPU's work.
FIRST_WITH_FAST_HALF, FIRST_WITH_TF32 = 70, 80  # These are compute capabilities.

_READS_A_RESULT = re.compile(r"\.(item|tolist|cpu|nonzero|synchronize)\(")
_STOP_BLOCKING = "Let kernels run while the host goes on:\nunset CUDA_LAUNCH_BLOCKING"
_READ_LATER = (
    "Keep results on the GPU, and read them once in many steps:\ntotal += loss.detach()\n"
    "if step % 100 == 0: print(total.item())"
)
_FUSE = "Update all the weights in one kernel, if your optimizer can:\ntorch.optim.AdamW(..., fused=True)"
_LARGER_BATCH = (
    "Give each kernel more to do, with a larger batch. `unstall tune` finds the largest that fits."
)
_COMPILE = (
    "Queue a whole pass at once, if its shapes are fixed:\n"
    'model = torch.compile(model, mode="reduce-overhead")'
)
_USE_GRAPHS = (
    "Have the compiled model replay its kernels, if its shapes are fixed:\n"
    'torch.compile(..., mode="reduce-overhead")'
)
_MOVE_OUT = (
    "{place} works on the host, for {time} a step. Do that on the GPU (make its tensors with device=...),"
    " once before the loop if it is always the same, or in the loader's workers."
)
_TF32 = (
    "Let float32 products use the tensor cores, with a 10-bit mantissa:\n"
    'torch.set_float32_matmul_precision("high")'
)
_AUTOCAST = 'Run the forward pass in {words}:\nwith torch.autocast("cuda", dtype=torch.{dtype}):'


def _queues_kernels(entry: Spent) -> bool:
    """Waits for data or for other ranks, chores and work beside the model all have rules of their own."""
    is_step = entry.phase in ("forward", "backward", "optimizer", "other") and entry.detail in ("", "kernels")
    return is_step and not chore_of(entry.stack) and "ranks" not in marks_of(entry.stack)


def _computes_on_gpu(account: Account) -> bool:
    made = (reading.allocations for reading in account.evidence.of(GpuMemory) if reading.pid == account.pid)
    return max(made, default=0) >= ALLOCATIONS_A_STEP * account.steps


def _cost(account: Account, entries: Sequence[Spent]) -> Estimate:
    """Leave out the time in which the host was asleep, or queued for a core that other programs had."""
    whole, used = account.cost(entries), timeline.usage(account.evidence, account.from_t, account.to_t)
    awake = (used.cpu_s[account.pid] + used.queued_s[account.pid]) / used.seconds if used.seconds else 1
    denied_s = denied_share(account) * sum(
        entry.seconds for entry in entries if entry.cost_s > entry.seconds / 2
    )
    return Estimate(max(0, min(whole.seconds, awake * account.seconds) - denied_s), whole.error_s)


def _reading_lines(account: Account) -> list[Stack]:
    """Return the user's lines at which the host spends long reading results, the longest first."""
    seconds: dict[Stack, float] = {}
    for entry in account.entries:
        line = user_frames(entry.stack)[:1]
        if line and entry.phase not in ("data", "evaluation") and _READS_A_RESULT.search(line[0].text):
            seconds[line] = seconds.get(line, 0) + entry.seconds
    return sorted(
        (line for line in seconds if seconds[line] >= READING_SHARE * account.seconds),
        key=lambda line: -seconds[line],
    )


def _host_work(account: Account, gpu: gpu_time.GpuTime, entries: Sequence[Spent]) -> str | None:
    """Return advice for a line that takes far longer than queueing its kernels, as a call of NumPy does."""
    for line, own in grouped(entries, lambda entry: entry.line)[:1] if gpu.operations else ():
        step_s = sum(entry.cost_s for entry in own) / account.steps
        count = (gpu.operations or {}).get(gpu_time.place(own[0].stack) or ("", 0), 0)
        is_own = own[0].phase in ("forward", "other") and "model" not in marks_of(library_part(own[0].stack))
        if (
            line
            and is_own
            and step_s > count * gpu_time.LONGEST_LAUNCH_S
            and not _READS_A_RESULT.search(line.text)
        ):
            return _MOVE_OUT.format(place=line.place, time=duration(step_s))
    return None


def _fixes(account: Account, entries: Sequence[Spent], is_reading: bool) -> Iterator[str]:
    if is_reading:
        yield _READ_LATER
    updating_s = sum(entry.cost_s for entry in entries if entry.phase == "optimizer")
    if updating_s >= OPTIMIZER_SHARE * sum(entry.cost_s for entry in entries):
        yield _FUSE
    yield _LARGER_BATCH
    yield _USE_GRAPHS if compilations(account.evidence) else _COMPILE


def _judge(account: Account) -> Iterator[Finding]:
    evidence, gpu, busy = account.evidence, account.gpu, account.gpu_busy_share
    if (
        gpu is None
        or not gpu.looks
        or busy is None
        or account.steps < FEWEST_STEPS
        or not _computes_on_gpu(account)
    ):
        return
    entries = [entry for entry in account.entries if _queues_kernels(entry)]
    cost = _cost(account, entries)
    if (severity := severity_of_time(cost.seconds, account.seconds, cost.error_s)) is None:
        return
    lines, reading = top_lines(entries), _reading_lines(account)
    story = [
        f"The GPU had work for {busy:.0%} of {loop_name(account)}. For {how_much(account, cost)} it was"
        f" waiting for the host to queue the next kernel. {sentence(gain(account, cost))} without that.",
        " ".join(f"{share:.0%} of that is in {place_of(stack)}." for share, stack in lines),
    ]
    fixes = list(_fixes(account, entries, bool(reading)))
    if on_host := _host_work(account, gpu, entries):
        fixes.insert(0, on_host)
    for _, stack in lines:
        if (count := (gpu.operations or {}).get(gpu_time.place(stack) or ("", 0), 0)) >= MANY_OPERATIONS:
            story.append(f"{blame(stack)[0].place} makes {count:,} tensors on the GPU in a step.")
    if reading:
        story.append(
            f"At {reading[0][0].place} the host waits for a result, so it cannot queue kernels ahead."
        )
    if is_blocking := any(window.blocks_launches for window in gpu.windows):
        story.append("CUDA_LAUNCH_BLOCKING=1 makes the host wait for every kernel.")
        fixes.insert(0, _STOP_BLOCKING)
    yield Finding(
        "gpu-idle",
        severity,
        proven_if_excluded(
            biased_samples=has_exact_samples(evidence),
            other_streams=gpu.sees_every_line and gpu.busy_share_by_driver is not None,
        ),
        "The GPU is idle while the host reads results" if reading else "The GPU is waiting for the host",
        locations(*reading[:1], *(blame(stack)[:1] for _, stack in lines), *reading[1:3]),
        variables=("CUDA_LAUNCH_BLOCKING",) if is_blocking else (),
        evidence=tuple(filter(None, story)),
        fixes=tuple(fixes),
        cost_seconds=round(cost.seconds, 2),
    )


@on_cost
def gpu_idle(evidence: Evidence) -> list[Finding]:
    return in_any_account(evidence, _judge) if evidence.of(GpuLooks) else []


@on_cost
def full_precision(evidence: Evidence) -> Finding | None:
    """This gives no gain, since none has been measured."""
    account = time_account.of_run(evidence)
    seen = evidence.last(MatrixProducts, account.pid) if account else None
    if account is None or seen is None or seen.float32_elements < max(LARGE_PRODUCTS, seen.half_elements):
        return None
    gpu = min(setup_of(evidence, account.pid).gpus, key=lambda each: each.capability, default=None)
    busy = account.gpu_busy_share or 0
    if (
        gpu is None
        or gpu.capability < FIRST_WITH_FAST_HALF
        or busy < BUSY_SHARE
        or account.steps < FEWEST_STEPS
    ):
        return None
    has_tf32 = gpu.capability >= FIRST_WITH_TF32
    if has_tf32 and seen.allows_tf32:
        return None
    fixes = [_TF32, _AUTOCAST.format(words="16 bits", dtype="bfloat16")]
    if not has_tf32:
        fixes = [
            _AUTOCAST.format(words="16 bits, and scale the loss with torch.amp.GradScaler", dtype="float16")
        ]
    return Finding(
        "gpu-idle",
        "note",
        "likely",
        "Matrix products in float32 do not use the GPU's faster modes",
        locations(seen.site[:1]),
        evidence=(
            f"The {gpu.name} is busy for {busy:.0%} of the loop, and the model multiplies its matrices in"
            f" float32, with {'neither TF32 nor' if has_tf32 else 'no'} autocast. The gain has not been"
            " measured. Lower precision changes the results slightly, so compare a short run's loss.",
        ),
        fixes=tuple(fixes),
    )
