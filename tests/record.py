"""Records the programs in tests/programs, for the rule tests. Run it on an idle machine.

python tests/record.py [NAME...]     only the programs whose names contain one of these
"""

import contextlib
import lzma
import sys
import tempfile
from pathlib import Path

import msgspec
from catalogue import RUNS, TESTS
from harness import UNSTALL, WATCH, Bench


def keep(folder, path, environment=sys.prefix):
    """Store the recording in a bench's folder, without this machine's paths."""
    text = Path(folder, "recording", "recording.jsonl").read_text()
    packages = str(Path(msgspec.__file__).parents[4])  # An environment may borrow those of another.
    places = {
        str(folder): "/job",
        str(environment): "/env",
        str(Path(environment).resolve()): "/env",
        packages: "/env",
        sys.base_prefix: "/python",
        str(TESTS.parent): "/unstall",
    }
    places[f'"{Path.home()}'] = '"/home/user'
    for place, neutral in places.items():
        text = text.replace(place, neutral)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(text.encode()))


def record(program, fixed):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Bench(folder)) as bench:
        outcome = program.run(bench, [*UNSTALL, *WATCH, "--stall-after", "5"], fixed)
        keep(folder, program.recording(fixed))
    found = [f"{finding['kind']} ({finding['severity']})" for finding in outcome.report["findings"]]
    print(program.name, "fixed" * fixed, outcome.status, *found, *outcome.report["remarks"], flush=True)


if __name__ == "__main__":
    for program, fixed in RUNS:
        if any(word in program.name for word in sys.argv[1:] or [""]) and program.can_run:
            record(program, fixed)
