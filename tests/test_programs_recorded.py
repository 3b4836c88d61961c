"""The rules on recorded evidence: quick, and the same on every machine."""

import json

import golden_reports as golden
import pytest
from catalogue import PROGRAMS, RUNS
from golden_reports import replay

from unstall import rules
from unstall.findings import Finding
from unstall.render import output_file

BY_NAME = {program.name: program for program in PROGRAMS}


@pytest.mark.parametrize(("program", "fixed"), RUNS, ids=[p.name + "-fixed" * fixed for p, fixed in RUNS])
def test_a_recording_gives_its_diagnosis(tmp_path, program, fixed):
    report = replay(tmp_path, program, fixed)

    program.check(json.loads(output_file.as_json(report)), fixed)
    assert golden.rendered(report) == golden.path_of(program, fixed).read_text(), (
        "see tests/golden_reports.py"
    )


@pytest.mark.parametrize(("lost_s", "others"), [(6, 0), (3, 1)])
@pytest.mark.parametrize(
    ("cause", "symptom"), [("cpu-contention", "worker-restart"), ("straggler", "input-bound")]
)
def test_a_cause_explains_only_as_much_waiting_as_it_costs(
    monkeypatch, tmp_path, cause, symptom, lost_s, others
):
    costs = {cause: lost_s, symptom: 10}
    found = [Finding(kind, "problem", "proven", "", cost_seconds=seconds) for kind, seconds in costs.items()]
    monkeypatch.setattr(rules, "costs", lambda _evidence: found)

    report = replay(tmp_path, BY_NAME["healthy/replay_buffer"])

    assert [finding.kind for finding in report.findings] == [*[symptom] * others, cause]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("straggler/far_shard", "DataLoader(..., num_workers=2)"),
        ("straggler/large_images", "mine = data[rank::world_size]"),
        ("straggler/uploads_every_step", "pool.submit(function, *arguments)"),
        ("rank-died/unknown_label", "torch.distributed.breakpoint(rank=1, skip=4)"),
        ("rank-died/killed_with_workers", "torchrun --max-restarts 3 ..."),
    ],
)
def test_the_fix_for_a_rank_has_code_that_suits_its_cause(tmp_path, name, code):
    finding = replay(tmp_path, BY_NAME[name]).findings[0]

    assert finding.fixes[-1].splitlines()[-1] == code
