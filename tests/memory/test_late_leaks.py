"""A leak may begin at any point of a loop."""

import pytest

from unstall.rules.model.memory_series import Point, rising_floor

MB = 10**6


def loop(held_mb, seconds=100, trains_until=100):
    """Return a point a second of a loop that takes ten batches in each."""
    return [Point(t, 10 * min(t, trains_until), 10 * t, round(MB * held_mb(t))) for t in range(seconds + 1)]


@pytest.mark.parametrize("onset", [0, 40, 80])
def test_a_leak_has_its_own_rate_whenever_it_began(onset):
    rise = rising_floor(loop(lambda t: 300 + 20 * max(0, t - onset)))

    assert rise.grown / rise.steps == pytest.approx(2 * MB, rel=0.05)


@pytest.mark.parametrize(
    "points",
    [
        loop(lambda t: 300 + 200 * max(0, t - 95)),
        loop(lambda t: 300 + 20 * min(20, max(0, t - 50))),
        loop(lambda t: 300 + 900 * (t > 70)),
        loop(lambda t: 300 + 20 * max(0, t - 70), trains_until=70),
    ],
    ids=["the last seconds", "a buffer that has filled", "one jump", "a final evaluation"],
)
def test_other_late_growth_is_no_leak(points):
    assert rising_floor(points) is None
