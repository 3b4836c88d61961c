"""Recordings for the reports' tests: real ones, and made-up ones of sizes that a test cannot wait for."""

import json
import lzma

from catalogue import TESTS
from msgspec.structs import replace

from unstall import recording, rules
from unstall.evidence.events import ChildStarted
from unstall.evidence.run import End, Machine, Start
from unstall.evidence.samples import Progress, Sample, Tick
from unstall.findings import Location
from unstall.render import html, markdown, output_file, overview, terminal, trace
from unstall.render.redaction import Redactor

RECORDED = sorted(
    f"{path.parent.name}/{path.name.partition('.jsonl')[0]}" for path in TESTS.glob("recordings/*/*")
)
WEEK_S = 7 * 86400
START = Start(0, ("python", "train.py"), "/job", 0, 100, Machine(cores=(0, 1)))
HOSTILE = (
    "</pre></title><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">"
    " ``` `x` [link](//a) ![i](b) **bold** _it_ ~~s~~ @octocat #12 $x$ &amp; {{ 7*7 }} | \x1b[2J\x9b\r\u202e"
)


def unpacked(folder, name):
    path = folder / f"{name.replace('/', '-')}.jsonl"
    path.write_bytes(lzma.decompress((TESTS / f"recordings/{name}.jsonl.xz").read_bytes()))
    return path


def recorded(folder, name):
    return recording.read(unpacked(folder, name))[0]


def saved(path, records):
    header = json.dumps({"format": recording.FORMAT, "version": 1}).encode()
    path.write_bytes(b"\n".join([header, *map(recording.to_json, records), b""]))
    return path


def long_run(workers, ticks, spike_at=-1):
    """A week at two steps a second, a fifth of it spent waiting."""
    yield from (ChildStarted(1, 100, 101 + n, loader=1) for n in range(workers))
    for n in range(1, ticks + 1):
        t, rss = WEEK_S * n / ticks, 9_000_000_000 if n == spike_at else 1_000_000_000 + n % 7 * 1_000_000
        loop = Progress(
            steps=round(2 * (t - 10)), began_t=10, first_step_t=10.5, last_t=t, wait_s=(t - 10) / 5
        )
        others = (Sample(101 + w, 200_000_000 + (n * w) % 11 * 5_000_000) for w in range(workers))
        yield Tick(t, (Sample(100, rss, progress=loop), *others), pss_bytes=rss + workers * 50_000_000)
    yield End(WEEK_S, 0)


def hostile(report):
    """With markup and escape codes wherever a job's text can get to."""
    entries = (HOSTILE, f"1. {HOSTILE}\n```\n{HOSTILE}", f"# {HOSTILE}")
    finding = replace(
        report.findings[0],
        summary=f"{HOSTILE}\n{HOSTILE}",
        locations=(Location(HOSTILE, 1, HOSTILE, HOSTILE), Location("Cell In[3]", 2, "", "x" * 300)),
        evidence=entries,
        fixes=entries,
    )
    return replace(report, job=replace(report.job, command=entries), findings=(finding,), remarks=entries)


def in_every_format(evidence, report=None):
    redactor = Redactor({}, [evidence.start])
    report = redactor.report(report or rules.report(evidence))
    setup = overview.setup(evidence)
    return {
        "text": terminal.as_text(terminal.report(report)),
        "json": output_file.as_json(report),
        "markdown": markdown.render(report, setup),
        "html": html.render(report, evidence, setup, redactor.code),
        "trace": trace.render(report, evidence, setup),
    }
