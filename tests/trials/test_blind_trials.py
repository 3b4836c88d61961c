"""Faults from public reports that unstall first got wrong, in programs written without sight of it.

A program's comments give the report (`# source:`), the expected `# kind:`, a piece of the line that it
`# blames:`, and a piece of the `# advice:`. `# needs:` has `gpu` or `two-ranks`, and `# env:` sets variables.
With KEEP_RECORDINGS=1 the live tests write the recordings that the others replay.
"""

import json
import lzma
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from catalogue import TORCHRUN
from gpu.gpu_stand_ins import CUDA_PYTHON, simulated_gpus
from record import keep

from unstall import recording, rules
from unstall.render import output_file

HERE = Path(__file__).parent
TRIALS = {
    path.stem: dict(re.findall(r"^# (\w+): (.*)", path.read_text(), re.MULTILINE))
    for path in sorted(HERE.glob("programs/*.py"))
}


def check(trial, report):
    problems = [f for f in report["findings"] if f["severity"] == "problem" and f["kind"] == trial["kind"]]
    assert problems, report["findings"]
    assert any(trial["blames"] in at["text"] for at in problems[0]["locations"][:2]), problems[0]
    assert trial["advice"] in " ".join(problems[0]["fixes"]), problems[0]


def watch(bench, name, *arguments):
    trial, python = TRIALS[name], [sys.executable]
    shutil.copyfile(HERE / f"programs/{name}.py", bench.folder / "train.py")
    if "gpu" in trial.get("needs", ""):
        if not CUDA_PYTHON.exists():
            pytest.skip("`make test-simulated-gpu` installs a CUDA torch")
        bench.env.update(simulated_gpus(bench.folder))
        python = [CUDA_PYTHON]
    bench.env.update(setting.split("=") for setting in trial.get("env", "").split())
    python += TORCHRUN * ("two-ranks" in trial.get("needs", ""))
    return bench.watch("--stall-after", "10", "--", *python, "train.py", *arguments)


@pytest.mark.parametrize("name", TRIALS)
def test_a_recorded_trial_gets_its_cause_line_and_advice(tmp_path, name):
    (tmp_path / recording.FILE_NAME).write_bytes(
        lzma.decompress((HERE / f"recordings/{name}.jsonl.xz").read_bytes())
    )

    report = rules.report(recording.read(tmp_path)[0])

    check(TRIALS[name], json.loads(output_file.as_json(report)))


@pytest.mark.thorough
@pytest.mark.quiet
@pytest.mark.parametrize("name", TRIALS)
def test_a_live_trial_gets_them_too(bench, name):
    outcome = watch(bench, name)

    if "KEEP_RECORDINGS" in os.environ:
        environment = CUDA_PYTHON.parents[1] if "gpu" in TRIALS[name].get("needs", "") else sys.prefix
        keep(bench.folder, HERE / f"recordings/{name}.jsonl.xz", environment)
    check(TRIALS[name], outcome.report)


@pytest.mark.thorough
@pytest.mark.quiet
@pytest.mark.parametrize("name", TRIALS)
def test_the_fixed_twin_is_left_in_peace(bench, name):
    outcome = watch(bench, name, "--fixed")

    assert outcome.status == 0
    assert TRIALS[name]["kind"] not in outcome.kinds
