"""Datasets with large collections, read and changed in workers. One worker must act as no worker does."""

import copy
import dataclasses
import functools
import heapq
import itertools
import json
import math
import pickle
import random
import types
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import torch
from remedy_checks import run_checks
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

ROWS = 6_000
ORDER = [*range(0, 3000, 3), 7, 7, *range(0, 3000, 3)]


class Table(Dataset):
    def __init__(self, rows, read):
        self.rows = self.alias = rows
        self.read, self.notes = read, {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return repr(self.read(self, index)), is_packed(self.rows)


def is_packed(container):
    return bool(type(container).__flags__ & 1 << 9)  # Only a stand-in's type is made at run time.


def load(dataset, workers, order=ORDER, **options):
    loader = DataLoader(
        dataset, batch_size=100, sampler=order, num_workers=workers, collate_fn=list, **options
    )
    values, packed = zip(*(sample for batch in loader for sample in batch), strict=True)
    return values, packed


def compare(make, read, stays_packed=True, **options):
    values, packed = load(Table(make(), read), 1, **options)
    assert values == load(Table(make(), read), 0)[0]
    assert packed[-1] == stays_packed


def names(count=ROWS):
    return [f"images/{n % 7}/{n:0100}.png" for n in range(count)]


def records():
    return [{"name": f"r{n}", "boxes": [[n + 0.5, 2.5]], "meta": {"seen": 0}} for n in range(ROWS)]


def by_name():
    return {f"key{n}": [n, f"value {n}"] for n in range(ROWS)}


@dataclasses.dataclass
class Clip:
    path: Path
    tags: list
    wave: np.ndarray


def clips():
    return [Clip(Path(f"/a/{n}.wav"), [n], np.full(2, n)) for n in range(ROWS // 2)]


def reads(self, index):
    rows = self.rows
    found = rows[np.int64(index)], rows[-index], rows[index : index + 2], next(iter(rows)), len(rows)
    return found, isinstance(rows, list), self.alias[index]


def check_reads():
    compare(names, reads)
    compare(records, reads)
    compare(lambda: tuple(names()), reads)


def check_compiled_code_sees_the_items():
    compare(names, lambda self, i: i > 3 or (len(json.dumps(self.rows)), len([*"ab"] + self.rows)))  # noqa: RUF005


def change_deep(self, index):
    self.rows[index]["boxes"][0][0] += 1
    self.alias[index]["meta"]["seen"] += 1
    return self.rows[index]


def change_later(self, index):
    """It keeps a part of one record, and only changes that long after."""
    held = self.notes.setdefault("held", self.rows[7]["meta"])
    held["seen"] += index == 2997
    return self.rows[7] if index in (7, 2997) else self.rows[index]


def change_object(self, index):
    clip = self.rows[index]
    clip.wave[0] += index % 2
    clip.tags += [0] * (index % 5 == 0)
    clip.path = clip.path if index % 7 else clip.path.parent
    return clip


def check_changes_inside_records_last():
    compare(records, change_deep)
    compare(records, change_later)
    compare(clips, change_object)


def change_container(self, index):
    self.rows[index]["meta"]["seen"] += 1
    if index == 2997:
        self.alias.reverse()
        self.rows.append(self.rows.pop(0))
    return self.rows[index], self.rows[-index], len(self.rows)


def copies(self, index):
    self.rows[3]["meta"]["seen"] += 1
    return index == 7 and (copy.copy(self.rows)[3], type(pickle.loads(pickle.dumps(self.rows))))


def check_changes_to_the_container_last():
    compare(records, change_container, stays_packed=False)
    compare(records, copies, stays_packed=False)


def look_up(self, index):
    self.rows[f"key{index}"].append(0)
    return self.rows.get(f"key{index}"), self.rows.get("none", 1), "key1" in self.rows, len(self.rows)


def look_up_absent(self, index):
    return look_up(self, index), index == 2997 and self.rows["absent"]


def check_dicts():
    compare(by_name, look_up)
    compare(lambda: defaultdict(list, by_name()), look_up_absent, stays_packed=False)


def with_shared_parts(step):
    rows, shared = records(), {"seen": 0}
    for row in rows[::step]:
        row["meta"] = shared
    rows[3]["name"] = math.nan
    return rows


def change_shared(self, index):
    return change_deep(self, index), self.rows[3]["name"] is math.nan


def check_parts_that_records_share_stay_shared():
    compare(lambda: with_shared_parts(9), change_shared)
    compare(lambda: with_shared_parts(1), change_shared, stays_packed=False)


class Registry:
    rows = ()


def in_a_class(rows):
    Registry.rows = list(rows)
    return lambda index: Registry.rows[index]


def in_a_base_class(rows):
    base = type("Base", (), {"rows": list(rows)})
    child = type("Child", (base,), {})()
    return lambda index: child.rows[index]


def in_a_cache(rows):
    cached = functools.cache(lambda index: rows[index])
    list(map(cached, range(3000)))
    return cached


def in_an_iterator(rows):
    ring = itertools.cycle(rows)
    return lambda _: next(ring)


OTHER_WAYS = {
    "class": in_a_class,
    "base class": in_a_base_class,
    "iterator": in_an_iterator,
    "partial": lambda rows: functools.partial(lambda table, index: table[index], list(rows)),
    "own method": lambda rows: rows.__getitem__,
    "another's method": lambda rows: dict(enumerate(rows)).get,
    "proxy": lambda rows: types.MappingProxyType(dict(enumerate(rows))).__getitem__,
    "decorated": lambda rows: torch.no_grad()(lambda index, table=list(rows): table[index]),
}


def reached_twice(way, workers):
    dataset = Table(records(), lambda self, i: (change_deep(self, i), self.notes["look"](i)))
    dataset.notes["look"] = way(dataset.rows)
    return load(dataset, workers, [0, 1, 1])


def check_records_that_are_reached_in_another_way_too():
    for name, way in OTHER_WAYS.items():
        assert reached_twice(way, 1)[0] == reached_twice(way, 0)[0], name
    values, packed = reached_twice(in_a_cache, 1)
    assert values == reached_twice(in_a_cache, 0)[0] and all(packed)


def with_views():
    waves = [np.zeros(2) for _ in range(ROWS // 2)]
    return [{"wave": wave, "view": waves[n - 1][:1] if n == 8 else None} for n, wave in enumerate(waves)]


def change_the_base(self, index):
    self.rows[index]["wave"] += 1
    return self.rows[8]["view"]


def check_a_view_of_another_records_array_follows_it():
    compare(with_views, change_the_base)


def check_heapq_is_left_alone():
    compare(names, lambda self, i: heapq.heapreplace(self.rows, f"z{i}"), stays_packed=False)


def check_the_main_process_keeps_its_objects_and_its_changes_reach_new_workers():
    rows = records()
    first, dataset = rows[0], Table(rows, lambda self, index: self.rows[index])
    for change in (lambda: None, lambda: rows[3]["boxes"][0].append(1), lambda: random.shuffle(rows)):
        change()
        values, packed = load(dataset, 1, range(9))
        assert values == tuple(map(repr, rows[:9])) and all(packed)
    assert type(dataset.rows) is list and any(row is first for row in rows)


def check_behind_wrappers():
    parts = [Table(names(500), reads) for _ in range(40)]
    dataset = Subset(ConcatDataset(parts), range(0, 20_000, 100))
    values, packed = load(dataset, 1, range(200))
    assert values == load(dataset, 0, range(200))[0] and all(packed)


def started_afresh():
    for method in ("spawn", "forkserver"):
        compare(records, reads, multiprocessing_context=method)
    spawn = {"multiprocessing_context": "spawn"}
    compare(records, change_container, stays_packed=False, **spawn)
    compare(lambda: with_shared_parts(9), change_deep, **spawn)
    compare(lambda: defaultdict(list, by_name()), look_up_absent, stays_packed=False, **spawn)


def private_bytes(self, index):
    for row in range(len(self.rows) if index else 0):
        self.rows[row]
    return psutil.Process().memory_full_info().uss


def at_full_size():
    dataset = Table([f"{n:0200}" for n in range(300_000)], private_bytes)
    before, after = map(int, load(dataset, 2, [0, 1])[0])
    assert after - before < 8e6  # of 75 MB


if __name__ == "__main__":
    import sys

    if "at_full_size" not in sys.argv:  # Small datasets keep the other checks quick.
        packing = sys.modules["_unstall_probe.remedies.share_data.packing"]
        packing.WORTH_BYTES, packing.SMALLEST_BYTES, packing.GRACE_S = 1 << 18, 1 << 18, 1000
        sys.modules["_unstall_probe.remedies.share_data.reachability"].packed_bytes = lambda _: 0
    torch.set_num_threads(1)
    run_checks(globals())
