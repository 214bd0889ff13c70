"""Seasons are found from the values alone, and none is found in noise."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from rnnjax._src.data.preprocessing import window_steps
from rnnjax._src.data.table.seasons import find_seasons


@hypothesis.given(st.integers(3, 60), st.integers(0, 999), st.sampled_from([1e-8, 1, 1e12]), st.floats(-0.05, 0.05))
def test_a_season_of_any_length_and_size_is_found_under_a_trend(period, seed, size, slope):
    rng = np.random.default_rng(seed)
    steps = np.arange(20 * period)
    series = size * (np.sin(2 * np.pi * steps / period) + slope * steps + rng.normal(0, 0.3, len(steps)))
    assert find_seasons([series]) == [period]


def test_a_day_and_a_week_are_both_found_and_their_harmonics_are_not():
    rng = np.random.default_rng(0)
    hours = np.arange(700)
    shape = np.sin(2 * np.pi * hours / 24) + 0.7 * np.sin(2 * np.pi * hours / 12) + 0.8 * (hours % 168 >= 120)
    assert find_seasons([shape + rng.normal(0, 0.3, 700) for _ in range(10)]) == [24, 168]


def test_a_season_whose_shape_drifts_has_no_neighbour():
    rng = np.random.default_rng(0)
    hours = np.arange(600)
    sample = [
        np.sin(2 * np.pi * hours / 24) + 0.5 * np.sin(2 * np.pi * hours / 23 + rng.uniform(0, 6)) for _ in range(20)
    ]
    assert find_seasons(sample) == [24]


@pytest.mark.parametrize("rows", [30, 200, 2000])
@pytest.mark.parametrize("kind", [np.asarray, np.cumsum], ids=["noise", "random walk"])
def test_chance_seldom_passes_for_a_season(kind, rows):
    rng = np.random.default_rng(rows)
    assert sum(bool(find_seasons([kind(rng.normal(size=rows))])) for _ in range(40)) <= 3


@pytest.mark.parametrize("series", [np.ones(100), np.arange(100.0), np.exp(np.arange(100) / 20), np.arange(3.0)])
def test_a_line_a_curve_or_a_few_values_have_no_season(series):
    assert find_seasons([series]) == []


@hypothesis.given(st.integers(1, 40), st.integers(1, 30), st.sets(st.integers(2, 12), max_size=2))
def test_a_filled_window_ends_on_the_history_and_keeps_the_phase_before_it(count, window, seasons):
    (steps,) = window_steps(np.array([count]), window, list(seasons))
    wanted = np.arange(count - window, count)
    period = max((season for season in seasons if season <= count), default=1)
    assert list(steps[wanted >= 0]) == list(wanted[wanted >= 0])
    assert ((steps >= 0) & (steps < count) & ((steps - wanted) % period == 0)).all()
