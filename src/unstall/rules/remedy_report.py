"""What --fix did, what it left alone, and the edits that would do the same."""

from __future__ import annotations

from collections.abc import Iterator

from ..evidence import remedies
from ..evidence.events import LoaderSeen, Setting
from ..evidence.remedies import RescueAsked
from ..evidence.run import Evidence
from ..findings import Finding, Location, Remedy
from ..kinds import KINDS
from ..probe.remedies import names
from ..units import duration, plural, size
from . import advice, share_data_report
from .model import frozen_time, timeline
from .model.stall import Stall
from .model.what_failed import deaths, healed, loader_of_worker
from .phrases import at, ending
from .time_spans import dated

_ASKED_WITHIN_S = 3  # of the snapshot that showed the need


def stuck_worker(evidence: Evidence, hang: Finding) -> tuple[int, int] | None:
    """The process that waits for a batch, and the worker that will never send it."""
    stall = Stall.of(evidence)
    if stall is None or not KINDS[hang.kind].is_healable:
        return None
    for wait in stall.of_kind("batch"):
        for worker in (each.process for each in stall.chain if each.node in wait.on):
            if hang.certainty == "proven" or stall.no_thread_can_wake(worker):
                return wait.process.pid, worker.pid
    return None


def _restored_cores(evidence: Evidence) -> Iterator[Remedy]:
    if not (restored := evidence.of(remedies.CoresRestored)):
        return
    first, used = restored[0], timeline.usage(evidence, restored[0].t, evidence.now)
    effect = f"The workers were confined to {plural(first.had, 'core')}, and got back the job's {first.has}."
    if used.seconds:
        effect += f" From then on the job kept {sum(used.cpu_s.values()) / used.seconds:.1f} cores busy."
    settings = evidence.of(Setting)
    if binding := next((s.during.partition("=")[0] for s in settings if s.name == "binding"), ""):
        edit = f"Leave it unset:\nunset {binding}"
    elif site := next((s.site for s in settings if s.name == "cores" and s.site and not s.during), ()):
        edit = f"Remove the call{at(site)}, or give it a core for each worker as well."
    else:
        edit = advice.restore_cores(timeline.main_loader(evidence))
    yield Remedy(names.RESTORE_CORES, True, effect, edit)


def _pools(shrunk: list[remedies.PoolsShrunk]) -> str:
    sizes = {name: count for each in reversed(shrunk) for name, count in each.sizes.items()}
    listed = ", ".join(f"{name} {count}" for name, count in sizes.items())
    return f"thread pools ({listed}) to {plural(shrunk[-1].size, 'thread')}"


def _sized_threads(evidence: Evidence) -> Iterator[Remedy]:
    shrunk = evidence.of(remedies.PoolsShrunk)
    if evidence.of(remedies.PoolsTried) and all(each.workers for each in shrunk):
        effect = (
            "The training process queued for cores, so it ran some steps with fewer threads, which were not"
            " seen to be faster. Sums in those steps may have rounded differently."
        )
        yield Remedy(names.SIZE_THREADS, False, effect)
    if not shrunk:
        return
    effects, count = [], min(each.size for each in shrunk)
    if in_workers := [each for each in shrunk if each.workers]:
        workers = in_workers[0].workers
        done = min(workers, len({each.pid for each in in_workers}))
        effects.append(
            f"In {'each' if done == workers else done} of {plural(workers, 'worker')}, shrank the"
            f" {_pools(in_workers)}."
        )
    if trials := [each for each in shrunk if len(each.step_s) == 2]:
        trials = [each for each in trials if each.pid == trials[0].pid]
        effects.append(
            f"The training process queued for cores, so shrank its {_pools(trials)}: a step went from"
            f" {duration(trials[0].step_s[0])} to {duration(trials[-1].step_s[1])}."
        )
    effects.append("Sums that were split between threads may round differently.")
    edit = f"Set this before Python starts:\nexport OMP_NUM_THREADS={count}"
    if any(s.name == "torch threads" and s.value > count and s.site for s in evidence.of(Setting)):
        edit += f"\ntorch.set_num_threads({count})  # in place of the script's own call"
    if any("OpenCV" in each.sizes for each in shrunk):
        edit += f"\ncv2.setNumThreads({count})  # in the script"
    yield Remedy(names.SIZE_THREADS, True, " ".join(effects), edit)


def _losses(evidence: Evidence, replaced: list[remedies.WorkersReplaced]) -> Iterator[tuple[str, str]]:
    """What befell the workers, each with the edit that would prevent it."""
    if any(each.cause == "stuck" for each in replaced):
        for asked in evidence.of(remedies.RescueAsked)[:1]:
            place = f", at {asked.place}" if asked.place else ""
            yield f"{asked.summary} ({asked.kind}{place}).", asked.fix
    if lost := [worker for each in replaced for worker in each.lost]:
        first, more = lost[0], f" {plural(len(lost) - 1, 'other')} died too." if lost[1:] else ""
        stack = next((death.stack for death in deaths(evidence) if death.pid == first.pid), ())
        loading = f" while loading {first.sample}" if first.sample else ""
        edit = (
            f"Find why it died{at(stack)}."
            if first.status != -9
            else "Find what killed it: most often that is a memory limit, or the scheduler."
        )
        yield f"Worker {first.pid} {ending(first.status)}{loading}.{more}", edit


def _comparison(evidence: Evidence, in_main: bool) -> str:
    """Say what is known of whether the data is what the lost workers would have made."""
    checks = evidence.of(remedies.BatchesCompared)
    repeated, matched = sum(each.repeated for each in checks), sum(each.matched for each in checks)
    again = f"{plural(repeated, 'delivered batch was', 'delivered batches were')} loaded again"
    if differed := sum(each.differed for each in checks):
        return (
            f"The data differed: {again} as a check, and {differed:,} of the {matched + differed:,} compared"
            " came out differently. The dataset depends on something that could not be restored, so later"
            " batches may differ from an undisturbed run's, and may repeat its random numbers."
        )
    if any(each.dataset_changed for each in evidence.of(remedies.WorkersReplaced)):
        return (
            "The job had changed its dataset since the old workers started. They did not see that, but their"
            " successors do, so later batches may differ from an undisturbed run's."
        )
    if checks and not repeated:
        return "No batch had been delivered, so there was none to compare, and the workers began afresh."
    if not checks or any(each.repeated and not each.matched for each in checks):
        return "The data could not be checked: later batches may differ from an undisturbed run's."
    if in_main:
        return (
            f"As a check, {again}, and those compared ({matched:,}) matched. Later ones were not checked:"
            " in the main process get_worker_info() is None, and what loading changes can outlast the epoch."
        )
    if all(each.from_start for each in checks):
        return (
            f"From the workers' first batch on, {again}. Those compared ({matched:,}) are the same."
            " If loading also writes to a file or to shared memory, it did that twice."
        )
    return (
        f"Random generators were restored and {again}. Those compared ({matched:,}) matched, but state that"
        " they did not use, such as a generator that is seldom drawn from, was not checked."
    )


def _healed_workers(evidence: Evidence) -> Iterator[Remedy]:
    replaced = list(evidence.of(remedies.WorkersReplaced))
    if not replaced:
        return
    losses, successors = list(_losses(evidence, replaced)), [each.successor for each in replaced]
    story, edit = [text for text, _ in losses], next((edit for _, edit in losses), "")
    if crashed := evidence.of(remedies.SampleCrashed):
        samples = " and ".join(sorted({each.sample for each in crashed[:4]}))
        effect = f"Loading {samples} ended a worker twice. It was not skipped: the job got an error."
        yield Remedy(names.HEAL_WORKERS, False, effect)
        return
    if "none" in successors:
        story.append("New workers kept dying before they made a batch, so the job got an error.")
        yield Remedy(names.HEAL_WORKERS, False, " ".join(story))
        return
    if restarts := [each for each in replaced if each.successor == "workers"]:
        times = "once" if len(restarts) == 1 else f"{len(restarts)} times"
        story.append(
            f"Replaced the workers {times}, in {duration(sum(each.seconds for each in restarts))}, and asked"
            f" again for {plural(sum(each.batches for each in restarts), 'batch', 'batches')}."
        )
    if "main" in successors:
        story.append("That recurred, so the main process loaded the rest, which is slower.")
    if any(each.iterable for each in replaced):
        story.append("They began the dataset afresh: what the old ones had taken from a stream is lost.")
    elif set(successors) == {"unneeded"}:
        story.append("The job needed no more batches from it.")
    else:
        story.append(_comparison(evidence, in_main="main" in successors))
    yield Remedy(names.HEAL_WORKERS, True, " ".join(story), edit)


def _renewed_workers(evidence: Evidence) -> Iterator[Remedy]:
    for renewed in evidence.of(remedies.WorkersRenewed)[:1]:
        effect = (
            f"The loader read{at(renewed.site)} got new persistent workers, as {renewed.ended:,} of its old"
            " ones had ended. What those had cached or counted is lost, and their random numbers begin anew."
        )
        yield Remedy(names.HEAL_WORKERS, True, effect, "Build the loader again after an interrupt.")


def _bypassed_shm(evidence: Evidence) -> Iterator[Remedy]:
    if totals := list({each.pid: each for each in evidence.of(remedies.ShmBypassed)}.values()):
        effect = (
            f"/dev/shm ({size(totals[0].shm_bytes)}) was short of room, so"
            f" {plural(sum(each.tensors for each in totals), 'tensor')}"
            f" ({size(sum(each.size_bytes for each in totals))} in all) went through ordinary memory."
        )
        edit = "Give the container a larger /dev/shm:\ndocker run --shm-size=8g ..."
        yield Remedy(names.BYPASS_SHM, True, effect, edit)


def _raised_file_limit(evidence: Evidence) -> Iterator[Remedy]:
    if most := max(evidence.of(remedies.FileLimitPassed), key=lambda each: each.open_files, default=None):
        effect = (
            f"Raised the limit on open files from {most.former:,} to {most.limit:,}."
            f" The job had {most.open_files:,} open."
        )
        edit = f"Keep a .clone() of tensors from the loader, which holds no file, or:\nulimit -n {most.limit}"
        yield Remedy(names.RAISE_FILE_LIMIT, True, effect, edit)


def _changed_loaders(evidence: Evidence) -> Iterator[Remedy]:
    loader = timeline.main_loader(evidence)
    if kept := evidence.of(remedies.WorkersKept):
        effect = (
            f"Kept the workers for {plural(len(kept), 'more epoch')}, which spared"
            f" {plural(sum(each.workers for each in kept), 'worker start')}. From the second epoch on,"
            " the order of shuffled batches and the dataset's random numbers differ, and what it changes in"
            " itself as it loads carries over."
        )
        yield Remedy(
            names.PERSISTENT_WORKERS,
            True,
            effect,
            f"Add:\n{advice.loader_call(loader, persistent_workers=True)}",
        )
    for change in {
        (each.had, each.site[:1]): each for each in evidence.of(remedies.WorkersRecounted)
    }.values():
        loop = evidence.progress(change.pid)
        effect = (
            f"The loader read{at(change.site)} got {plural(change.has, 'worker')} in place of {change.had}."
            f" The job then waited {duration(loop.wait_s)} of {duration(evidence.now)} for data."
            " The dataset's random numbers differ."
        )
        if not change.had:
            effect += " What it changes as it loads, such as a cache or a count, stays in the workers."
        yield Remedy(
            names.WORKER_COUNT, True, effect, f"Set:\n{advice.loader_call(loader, num_workers=change.has)}"
        )


def account(evidence: Evidence) -> tuple[Remedy, ...]:
    tellers = (
        _renewed_workers,
        _healed_workers,
        _bypassed_shm,
        _raised_file_limit,
        share_data_report.shared_data,
        _restored_cores,
    )
    done = [each for tell in (*tellers, _sized_threads, _changed_loaders) for each in tell(evidence)]
    left = (Remedy(s.remedy, False, f"{s.why} {s.advice}".strip()) for s in evidence.of(remedies.StoodDown))
    return (*done, *dict.fromkeys(left))


def _taken_s(evidence: Evidence) -> float:
    """The time that the loop waited for a remedy, or for the stuck workers that it then replaced."""
    asked_t = [asked.t for asked in evidence.of(remedies.RescueAsked)]
    stalls = (
        s for s in evidence.past_stalls if any(s.since_t <= t <= s.t + _ASKED_WITHIN_S for t in asked_t)
    )
    work = evidence.of(remedies.WorkersReplaced)  # The probe leaves packing out of the waits by itself.
    # Workers catch up side by side, so a moment at which several do counts once.
    catching_up_s = until_t = 0.0
    for began_t, t in sorted(
        (each.t - each.seconds, each.t) for each in evidence.of(remedies.BatchesCompared)
    ):
        catching_up_s, until_t = catching_up_s + max(0, t - max(began_t, until_t)), max(until_t, t)
    return catching_up_s + sum(stall.t - stall.since_t for stall in stalls) + sum(w.seconds for w in work)


def is_cured(evidence: Evidence, finding: Finding) -> bool:
    if finding.kind in ("slow-startup", "input-bound", "worker-restart") and finding.cost_seconds:
        loops = {(line.file, line.line) for loader in evidence.of(LoaderSeen) for line in loader.loop[:1]}
        is_waiting = finding.kind != "slow-startup" or any(
            (p.file, p.line) in loops for p in finding.locations[:1]
        )
        unpacking_s = (
            finding.cost_seconds * share_data_report.unpacking_share(evidence)
            if finding.kind == "input-bound"
            else 0
        )
        return is_waiting and _taken_s(evidence) + unpacking_s > finding.cost_seconds / 2
    if finding.kind == "copy-on-write" and share_data_report.freed(evidence).issuperset(
        finding.variables or [""]
    ):
        return True  # The pages that were watched for copies hold other things by now.
    if finding.kind == "copy-on-write" and (finding.variables or finding.certainty == "likely"):
        shared = [
            each.variable.name
            for each in evidence.of(remedies.DataShared)
            if share_data_report.stays_shared(evidence, each)
        ]
        return all(any(each.startswith(name) for each in shared) for name in finding.variables)
    if finding.kind == "worker-died" and not evidence.of(remedies.SampleCrashed):
        died = {death.pid for death in deaths(evidence)}
        built = {f.place for pid in died if (seen := loader_of_worker(evidence, pid)) for f in seen.site[:1]}
        is_of_workers = not built or any(f"{at.file}:{at.line}" in built for at in finding.locations)
        gave_up = any(each.successor == "none" for each in evidence.of(remedies.WorkersReplaced))
        return bool(died) and died <= healed(evidence) and not gave_up and is_of_workers
    return False


def _locations(asked: RescueAsked) -> tuple[Location, ...]:
    file, _, line = asked.place.rpartition(":")
    return (Location(file, int(line)),) if line.isdecimal() else ()


def cured_hangs(evidence: Evidence) -> tuple[Finding, ...]:
    """Return a finding for each kind and place of hang that was cured, to explain its gap in the timeline."""
    alike: dict[tuple[str, str], list[frozen_time.Rescue]] = {}
    for rescue in frozen_time.rescues(evidence):
        if rescue.asked.kind in KINDS:
            alike.setdefault((rescue.asked.kind, rescue.asked.place), []).append(rescue)
    found = []
    for rescues in alike.values():
        asked = rescues[0].asked
        finding = Finding(
            asked.kind,
            "problem",
            "likely",  # The recording does not keep how sure the watcher was.
            asked.summary,
            _locations(asked),
            fixes=(asked.fix,) if asked.fix else (),
            status="cured",
        )
        found.append(dated(evidence, finding, (rescues[0].times[0], rescues[-1].times[1])))
    return tuple(found)
