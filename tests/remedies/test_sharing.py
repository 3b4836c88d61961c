import re

import pytest
from remedy_checks import told, watch_checks

SHARE = ("--fix-only", "share-data")


def test_packed_data_behaves_as_it_did(bench):
    outcome = watch_checks(bench, "large_datasets.py", *SHARE)

    assert "Packed dataset.dataset.datasets[...].rows" in told(outcome, "share-data")
    assert "share parts" in told(outcome, "share-data", applied=False)
    assert "bound method" in told(outcome, "share-data", applied=False)
    assert "heapq" in told(outcome, "share-data", applied=False)


@pytest.mark.thorough
def test_workers_that_are_not_forked_share_it_too(bench):
    outcome = watch_checks(bench, "large_datasets.py", *SHARE, checks=["started_afresh"])

    assert "Packed dataset.rows" in told(outcome, "share-data")


@pytest.mark.thorough
def test_a_worker_that_reads_everything_copies_nothing(bench):
    outcome = watch_checks(bench, "large_datasets.py", "--fix", checks=["at_full_size"])

    assert "300,000 str objects" in told(outcome, "share-data")
    assert "unstall.SharedList(" in told(outcome, "share-data")


@pytest.mark.thorough
def test_the_demo_shows_a_cure_with_the_same_loss(bench):
    outcome = bench.unstall("demo", "cure")

    before, after = re.findall(r"^loss .*", outcome.stdout, re.MULTILINE)
    assert outcome.status == 0 and before == after
    assert re.search(r"^Before +peak memory .*\nAfter +peak memory ", outcome.stdout, re.MULTILINE)
    assert "FIXED  share-data" in outcome.stderr
