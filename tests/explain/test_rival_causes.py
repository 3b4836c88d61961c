"""The same message is only likely where the text leaves another cause open."""

import pytest

from unstall.rules import explain
from unstall.rules.pasted import tracebacks

LOADING = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
    model.load_state_dict(weights)
RuntimeError: Error(s) in loading state_dict for Net:
    Missing key(s) in state_dict: "head.weight".
    Unexpected key(s) in state_dict: "module.head.weight".
"""
SPAWNED = """Traceback (most recent call last):
  File "/usr/lib/python3.11/multiprocessing/spawn.py", line 132, in _main
    self = reduction.pickle.load(from_parent)
{}AttributeError: Can't get attribute 'Rows' on <module '__main__' (built-in)>
"""
OWN_LOAD = '  File "data.py", line 4, in __getitem__\n    return pickle.load(file)\n'


@pytest.mark.parametrize(
    ("text", "kind", "certainty"),
    [
        (LOADING, "wrapped-model-attribute", "proven"),
        (f"{LOADING}    size mismatch for body.weight: copying a param", "wrapped-model-attribute", "likely"),
        (SPAWNED.format(""), "unpicklable-dataset", "proven"),
        (SPAWNED.format(OWN_LOAD), "unpicklable-dataset", "likely"),
    ],
    ids=["only-names", "other-sizes", "at-the-start", "in-a-sample"],
)
def test_a_rival_cause_takes_the_proof_away(text, kind, certainty):
    assert [(found.kind, found.certainty) for found in explain.report(text).findings] == [(kind, certainty)]


def test_a_texts_tracebacks_are_parsed_once():
    tracebacks.all_errors.cache_clear()

    explain.report(LOADING)

    assert tracebacks.all_errors.cache_info().misses == 1 < tracebacks.all_errors.cache_info().hits
