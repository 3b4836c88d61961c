"""Watches a running process for a few seconds, from outside, and leaves it as it was."""

from __future__ import annotations

import contextlib
import os
import threading
import time

import psutil
from msgspec.structs import replace

from ..errors import UserError
from ..evidence.base import passes_through
from ..evidence.ranks import JOINED, JOINING, LAUNCHED, Rank
from ..evidence.run import Evidence, Start
from ..evidence.snapshots import Process, Snapshot
from ..probe import linux
from ..rules.model import collectives
from ..sources import machine, processes, snapshots
from ..sources.code import Code
from ..sources.nvml import GpuState, NoDriver, Nvml, devices_of
from ..sources.py_spy import StacksUnavailable
from ..sources.syscalls import link
from ..sources.unprobed_process import Reader

LOOKS_AT_S = (0, 1.1, 2.2)


def _tree_of(pid: int) -> processes.Tree:
    found = processes.stat(pid)
    if found is None or found.status is not None:
        raise UserError(f"there is no process {pid}: it has ended, or the number is wrong", 1)
    with contextlib.suppress(psutil.Error):
        owner = psutil.Process(pid)
        if os.geteuid() not in (0, owner.uids().real):
            raise UserError(
                f"process {pid} belongs to {owner.username()}, and only they or root can look at it", 1
            )
    tree = processes.Tree(pid, outsiders=[os.getpid()])
    tree.refresh()
    if not any(
        processes.is_python(member.pid) or member.stat.name.startswith("python") for member in tree.alive
    ):
        raise UserError(f"process {pid} ({found.name}) is not Python, and has no Python below it", 1)
    return tree


class _Visit:
    def __init__(self, pid: int) -> None:
        self.tree, self.cwd = _tree_of(pid), link(f"/proc/{pid}/cwd") or os.getcwd()
        self._code, self._readers = Code(self.cwd), dict[int, Reader]()
        self._gpus: list[GpuState] = []
        threading.Thread(target=self._ask_driver, daemon=True).start()  # A failed GPU may never answer.

    def _ask_driver(self) -> None:
        with contextlib.suppress(NoDriver):
            nvml = Nvml()
            for _ in LOOKS_AT_S:
                self._gpus = nvml.states()
                time.sleep(LOOKS_AT_S[1])

    def with_stacks(self, process: Process) -> Process:
        if process.status is not None or not processes.is_python(process.pid):
            return process
        process = replace(process, devices=devices_of(process.pid, self._gpus))
        asleep = {thread.tid for thread in process.threads if thread.call and thread.call.kind == "sleep"}
        try:
            threads = self._readers.setdefault(process.pid, Reader(process.pid)).threads(asleep)
        except StacksUnavailable as error:
            return snapshots.with_python(replace(process, no_stacks=str(error)), (), self._code)
        return snapshots.with_python(process, threads, self._code)


def _as_rank(process: Process) -> Rank | None:
    """Known by its launcher's variables."""
    entries = (entry.partition("=") for entry in linux.read(f"/proc/{process.pid}/environ").split("\0"))
    numbers = {
        name: int(value) for name, _, value in entries if name in ("RANK", "WORLD_SIZE") and value.isdecimal()
    }
    if len(numbers) < 2 or numbers["WORLD_SIZE"] < 2:
        return None
    stage = JOINED if any("gloo" in t.name or "nccl" in t.name for t in process.threads) else LAUNCHED
    if any(collectives.called(thread.stack) == collectives.JOIN for thread in process.threads):
        stage = JOINING
    return Rank(0, process.pid, numbers["RANK"], numbers["WORLD_SIZE"], stage, process.parent)


def _spawned_ranks(found: tuple[Process, ...]) -> list[Rank]:
    """`torch.multiprocessing` sets no variables, but starts its processes in the order of their ranks."""
    spawned = [
        process
        for process in sorted(found, key=lambda process: process.pid)
        if any(map(collectives.is_transport, process.threads))
        and any(passes_through(t.stack, "torch/multiprocessing/spawn.py", "_wrap") for t in process.threads)
    ]
    ranks = [Rank(0, each.pid, n, len(spawned), JOINED, each.parent) for n, each in enumerate(spawned)]
    return ranks if len(ranks) > 1 else []


def visit(pid: int) -> Evidence:
    here, began = _Visit(pid), time.monotonic()
    described = machine.describe(machine.cgroups())
    evidence = Evidence(Start(0, (), here.cwd, time.time(), pid, described, attached_late=True))
    running: list[Process] = []
    for due_s in LOOKS_AT_S:
        while time.monotonic() - began < due_s:
            for process in running[:4]:  # More looks at what is running show whether it gets anywhere.
                here.with_stacks(process)
            time.sleep(0.02)
        here.tree.refresh()
        t = time.monotonic() - began
        found = tuple(map(here.with_stacks, snapshots.from_kernel(here.tree.members.values(), set())))
        evidence.add(Snapshot(t, 0, processes=found))
        running = [
            p for p in found if any(t.stack and t.call and t.call.kind == "running" for t in p.threads)
        ]
    for rank in list(filter(None, map(_as_rank, found))) or _spawned_ranks(found):
        evidence.add(rank)
    if pid not in {member.pid for member in here.tree.alive}:
        raise UserError(f"process {pid} ended while unstall was looking at it", 1)
    return evidence
