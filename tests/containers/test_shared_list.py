import copy
import ctypes
import multiprocessing
import operator
import os
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from container_samples import edge_ints, exactly, file_names, path_texts, quick, values
from hypothesis import given
from hypothesis import strategies as st

from unstall import SharedList


@quick
@given(st.lists(values, max_size=12))
def test_items_come_back_exactly(items):
    shared = SharedList(iter(items))
    assert exactly([shared[i] for i in range(-len(items), len(items))]) == exactly(items * 2)
    assert exactly(list(pickle.loads(pickle.dumps(shared)))) == exactly(items)


@quick
@given(st.lists(path_texts, max_size=8), st.integers(1, 9))
def test_strings_and_paths_survive_being_split(texts, repeats):
    for items in (texts * repeats, [Path(text) for text in texts]):
        assert exactly(list(SharedList(items))) == exactly(items)


@quick
@given(st.lists(st.integers(0, 4), max_size=12), st.slices(14), st.slices(14), st.integers(0, 4))
def test_slices_and_searches_match_a_list(items, outer, inner, wanted):
    shared, items = SharedList(items)[outer][inner], items[outer][inner]
    assert shared == items == [shared[i] for i in range(len(shared))]
    assert list(reversed(shared)) == items[::-1]
    assert pickle.loads(pickle.dumps(shared)) == items
    assert (wanted in shared, shared.count(wanted)) == (wanted in items, items.count(wanted))
    if wanted in items[1:-1]:
        assert shared.index(wanted, 1, -1) == items.index(wanted, 1, -1)
    else:
        with pytest.raises(ValueError, match="not in"):
            shared.index(wanted, 1, -1)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


LONG = {
    "ints that widen": lambda: [n for n in sorted(edge_ints, key=abs) for _ in range(1500)],
    "floats that widen": lambda: [0.5] * 70_000 + [0.1, 1e300, -0.0, float("nan"), 5e-324],
    "a late second type": lambda: [*range(40_000), None, "a", True, 7],
    "more folders than are remembered": lambda: [f"v/é{i // 2}/{i}.jpg" for i in range(80_000)],
    "labels": lambda: ["cat", "a/dog.png", ""] * 3000,
    "endless shapes": lambda: [{f"k{i % 50}": {f"j{i}": i}} for i in range(3000)],
    "large blobs": lambda: [random.Random(i).randbytes(300_000 + i) for i in range(4)],
    "wide and deep": lambda: [tuple(range(40)), {str(i): i for i in range(200)}, nested(50)],
    "empties": lambda: [[], (), {}, "", b""] * 10,
    "keys with surrogates": lambda: [{"\ud83d\ude00": 1, "\U0001f600": 2}],
}


@pytest.mark.parametrize("name", LONG)
def test_data_that_changes_along_the_way_comes_back_exactly(name):
    items = LONG[name]()
    assert exactly(list(SharedList(items))) == exactly(items)


def test_cycles_and_aliases_inside_an_item_are_kept():
    box, loop = [1], []
    loop.append(loop)
    record, cycle = SharedList([{"a": box, "b": (box,)}, loop])
    assert record["a"] is record["b"][0]
    assert cycle[0] is cycle


def test_paths_pass_through_without_being_interned(monkeypatch):
    paths, interned = [Path("/data") / "a" / "1.png", Path("b/2.png")], []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "intern", lambda name: interned.append(name) or name)
        texts = [os.fspath(path) for path in SharedList(paths)]
    assert texts == ["/data/a/1.png", "b/2.png"]
    assert interned == [] or sys.version_info >= (3, 13)


def test_numpy_items_and_indices_work():
    shared = SharedList([np.float64(1.5), np.str_("a"), np.arange(3, dtype="int16")])
    assert exactly([shared[np.int64(0)], shared[np.int8(-2)]]) == exactly([np.float64(1.5), np.str_("a")])
    assert shared[2].dtype == "int16" and shared[2].flags.writeable


def test_bad_indices_raise_as_in_a_list():
    shared = SharedList("abc")
    for index in (3, -4, 10**30):
        with pytest.raises(IndexError, match="out of range for 3 items"):
            shared[index]
    for index in (1.0, "a", None, np.arange(2)):
        with pytest.raises(TypeError, match="integers or slices"):
            shared[index]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: lambda x: x, "function"),
        (multiprocessing.Lock, "Lock"),
        (lambda: ctypes.c_char_p(b"a"), "c_char_p"),
    ],
)
def test_an_unpicklable_item_is_named(make, name):
    with pytest.raises(TypeError, match=f"cannot share a {name}"):
        SharedList([1, {"field": make()}])


@pytest.mark.parametrize(
    "write",
    [
        lambda shared: operator.setitem(shared, 0, 1),
        lambda shared: operator.delitem(shared, 0),
        lambda shared: operator.iadd(shared, [1]),
        lambda shared: shared.append(1),
        lambda shared: shared.sort(reverse=True),
        random.shuffle,
    ],
)
def test_writes_are_refused(write):
    with pytest.raises(TypeError, match=r"SharedList is read-only.*list\(\.\.\.\)"):
        write(SharedList([1, 2]))


def test_changing_an_item_that_was_read_leaves_the_list_alone():
    shared = SharedList([{"boxes": [1]}])
    shared[0]["boxes"].append(2)
    assert shared == [{"boxes": [1]}]


def test_operators_match_a_list():
    shared = SharedList([1, 2])
    assert shared == SharedList([1.0, 2]) and shared != [1] and shared != (1, 2)
    assert operator.add(shared, [3]) == [1, 2, 3] and shared * 2 == 2 * shared == shared + shared == [
        1,
        2,
        1,
        2,
    ]
    assert not SharedList()
    plain = alias = [0]
    plain += shared
    assert alias == [0, 1, 2]
    with pytest.raises(TypeError, match="unhashable"):
        hash(shared)


def test_repr_is_short():
    assert repr(SharedList(["a", 1])) == "SharedList(['a', 1])"
    assert repr(SharedList(range(2000))) == "SharedList([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ... 1,990 more])"


class Tagged(SharedList):
    pass


def test_copies_keep_a_subclass_and_its_attributes():
    shared = Tagged([1, 2])
    shared.tag = "train"
    for twin in (copy.copy(shared), copy.deepcopy(shared), pickle.loads(pickle.dumps(shared, 2))):
        assert (type(twin), twin.tag, twin) == (Tagged, "train", [1, 2])
    assert exactly(shared.copy()) == exactly([1, 2])


def test_a_pickled_slice_holds_only_its_own_items():
    assert len(pickle.dumps(SharedList(file_names(10_000))[:3])) < 1000


def test_threads_read_at_once():
    items = [(name, [i, None]) for i, name in enumerate(file_names(10_000))]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(list, [SharedList(items)] * 4)) == [items] * 4


def test_folders_extensions_and_keys_are_stored_once():
    names = file_names(20_000)
    for items in (names, map(Path, names), ({"file_name": name, "label": 3} for name in names)):
        assert SharedList(items).nbytes < 19 * len(names)
