import signal

import pytest
from harness import Bench


def pytest_configure():
    # A shell's `&` leaves SIGINT ignored. Every job would inherit that, and none could be interrupted.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def bench(tmp_path):
    made = Bench(tmp_path)
    yield made
    made.close()
