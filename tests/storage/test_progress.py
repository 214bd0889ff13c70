"""What the host makes of a run's losses and validations."""

import numpy as np
import pytest

from rnnjax._src.storage.progress import Diverged, Progress
from rnnjax._src.tasks.scorecard import Monitor


def test_the_first_loss_that_is_not_finite_is_named_and_nothing_advances():
    progress = Progress(step=10)
    with pytest.raises(Diverged, match=r"the loss is not finite .* at step 12\."):
        progress.advance(np.array([[1.0, 1.0], [np.nan, 1.0], [np.inf, 1.0]]))
    assert progress == Progress(step=10)


def test_a_closing_validation_counts_only_until_the_run_is_made_longer():
    progress = Progress()
    progress.advance(np.ones((4, 2)))
    progress.validated({"loss": 2.0}, regular=True, monitor=Monitor())
    progress.advance(np.ones((3, 2)))
    progress.validated({"loss": 1.0}, regular=False, monitor=Monitor())
    assert progress.summary()["best_step"] == 7

    progress.advance(np.ones((1, 2)))
    assert progress.summary()["best_step"] == 4


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_a_validation_that_is_not_finite_ends_the_run_before_it_can_be_the_best(score):
    progress = Progress()
    progress.advance(np.ones((4, 2)))
    with pytest.raises(Diverged, match="validation"):
        progress.record(0.1, {"loss": score})
    assert progress.record(0.1, {"loss": 1.0, "mine": score})["val"]["mine"] is None  # any other is only the worst


def test_a_gradient_norm_that_overflows_is_still_a_number_in_json():
    progress = Progress()
    progress.advance(np.array([[1.0, 1.0, np.inf], [1.0, 1.0, np.nan]], np.float32))
    assert np.isfinite(progress.recent).all()
    assert progress.record(0.1, None)["grad_norm"] > 1e38
