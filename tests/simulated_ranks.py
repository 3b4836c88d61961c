"""Writes the recordings that the nodes of a large job would leave, with no job behind them."""

import msgspec

from unstall import recording
from unstall.evidence.base import Frame
from unstall.evidence.events import Error
from unstall.evidence.ranks import JOINED, Rank, RankLeft, SubprocessFailed
from unstall.evidence.run import End, Exited, Machine, Start
from unstall.evidence.samples import Progress, Sample, Tick
from unstall.evidence.snapshots import Call, Collective, Group, Process, Snapshot, Thread

PER_NODE = 8


def at(line):
    return (Frame("train.py", line, "main", f"line {line}", user=True),)


def waits_in(op, seq, line, group="0", members=(), elements=1):
    before = Collective("all_reduce", seq - 1, done=True, elements=1, site=at(10))
    return Group(group, members, (before, Collective(op, seq, elements=elements, site=at(line))))


def _process(pid, groups, t, backend):
    """With NCCL a waiting rank spins, at a later line than the collective's."""
    spins = backend == "nccl"
    stack = at(99) if spins or not groups else groups[0].collectives[-1].site
    is_busy = spins or not groups
    main = Thread(pid, stack=stack, call=Call("running" if is_busy else "futex"), cpu_s=t * is_busy)
    transport = Thread(pid + 1, name="pt_nccl_watchdg" if spins else "gloo_tcp_loop", call=Call("poll"))
    return Process(pid, 100, "python", (main, transport), groups=groups)


def write_node(folder, node, world, seconds=20, stuck=None, slow=None, dies=None, backend="gloo", attempt=0):
    """`stuck` gives a rank's groups, or () if it computes. `slow` and `dies` are ranks."""
    pids = {1000 + 10 * local: node * PER_NODE + local for local in range(PER_NODE)}
    start = Start(
        0, ("torchrun",), "/job", 1e9 + 977 * node, 100, Machine(tuple(range(64))), host=f"n{node}", node=node
    )
    records = [start]
    records += [
        Rank(1, pid, rank, world, JOINED, 100, rank % PER_NODE, node, attempt, backend=backend)
        for pid, rank in pids.items()
    ]

    def sample(pid, t):
        is_waiting = slow is not None and pids[pid] != slow
        progress = Progress(
            beats=10 * t,
            steps=10 * t,
            began_t=1,
            first_step_t=1,
            last_t=t + 1,
            loop_cpu_s=t * (0.5 if is_waiting else 1),
            peer_wait_s=t * 0.5 * is_waiting,
        )
        return Sample(pid, 1 << 30, 1 << 30, cpu_s=t, main_cpu_s=t, cores=((0, 63),), progress=progress)

    for t in range(1, seconds + 1):
        samples = tuple(sample(pid, t) for pid in pids)
        records.append(Tick(t + 1, samples, 8 << 30, 500 << 30, job_cpu_s=8 * t, idle_core_s=56 * t))
    for t in (seconds + 4, seconds + 6, seconds + 8) if stuck else ():
        processes = tuple(_process(pid, stuck(rank), t, backend) for pid, rank in pids.items())
        records.append(Snapshot(t, seconds + 1, 0.1, processes))
    for pid, rank in pids.items() if dies is not None else ():
        error = (
            Error("ValueError", "bad batch", at(7))
            if rank == dies
            else Error("RuntimeError", "[gloo] Connection closed by peer", at(10))
        )
        t = seconds + (2 if rank == dies else 1.5 + rank % 2)
        records += [
            RankLeft(t, pid, errors=(error,)),
            SubprocessFailed(t, 100, pid, 1),
            Exited(t, sample(pid, seconds)),
        ]
    records.append(End(seconds + 9, 124 if stuck else int(dies is not None), ended_by_unstall=bool(stuck)))
    folder.mkdir(parents=True)
    header = {"format": recording.FORMAT, "version": recording.VERSION}
    (folder / recording.FILE_NAME).write_bytes(msgspec.json.Encoder().encode_lines([header, *records]))
    return folder


def write_job(folder, world, **options):
    return [write_node(folder / f"node{node}", node, world, **options) for node in range(world // PER_NODE)]
