"""The charts of a sweep's page show the trials, whatever the sign of their scores."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from rnnjax._src.sweep.page import _draw_curves


def limits_for(scores):
    axes = Figure().subplots()
    _draw_curves(axes, [{"id": number, "curve": [[1, score]]} for number, score in enumerate(scores)], "loss")
    return axes.get_ylim()


@pytest.mark.parametrize("wild", [[], [1e6]])
@pytest.mark.parametrize("low, high", [(1, 2), (-2, -1), (-1, 1), (-1, 0), (0, 0)])
def test_the_curves_of_all_usual_trials_are_in_view(low, high, wild):
    bottom, top = limits_for([*np.linspace(low, high, 30), *wild])
    assert bottom <= low <= high < top


def test_a_wild_trial_does_not_flatten_the_rest():
    assert limits_for([*np.linspace(1, 2, 30), 1e6])[1] < 10
