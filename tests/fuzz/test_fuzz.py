"""Damaged input gives a report or a clear error. Each seed is a case; `make test-all` tries many more."""

import contextlib
import re
import struct
import subprocess

import pytest
from catalogue import TESTS
from fuzz.damage import Damage
from msgspec.structs import replace
from reports.report_runs import RECORDED, START, in_every_format, recorded, saved

from unstall import merge_recordings, recording, rules
from unstall.cli.compare import compare
from unstall.cli.report import report
from unstall.errors import UserError
from unstall.evidence.run import End
from unstall.render import compare as comparison_page
from unstall.render import output_file, terminal
from unstall.rules import compare as differences
from unstall.rules import explain
from unstall.sources.installation import fatbins

TEXTS = [path.read_text() for path in sorted(TESTS.glob("explain/texts/*"))]


def seeds(quick, thorough):
    many = pytest.param(range(quick, thorough), id="many", marks=pytest.mark.thorough)
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="few"), many])


@contextlib.contextmanager
def case(seed):
    try:
        yield Damage(seed)
    except Exception as error:
        raise AssertionError(f"seed {seed}") from error


def with_lines(path, *lines):
    saved(path, [START])
    with path.open("a") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


@seeds(20, 500)
def test_a_damaged_recording_goes_through_the_rules_and_every_format(tmp_path, seeds):
    path, sound, reported = tmp_path / "run", recorded(tmp_path, "input-bound/slow_storage"), 0
    for seed in seeds:
        with case(seed) as damage, contextlib.suppress(UserError):
            path.write_bytes(damage.recording())
            found, evidence, _ = merge_recordings.report([path])
            shown = in_every_format(evidence, found)
            shown["compare"] = terminal.as_text(
                comparison_page.page(differences.compare(sound, evidence), "a", "b")
            )
            assert not any("\x1b" in text for text in shown.values())
            reported += 1

    assert reported > 0.8 * len(seeds)


@pytest.mark.parametrize(
    "line",
    [
        '{"type":"Tick","t":1e308}',
        '{"type":"Tick","t":1E-320}',
        '{"type":"Tick","t":1,"pss_bytes":1' + "0" * 400 + "}",
        '{"type":"Tick","t":1,"samples":[{"pid":1,"cores":[[0,1000000000000]]}]}',
        '{"type":"Raised","t":1,"pid":1,"where":"main","errors":[]}',
        '{"type":"Tick","t":1,"unknown":' + "[" * 100_000,
        "x" * (recording.reading.MAX_LINE_BYTES + 1),
    ],
    ids=["huge", "tiny", "long", "cores", "no-error", "deep", "too-long"],
)
def test_a_line_that_no_job_could_give_is_left_out_and_the_rest_is_read(tmp_path, line):
    evidence, remarks = recording.read(
        with_lines(tmp_path / "run", line, '{"type":"End","t":1e-3,"exit_code":0}')
    )

    assert (evidence.now, evidence.end) == (0.001, End(0.001, 0))
    assert [remark.endswith("1 line left out.") for remark in remarks] == [True]


@pytest.mark.parametrize(("limit", "most"), [("MAX_BYTES", 1000), ("MAX_OBJECTS", 30)])
def test_reading_stops_at_a_size_limit_and_says_so(tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(recording.reading, limit, most)
    ticks = (f'{{"type":"Tick","t":{t},"samples":[{{"pid":1}}]}}' for t in range(100))

    evidence, remarks = recording.read(with_lines(tmp_path / "run", *ticks))

    assert 10 < evidence.now < 20
    assert ["larger than unstall reads" in remark for remark in remarks] == [True]


def test_a_hang_whose_threads_lost_their_stacks_still_reports(tmp_path):
    def stackless(process):
        return replace(process, threads=tuple(replace(thread, stack=()) for thread in process.threads))

    for name in [name for name in RECORDED if re.fullmatch(r"(\w+-deadlock|busy-loop|lost-batch)/\w+", name)]:
        evidence = recorded(tmp_path, name)
        evidence.stall = [replace(s, processes=tuple(map(stackless, s.processes))) for s in evidence.stall]

        assert rules.report(evidence).job.exit_code == evidence.end.exit_code


def test_reading_stops_at_too_many_spans(tmp_path, monkeypatch):
    monkeypatch.setattr(recording.reading, "MAX_SPANS", 3)

    evidence, remarks = recording.read(saved(tmp_path / "run", [START] * 5))

    assert (len(evidence.spans), "from line 5 on" in remarks[0]) == (3, True)


def test_a_damaged_first_record_is_refused_with_its_fault(tmp_path):
    path = saved(tmp_path / "run", [replace(START, pid="100")])

    with pytest.raises(UserError, match=r"line 2: Expected `int`, got `str` - at `\$\.pid`"):
        recording.read(path)


def test_a_contradiction_that_no_rule_foresees_is_one_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "costs", lambda evidence: evidence.latest[404])
    path = saved(tmp_path / "run", [START])

    for command in (lambda: report([path]), lambda: compare(path, path)):
        with pytest.raises(UserError, match=r"cannot make sense of .*run \(KeyError\(404\)\)"):
            command()


@seeds(30, 3000)
def test_damaged_pasted_text_is_explained_or_not_recognised(seeds):
    explained = 0
    for seed in seeds:
        with case(seed) as damage:
            found = explain.report(damage.text(TEXTS))
            assert found.findings or "nothing recognised" in found.remarks[0]
            assert "\x1b" not in terminal.as_text(terminal.report(found)) + output_file.as_json(found)
            explained += bool(found.findings)

    assert explained > len(seeds) / 2


@pytest.fixture
def library(tmp_path):
    """A real ELF file, with two containers of finished code and PTX."""
    entries = b"".join(
        struct.pack("<H2xIQ8xHHI8xQ", kind, 48, 16, 7, 8, 86, 0) + bytes(16) for kind in (2, 1)
    )
    (tmp_path / "fatbin").write_bytes(2 * (struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries))
    source = f'.section .nv_fatbin,"a"\n.balign 8\n.incbin "{tmp_path}/fatbin"\n'
    subprocess.run(["as", "-o", tmp_path / "library"], input=source, text=True, check=True)
    return tmp_path / "library"


@seeds(1500, 10_000)
def test_a_damaged_library_gives_its_targets_or_nothing(library, seeds):
    whole, outcomes = library.read_bytes(), set()
    assert [(k.targets, k.files) for k in fatbins.read(str(library)).kernels] == [
        (("sm_86", "compute_86"), 2)
    ]
    for seed in seeds:
        with case(seed) as damage:
            library.write_bytes(damage.binary(whole))
            outcomes.add(fatbins.read(str(library)) is None)

    assert outcomes == {True, False}
