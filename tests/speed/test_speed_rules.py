"""The speed rules on recorded programs, as they are and with one thing about the run changed."""

import re

import pytest
from catalogue import PROGRAMS
from msgspec.structs import replace
from test_limits import records_of

from unstall import rules
from unstall.evidence.base import Frame
from unstall.evidence.events import LoaderSeen, Variable
from unstall.evidence.run import End, Evidence, Machine, Start
from unstall.evidence.samples import Hit, Profile, Progress, Sample, Tick
from unstall.evidence.training import SizesSeen, StreamSeen
from unstall.kinds import KINDS
from unstall.rules import compare
from unstall.rules.severity import severity_of_time
from unstall.rules.speed.loading_advice import Pipeline, fitting_fix

LINE = (Frame("train.py", 7, user=True),)


def run_of(name, change=lambda record: record, extra=(), **about_start):
    start, *records = records_of(name)
    return Evidence(replace(start, **about_start), [*filter(None, map(change, records)), *extra])


def loop_with_steps_of(seconds, tick=lambda _t: {}, on_core=lambda step_s: step_s, line=LINE):
    """Return a loop of 200 steps at one line, whose step `n` takes `seconds(n)`."""
    t, cpu_s, records = 1, 0, []
    for step in range(1, 201):
        t, cpu_s = t + seconds(step), cpu_s + on_core(seconds(step))
        loop = Progress(steps=step, began_t=1, first_step_t=1, last_t=t)
        records.append(Tick(t, (Sample(9, cpu_s=cpu_s, main_cpu_s=cpu_s, progress=loop),), **tick(t)))
    start = Start(0, ("train.py",), "/job", 0, 9, Machine(memory_bytes=10**10, cpu_quota_cores=1))
    return Evidence(start, [Profile(1, 9, t, (Hit(line, 400),)), *records, End(t, 0)])


@pytest.mark.parametrize(("error_s", "severity"), [(0.4, "problem"), (0.6, "note")])
def test_a_problem_clears_its_threshold_by_more_than_its_error(error_s, severity):
    assert severity_of_time(4.5, 20, error_s) == severity


@pytest.mark.parametrize(("samples", "severity"), [(30, "note"), (3000, "problem")])
def test_a_start_near_the_threshold_is_a_problem_only_on_enough_samples(samples, severity):
    importing = (Frame("<frozen importlib._bootstrap>", 1), Frame("train.py", 1, user=True))
    loop = Progress(steps=500, began_t=5, first_step_t=5, last_t=10)
    burst = Profile(0, 9, 5, (Hit(LINE, samples // 2), Hit(importing, samples // 2)))
    records = [burst, Tick(10, (Sample(9, progress=loop),)), End(10, 0)]

    [found] = rules.diagnose(Evidence(Start(0, ("train.py",), "/job", 0, 9, Machine()), records))

    assert (found.kind, found.severity) == ("slow-startup", severity)


def test_a_job_that_took_no_step_has_no_speed():
    def without_steps(record):
        if not isinstance(record, Tick):
            return record
        none = [s.progress and replace(s.progress, steps=0, batches=0, passes=0) for s in record.samples]
        samples = tuple(replace(s, progress=loop) for s, loop in zip(record.samples, none, strict=True))
        return replace(record, samples=samples)

    records = [without_steps(r) for r in records_of("slow-startup/building_vocabulary")]
    evidence = Evidence(records[0], [r for r in records[1:] if isinstance(r, (Tick, Profile, End))])

    assert rules.diagnose(evidence) == []


@pytest.mark.parametrize(
    "name", [p.name for p in PROGRAMS if p.kind in ("input-bound", "hot-spot", "slowdown", "loop-overhead")]
)
def test_no_second_is_in_two_findings_and_no_fix_promises_more_than_the_bound(name):
    report = rules.report(run_of(name))

    found = [f for f in report.findings if KINDS[f.kind].folder == "speed" and f.kind != "cpu-contention"]
    assert 0 < sum(f.cost_seconds for f in found) <= sum(report.job.phases.values())
    bounds = re.findall(r"at most ([\d.]+) times", " ".join(found[0].evidence))
    promises = re.findall(r"about ([\d.]+) times", " ".join(found[0].fixes))
    assert all(float(promise) <= float(bound) for promise in promises for bound in bounds)


@pytest.mark.parametrize(
    ("pipeline", "now", "best"),
    [
        (Pipeline(0.1, 0.1, 0.05, 0.05, cores=2), 0, 2),  # A loop with no workers has a core to spare.
        (Pipeline(0.1, 0.1, 0.05, 0.05, cores=2), 2, 2),
        (Pipeline(0.1, 0.1, 0.025, 0.001, cores=64), 2, 4),  # More would only wait for the model.
        (Pipeline(9, 9, 0.01, 0.01, cores=128), 2, 16),
        (Pipeline(0.5, 0.001, 0.01, 0.01, cores=1), 4, 8),  # Waiting for storage needs no core.
    ],
)
def test_the_fewest_workers_that_come_near_the_best_pace_are_advised(pipeline, now, best):
    assert pipeline.best_workers(now) == best


@pytest.mark.parametrize(("library", "is_advised"), [("torch/utils/data", True), ("torchvision", False)])
def test_whole_batches_are_advised_only_where_a_row_is_not_made_into_an_image(library, is_advised):
    def inside(record):
        if not isinstance(record, Profile):
            return record
        frame = Frame(f"/env/lib/python3.11/site-packages/{library}/dataset.py", 0, "__getitem__")
        return replace(record, hits=tuple(replace(hit, stack=(frame, *hit.stack)) for hit in record.hits))

    [found] = [f for f in rules.diagnose(run_of("input-bound/row_by_row", inside)) if f.kind == "input-bound"]

    assert ("BatchSampler" in found.fixes[0]) == is_advised


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (("-j", "1"), "-j 2"),
        (("--num-workers=1",), "--num-workers=2"),
        (("data.num_workers=1",), "data.num_workers=2"),
        (("--epochs", "1", "--workers", "8"), "DataLoader(..., num_workers=2)"),
    ],
)
def test_workers_are_asked_for_by_the_option_that_they_came_from(options, code):
    [found] = rules.diagnose(run_of("input-bound/large_jpegs", command=("train.py", *options)))

    assert found.fixes[-1].splitlines()[-1] == code


def test_evaluation_is_spaced_out_by_the_scripts_own_option():
    [found] = rules.diagnose(run_of("hot-spot/frequent_evaluation", command=("t.py", "--eval_interval=2")))

    times, interval = re.search(r"(\d+) times less.*\n--eval_interval=(\d+)", found.fixes[0]).groups()
    assert int(interval) == 2 * int(times) > 20


def test_a_stream_is_advised_one_worker_at_most():
    [loader] = run_of("input-bound/slow_storage").of(LoaderSeen)

    [found] = rules.diagnose(
        run_of("input-bound/slow_storage", extra=[StreamSeen(9, loader.pid, loader.loader)])
    )

    assert re.findall(r"num_workers=(\d+)", " ".join(found.fixes)) in ([], ["1"])
    assert "repeated by every worker" in found.fixes[-1]


def test_a_quota_does_not_hide_a_slow_line_of_the_loops_own():
    def throttled(record):
        return replace(record, throttled_s=record.t) if isinstance(record, Tick) else record

    kinds = {found.kind for found in rules.diagnose(run_of("input-bound/own_batches", throttled))}

    assert kinds >= {"input-bound", "cpu-contention"}


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        (lambda step: 0.05 + step / 1000, [("slowdown", "likely")]),
        (lambda step: 0.05 if step < 150 else 0.3, []),
        (lambda step: 0.051 if step < 20 else 0.05 if step < 170 else 0.3, []),
        (lambda step: 0.25 - step / 1000, []),
    ],
    ids=["ever slower", "one jump", "one jump after a slow start", "ever quicker"],
)
def test_only_steps_that_keep_growing_are_a_slowdown(seconds, verdict):
    assert [(f.kind, f.certainty) for f in rules.diagnose(loop_with_steps_of(seconds))] == verdict


@pytest.mark.parametrize(
    ("tick", "words"),
    [
        (lambda t: {"throttled_s": max(0, t - 8.5) * 5 / 6}, "quota has begun to throttle"),
        (lambda t: {"available_bytes": 10**9 if t < 8.5 else 10**7}, "swaps"),
    ],
)
def test_a_slowdown_that_the_machine_causes_blames_no_line(tick, words):
    evidence = loop_with_steps_of(lambda step: 0.05 if step < 150 else 0.3, tick, on_core=lambda _: 0.05)

    [found] = rules.diagnose(evidence)

    assert (found.kind, found.locations) == ("slowdown", ())
    assert words in found.evidence[-1]


def test_a_slowdown_is_proven_only_by_what_grew():
    [found] = rules.diagnose(run_of("slowdown/rewritten_rows"))
    [blind] = rules.diagnose(run_of("slowdown/rewritten_rows", lambda r: not isinstance(r, SizesSeen) and r))

    assert (found.certainty, found.variables) == ("proven", ("journal.rows",))
    assert (blind.kind, blind.certainty, blind.variables) == ("slowdown", "likely", ())


@pytest.mark.parametrize("is_slow_first", [False, True])
def test_compare_names_the_line_that_grew(is_slow_first):
    runs = [run_of("hot-spot/python_metric.fixed"), run_of("hot-spot/python_metric")]

    compared = compare.compare(*runs[:: -1 if is_slow_first else 1])

    [line] = compared.lines
    assert line.text.endswith("# blame")
    assert (line.a > line.b) == is_slow_first
    assert any(f"train.py:{line.line} takes" in sentence for sentence in compared.explanation)
    assert compare.compare(runs[1], runs[1]).lines == ()


@pytest.mark.parametrize("name", ["memory-leak/stale_optimizer_state", "memory-leak/buffered_log"])
def test_a_loop_that_sleeps_and_loads_nothing_has_only_a_note_about_the_sleep(name):
    found = [each for each in rules.diagnose(run_of(name)) if each.kind in ("hot-spot", "input-bound")]

    assert [(each.kind, each.severity, each.fixes) for each in found] == [("hot-spot", "note", ())]


@pytest.mark.parametrize(("growth_s", "kinds"), [(0.001, ["slowdown"]), (0, [])])
def test_slow_first_steps_do_not_hide_a_slowdown(growth_s, kinds):
    run = loop_with_steps_of(lambda step: 0.25 if step <= 12 else 0.02 + growth_s * step)

    assert [found.kind for found in rules.diagnose(run)] == kinds


@pytest.mark.parametrize(
    ("text", "site", "verdict"),
    [
        ("mean = sum(losses) / len(losses)", Frame("train.py", 90), ("proven", ("losses",))),
        ("best = search(all_losses)", Frame("train.py", 8, "train"), ("likely", ("losses",))),
        ("best = search(step)", Frame("train.py", 8, "<module>"), ("likely", ())),
    ],
    ids=["read there", "filled beside it", "filled in another function"],
)
def test_a_list_that_only_grows_beside_a_slow_line_proves_nothing(text, site, verdict):
    run = loop_with_steps_of(
        lambda step: 0.05 + step / 1000, line=(Frame("train.py", 7, "train", text, True),)
    )
    looks = [SizesSeen(t, 9, t, (Variable("losses", items=10 * t, sites=(site,)),)) for t in (5, 25)]
    for look in looks:
        run.add(look)

    assert [(found.certainty, found.variables) for found in rules.diagnose(run)] == [verdict]


def test_workers_are_not_advised_to_a_process_that_may_start_none():
    def in_a_pool(record):
        return replace(record, in_daemon=True) if isinstance(record, LoaderSeen) else record

    [found] = rules.diagnose(run_of("input-bound/slow_storage", in_a_pool))

    assert "num_workers" not in " ".join(found.fixes)
    assert "ProcessPoolExecutor" in found.fixes[-1]


def test_compare_knows_a_line_in_a_copy_of_the_script():
    def renamed(record):
        if not isinstance(record, Profile):
            return record
        stacks = [
            [replace(f, file="/job/copy.py") if f.user else f for f in hit.stack] for hit in record.hits
        ]
        hits = (replace(hit, stack=tuple(stack)) for hit, stack in zip(record.hits, stacks, strict=True))
        return replace(record, hits=tuple(hits))

    runs = run_of("hot-spot/python_metric.fixed", renamed), run_of("hot-spot/python_metric")
    quick, slow = (rules.report(run).job for run in runs)

    assert any(compare._same_line(line, quick.lines) for line in slow.lines)


def test_a_sparse_gradient_is_advised_with_a_warning_where_gradients_are_clipped():
    def clipping(record):
        if not isinstance(record, Profile):
            return record
        inside = Frame("/lib/torch/nn/utils/clip_grad.py", 1, "clip_grad_norm_")
        return replace(record, hits=tuple(replace(hit, stack=(inside, *hit.stack)) for hit in record.hits))

    [plain], [clipped] = (
        rules.diagnose(run_of("hot-spot/dense_gradient", c)) for c in (lambda r: r, clipping)
    )

    assert ["clipping" in found.fixes[0] for found in (plain, clipped)] == [False, True]


def test_a_slow_query_is_advised_an_index():
    line = Frame("train.py", 7, text="db.execute('select * from rows where id = ?', key)", user=True)

    assert "CREATE INDEX" in fitting_fix([(line,)], is_cpu=True)


def test_producers_that_only_wait_are_advised_more_threads():
    def idle(record):
        if not isinstance(record, Tick):
            return record
        return replace(record, samples=tuple(replace(s, cpu_s=s.cpu_s / 20) for s in record.samples))

    [busy], [waiting] = (rules.diagnose(run_of("input-bound/filled_queue", c)) for c in (lambda r: r, idle))

    assert ["more threads" in found.fixes[0] for found in (busy, waiting)] == [False, True]
