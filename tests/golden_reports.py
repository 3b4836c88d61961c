"""The report on each recorded program, as text and as JSON, kept so that no change to one goes unseen.

python tests/golden_reports.py      writes them all again; read the difference before you commit it
"""

import lzma
import tempfile
from pathlib import Path

from catalogue import RUNS, TESTS

from unstall import recording, rules
from unstall.render import output_file, terminal


def path_of(program, fixed):
    return TESTS / "golden" / f"{program.name}{'.fixed' * fixed}.txt"


def rendered(report):
    return f"{terminal.as_text(terminal.report(report))}\n{output_file.as_json(report)}"


def replay(folder, program, fixed=False):
    path = Path(folder, recording.FILE_NAME)
    path.write_bytes(lzma.decompress(program.recording(fixed).read_bytes()))
    evidence, remarks = recording.read(path)
    assert remarks == []
    return rules.report(evidence)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for run in RUNS:
            path_of(*run).parent.mkdir(parents=True, exist_ok=True)
            path_of(*run).write_text(rendered(replay(scratch, *run)))
