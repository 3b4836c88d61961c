"""Verdicts on simulated recordings, for what two ranks on a CPU cannot show."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace
from simulated_ranks import at, waits_in, write_job, write_node

from unstall import merge_recordings, recording, rules
from unstall.errors import UserError
from unstall.evidence.base import Frame
from unstall.evidence.events import Error, Raised
from unstall.evidence.gpu import CudaStarted
from unstall.evidence.ranks import JOINING, Launcher, Rank, RankLeft, SubprocessFailed
from unstall.evidence.run import End, Evidence, Machine, Start
from unstall.evidence.samples import Tick
from unstall.findings import Finding
from unstall.rules import ranks
from unstall.rules.ranks import summarise_node
from unstall.watcher.loop import Judge
from unstall.watcher.other_nodes import Peers


def findings(folders):
    return merge_recordings.report(folders).report.findings


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_odd_rank_comes_first_and_the_others_are_folded(tmp_path, backend):
    def stuck(rank):
        return (waits_in("barrier", 50, 30) if rank == 19 else waits_in("all_reduce", 50, 20),)

    [finding] = findings(write_job(tmp_path, 32, stuck=stuck, backend=backend))

    assert (finding.kind, finding.certainty, finding.ranks) == ("rank-desync", "proven", (19,))
    assert [at.line for at in finding.locations] == [30, 20]
    assert finding.evidence[:2] == (
        "Rank 19 on node 2 (n2) waits in barrier #50 at train.py:30, after 200 steps.",
        "Ranks 0-18 and 20-31 wait in all_reduce #50 at train.py:20, after 200 steps.",
    )


def test_tensors_of_different_sizes_are_named(tmp_path):
    def stuck(rank):
        return (waits_in("all_gather", 50, 20, elements=7 if rank == 3 else 8),)

    [finding] = findings(write_job(tmp_path, 16, stuck=stuck, backend="nccl"))

    assert finding.kind == "rank-desync"
    assert any("rank 3 passed 7" in entry for entry in finding.evidence)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_rank_that_computes_while_the_others_wait_is_no_finding(tmp_path, backend):
    def stuck(rank):
        return () if rank == 0 else (waits_in("barrier", 50, 30),)

    assert findings(write_job(tmp_path, 16, stuck=stuck, backend=backend)) == ()


def test_groups_that_are_each_in_a_collective_of_their_own_are_no_desync(tmp_path):
    def stuck(rank):
        half = rank // 8
        return (waits_in("all_reduce", 50 + half, 20 + half, str(1 + half), ((8 * half, 8 * half + 7),)),)

    assert findings(write_job(tmp_path, 16, stuck=stuck, backend="nccl")) == ()


def test_the_first_to_fail_is_found_whatever_the_clocks_say(tmp_path):
    [finding] = findings(write_job(tmp_path, 32, dies=21))

    assert (finding.kind, finding.ranks, finding.locations[0].line) == ("rank-died", (21,), 7)
    assert finding.fixes[0].endswith("\ntorch.distributed.breakpoint(rank=21, skip=199)")


def test_without_the_failed_node_its_victims_are_not_blamed(tmp_path):
    folders = write_job(tmp_path, 24, dies=21)

    [finding] = findings(folders[:2])

    assert (finding.kind, finding.certainty, finding.ranks) == ("rank-died", "likely", tuple(range(16, 24)))


def test_a_machine_that_went_down_is_blamed_and_not_its_victims(tmp_path):
    victims = write_node(tmp_path / "victims", 0, 16, dies=9)
    down = write_node(tmp_path / "down", 1, 16) / "recording.jsonl"
    down.write_bytes(down.read_bytes()[:-500])

    [finding] = findings([down, victims])

    assert (finding.kind, finding.certainty, finding.ranks) == ("rank-died", "likely", tuple(range(8, 16)))


def test_a_node_that_was_replaced_is_only_a_note(tmp_path):
    lost = write_node(tmp_path / "lost", 1, 16, dies=9)

    [finding] = findings([lost, *write_job(tmp_path, 16, attempt=1)])

    assert (finding.kind, finding.severity, finding.ranks) == ("rank-died", "note", (9,))


def test_a_straggler_is_found_among_many(tmp_path):
    [finding] = findings(write_job(tmp_path, 32, slow=11))

    assert (finding.kind, finding.ranks, finding.cost_seconds) == ("straggler", (11,), 10)


def test_two_runs_are_not_merged(tmp_path):
    folders = [write_node(tmp_path / name, 0, 16) for name in "ab"]

    with pytest.raises(UserError, match="both hold rank 0"):
        findings(folders)


def spy(monkeypatch, module, name):
    monkeypatch.setattr(module, name, Mock(wraps=getattr(module, name)))
    return getattr(module, name)


@pytest.mark.parametrize(("dies", "reads", "host"), [(3, 2, "n0"), (11, 3, "n1")])
def test_a_merge_reads_again_only_a_blamed_node_that_it_has_let_go(monkeypatch, tmp_path, dies, reads, host):
    folders = write_job(tmp_path, 16, dies=dies)
    read, digested = spy(monkeypatch, recording, "read"), spy(monkeypatch, summarise_node, "node")

    merged = merge_recordings.report(folders)

    assert (read.call_count, digested.call_count, merged.evidence.start.host) == (reads, 2, host)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_node_is_digested_once_for_a_look_and_once_for_the_report(monkeypatch, tmp_path, is_shared):
    def stuck(rank):
        return (waits_in("barrier" if rank == 3 else "all_reduce", 50, 20),)

    evidence, _ = recording.read(write_node(tmp_path / "node", 0, 8, stuck=stuck))
    judge = Judge(evidence, Peers(tmp_path if is_shared else None, "own", ""))
    digested = spy(monkeypatch, summarise_node, "node")

    assert judge.has_news(stall_changed=True)
    assert (judge.hang().ranks, digested.call_count) == ((3,), 1)
    assert (judge.report().findings[0].ranks, digested.call_count) == ((3,), 2)


def failed(*records):
    return rules.diagnose(Evidence(Start(0, ("torchrun",), "/job", 0, 100, Machine()), [*records, End(9, 1)]))


@pytest.mark.parametrize(
    ("error", "message", "kind", "code"),
    [
        (
            "DistStoreError",
            "Timed out after 61 seconds waiting for clients",
            "rendezvous-stuck",
            "export GLOO",
        ),
        ("TypeError", "Expected timeout argument to be of type timedelta", "rank-died", "torchrun --nproc"),
    ],
)
def test_a_wrong_timeout_argument_is_not_a_timeout(error, message, kind, code):
    stack = (Frame("/env/torch/distributed/distributed_c10d.py", 1, "init_process_group"), *at(3))

    [finding] = failed(
        *(Rank(1, 200 + rank, rank, 2, JOINING, 100) for rank in range(2)),
        *(RankLeft(2, pid, errors=(Error(error, message, stack),)) for pid in (200, 201)),
        *(SubprocessFailed(3, 100, pid, 1) for pid in (200, 201)),
    )

    assert finding.kind == kind
    assert finding.fixes[0].splitlines()[1].startswith(code)


@pytest.mark.parametrize(
    ("error", "message", "kinds"),
    [
        ("RendezvousTimeoutError", "", ["rendezvous-stuck"]),
        ("RuntimeError", "The server socket has failed to listen: address already in use", ["known-error"]),
    ],
)
def test_a_launcher_that_fails_for_its_own_reasons_blames_no_other_node(error, message, kinds):
    stack = (
        Frame("/env/torch/distributed/elastic/agent/server/api.py", 1, "_rendezvous"),
        Frame("/env/torch/distributed/launcher/api.py", 1, "launch_agent"),
    )

    found = failed(Launcher(1, 100, 2, 0), Raised(2, 100, "main", (Error(error, message, stack),)))

    assert [finding.kind for finding in found] == kinds


@pytest.mark.parametrize(("affected", "blamed"), [({1}, tuple(range(8, 16))), ({0, 1}, ())])
def test_a_cost_that_only_some_nodes_have_says_which(tmp_path, affected, blamed):
    cost = Finding("cpu-contention", "problem", "proven", "", cost_seconds=9)
    nodes = [
        rules.digest(recording.read(folder)[0], [cost] * (number in affected))
        for number, folder in enumerate(write_job(tmp_path, 16))
    ]

    [finding] = ranks.costs(nodes)

    assert (finding.ranks, finding.evidence) == (blamed, ("This is on ranks 8-15.",) * bool(blamed))


@pytest.mark.parametrize(("has_gpu", "computing"), [(False, 10), (True, 20)])
def test_waiting_for_other_ranks_in_backward_is_not_computing(tmp_path, has_gpu, computing):
    evidence, _ = recording.read(write_node(tmp_path / "node", 0, 8, slow=5))
    first = evidence.latest[1000]
    progress = replace(first.progress, backward_s=14, backward_cpu_s=4)
    evidence.add(Tick(21, (replace(first, progress=progress),)))
    if has_gpu:
        evidence.add(CudaStarted(1, 1000))

    assert rules.report(evidence).job.seconds.computing == computing


@pytest.mark.parametrize(
    ("odd", "usual", "is_told"), [("broadcast", "barrier", True), ("barrier", "broadcast", False)]
)
def test_a_lone_forward_pass_is_told_to_leave_the_wrapper_out(tmp_path, odd, usual, is_told):
    def stuck(rank):
        return (waits_in(odd, 50, 30) if rank == 0 else waits_in(usual, 50, 20),)

    [finding] = findings(write_job(tmp_path, 8, stuck=stuck))

    assert finding.fixes[-1].endswith("\nmodel.module(batch)") == is_told


@pytest.mark.parametrize(
    ("nodes", "summary"), [(2, "Node 1 has not joined the job"), (4, "Not all 4 nodes have joined the job")]
)
def test_a_node_that_hears_from_no_other_names_one_only_if_there_is_no_choice(nodes, summary):
    stack = (
        Frame("/env/torch/distributed/elastic/agent/server/api.py", 1, "_rendezvous"),
        Frame("/env/torch/distributed/launcher/api.py", 1, "launch_agent"),
    )

    [finding] = failed(
        Launcher(1, 100, nodes, 0), Raised(2, 100, "main", (Error("RendezvousTimeoutError", "", stack),))
    )

    assert finding.summary == summary


@pytest.mark.parametrize(("world", "blamed"), [(4, (2, 3)), (8, ())])
def test_ranks_that_may_be_waiting_out_of_sight_are_not_blamed(world, blamed):
    stack = (Frame("/env/torch/distributed/distributed_c10d.py", 1, "init_process_group"), *at(3))

    [finding] = failed(
        *(Rank(1, 200 + rank, rank, world, JOINING, 100) for rank in range(2)),
        *(RankLeft(2, pid, errors=(Error("DistStoreError", "Timed out", stack),)) for pid in (200, 201)),
        *(SubprocessFailed(3, 100, pid, 1) for pid in (200, 201)),
    )

    assert (finding.kind, finding.ranks) == ("rendezvous-stuck", blamed)


def test_a_rank_that_raised_and_was_then_signalled_is_advised_on_its_own_error():
    [finding] = failed(
        *(Rank(1, 200 + rank, rank, 2, JOINING, 100) for rank in range(2)),
        Raised(2, 200, "main", (Error("KeyError", "'cow'", at(3)),)),
        *(SubprocessFailed(3, 100, pid, -15) for pid in (200, 201)),
    )

    assert (finding.kind, finding.ranks) == ("rank-died", (0,))
    assert "KeyError" in finding.evidence[0]
    assert finding.fixes[0].startswith("Fix that.")
