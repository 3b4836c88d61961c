"""Recordings, `unstall report` and `unstall compare`."""

import json
import lzma

import pytest
from catalogue import TESTS

from unstall import recording, rules
from unstall.errors import UserError

FORMAT_1 = TESTS / "formats" / "recording-1.jsonl"


def unpack(bench, name):
    folder = bench.folder / name.replace("/", "-")
    folder.mkdir()
    (folder / recording.FILE_NAME).write_bytes(
        lzma.decompress((TESTS / f"recordings/{name}.jsonl.xz").read_bytes())
    )
    return folder


def test_a_recording_in_format_1_opens_whole():
    evidence, remarks = recording.read(FORMAT_1)

    (finding,) = rules.diagnose(evidence)
    assert (remarks, finding.kind, finding.locations[0].text) == (
        [],
        "fork-deadlock",
        "with index_lock:  # blame",
    )


def test_a_recording_in_format_2_opens_whole():
    evidence, remarks = recording.read(TESTS / "formats" / "recording-2.jsonl")

    (finding,) = rules.diagnose(evidence)
    assert (remarks, finding.kind, finding.ranks) == ([], "rank-died", (0,))


def test_a_recording_cut_at_any_byte_reports_or_is_refused_clearly(tmp_path):
    whole, cut = FORMAT_1.read_bytes(), tmp_path / "cut.jsonl"
    described_at = whole.index(b"\n", whole.index(b"\n") + 1)
    for size in [*range(0, 400, 7), *range(400, len(whole) - 1, len(whole) // 60)]:
        cut.write_bytes(whole[:size])
        if size < described_at:
            with pytest.raises(UserError, match="damaged"):
                recording.read(cut)
        else:
            evidence, remarks = recording.read(cut)
            assert rules.report(evidence).job.exit_code is None
            assert ["stops before" in remark for remark in remarks] == [True]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
        bytes.rstrip,
    ],
)
def test_a_recording_that_went_through_an_editor_reads_the_same(tmp_path, change):
    (tmp_path / "saved.jsonl").write_bytes(change(FORMAT_1.read_bytes()))

    evidence, remarks = recording.read(tmp_path / "saved.jsonl")

    assert (rules.report(evidence), remarks) == (rules.report(recording.read(FORMAT_1)[0]), [])


def test_a_damaged_line_is_left_out_and_that_is_said(bench):
    lines = FORMAT_1.read_bytes().splitlines(keepends=True)
    (bench.folder / "recording.jsonl").write_bytes(b"".join([*lines[:4], b"\xff{]\n", *lines[4:]]))

    outcome = bench.unstall("report", ".")

    assert "fork-deadlock" in outcome.stdout
    assert "line 5" in " ".join(outcome.stdout.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no recording in ."),
        ("PK\x03\x04", "is damaged or is not an unstall recording"),
        ('{"format":"unstall-recording","version":99}\n', "recorded by a newer unstall"),
    ],
)
def test_an_unreadable_recording_gets_one_clear_line(bench, content, message):
    if content is not None:
        bench.write("recording.jsonl", content)

    outcome = bench.unstall("report", ".")

    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1)
    assert message in outcome.stderr


def test_a_path_that_the_system_refuses_gets_one_clear_line(bench):
    outcome = bench.unstall("report", "x" * 300)

    assert outcome.status == 2
    assert "File name too long" in " ".join(outcome.stderr.split())


def test_report_repeats_the_last_run_from_a_private_file(bench):
    assert "nothing has been recorded" in bench.unstall("report").stderr
    bench.unstall("run", "true")
    live = bench.watch("sh", "-c", "exit 5", b"caf\xe9".decode(errors="surrogateescape"))

    assert json.loads(bench.unstall("report", "--format", "json").stdout) == live.report
    assert bench.unstall("report").stdout.strip() == live.stderr.strip()
    assert (bench.folder / "recording" / recording.FILE_NAME).stat().st_mode & 0o077 == 0


def test_text_from_the_job_cannot_drive_the_terminal(bench):
    bench.write("recording.jsonl", FORMAT_1.read_text().replace("with index_lock:", "\\u001b[2J\\rwith x:"))

    shown = bench.unstall("report", ".").stdout

    assert "\\x1b[2J\\rwith x:" in shown
    assert "\x1b" not in shown


def test_compare_puts_the_explanation_on_top_and_can_fail_a_ci_job(bench):
    fast, slow = unpack(bench, "input-bound/slow_storage.fixed"), unpack(bench, "input-bound/slow_storage")

    slower = bench.unstall("compare", fast, slow, "--fail-if-slower", "10", "--json", "out.json")

    top = " ".join(slower.stdout.partition("\n\n")[0].split())
    assert top.startswith("B takes")
    assert "is waiting for data" in top
    assert "input-bound" in top
    assert (slower.status, slower.kinds) == (1, ["input-bound"])
    assert bench.unstall("compare", slow, fast, "--fail-if-slower", "10").status == 0
    assert "the same time" in bench.unstall("compare", slow, slow).stdout


def test_compare_names_the_setting_that_differs_and_can_fail_on_memory(bench):
    runs = [unpack(bench, f"worker-restart/slow_init{twin}") for twin in (".fixed", "")]
    leaks = [unpack(bench, f"memory-leak/running_total{twin}") for twin in (".fixed", "")]

    assert "persistent workers True in A, False in B" in " ".join(
        bench.unstall("compare", *runs).stdout.split()
    )
    assert bench.unstall("compare", *leaks, "--fail-if-larger", "50").status == 1
