"""Nodes that run different releases of unstall share one folder."""

import json
import lzma

from catalogue import TESTS

from unstall import recording
from unstall.watcher.loop import Judge
from unstall.watcher.other_nodes import FOLDER, VERSION, Peers

RELEASED = (TESTS / "formats/node-digest-1.json").read_text()  # as version 0.1.0 wrote it


def hearing(folder, text):
    peers = Peers(folder, "node-a", "77")
    (folder / FOLDER).mkdir()
    (folder / FOLDER / "node-b.json").write_text(text)
    assert peers.listen()
    return peers


def test_a_digest_without_a_version_is_read_as_the_first(tmp_path):
    peers = hearing(tmp_path, RELEASED)

    [node] = peers.nodes
    assert (node.host, peers.remarks) == ("node-b", ())
    assert [(rank.rank, rank.state, rank.site[0].line) for rank in node.ranks] == [(1, "waiting", 14)]


def test_a_digest_is_written_with_its_version(tmp_path):
    peers = hearing(tmp_path, RELEASED)

    peers.tell(peers.nodes[0])

    written = json.loads((tmp_path / FOLDER / "node-a.json").read_text())
    assert written == {**json.loads(RELEASED), "version": VERSION}


def test_a_newer_digest_is_left_out_and_the_report_says_so(tmp_path):
    peers = hearing(tmp_path, json.dumps({"version": VERSION + 1, "node": ["laid", "out", "anew"]}))
    packed = TESTS / "recordings/rendezvous-stuck/world_too_large.jsonl.xz"
    (tmp_path / recording.FILE_NAME).write_bytes(lzma.decompress(packed.read_bytes()))

    report = Judge(recording.read(tmp_path)[0], peers).report()

    assert peers.nodes == []
    assert any("node-b" in remark and f"version {VERSION + 1}" in remark for remark in report.remarks)
