"""`data.group` keeps each subject's rows in one split."""

import numpy as np
import pandas as pd
import pytest
from helpers import config

import rnnjax
from rnnjax._src.config.root import read_config
from rnnjax._src.training.job import prepare_data


def sensor_log(subjects=6):
    """Each subject has two sessions, and does the activities in one order in each."""
    rng = np.random.default_rng(0)
    activity = np.repeat(["sit", "sit", "sit", "walk", "run"], 12)
    session = pd.DataFrame({"t": np.arange(60), "activity": activity})
    parts = [session.assign(subject=f"p{n}", session=f"p{n}-{k}") for n in range(subjects) for k in range(2)]
    frame = pd.concat(parts, ignore_index=True)
    return frame.assign(x=rng.normal(size=len(frame)) + frame["activity"].map({"sit": 0, "walk": 2, "run": 4}))


def settings(**data):
    keys = {"targets": "activity", "time": "t", "series": "session", "window": 4, "inputs": ["x"], **data}
    return config(data=keys, task={"type": "classification"})


def subjects_by_split(frame, **data):
    dataset = prepare_data(read_config(settings(**data), (), frame), frame)
    return {
        split: {examples.series.keys[number][:2] for number in examples.series.series_at(examples.starts)}
        for split, examples in dataset.splits.items()
    }


@pytest.mark.parametrize("seed", range(3))
def test_no_subject_is_in_two_splits(seed):
    found = subjects_by_split(sensor_log(), group="subject", split=[3, 1, 2], seed=seed)
    assert [len(found[split]) for split in ("train", "val", "test")] == [3, 1, 2]
    assert len(set.union(*found.values())) == 6


def test_the_folds_validate_each_subject_once():
    folds = [subjects_by_split(sensor_log(), group="subject", split=[5, 1], folds=3, fold=fold) for fold in range(3)]
    assert sorted(subject for fold in folds for subject in fold["val"]) == [f"p{n}" for n in range(6)]


def test_without_series_each_group_is_one():
    found = subjects_by_split(sensor_log(), group="subject", series=None, time=[], split=[4, 1, 1])
    assert sorted(map(len, found.values())) == [1, 1, 4]


@pytest.mark.parametrize(
    "data, words",
    [
        ({"group": "x"}, "changes within a series"),
        ({"group": "subjct"}, "data.group.*subjct"),
        ({"group": "subject", "split": [0.9, 0.02, 0.08]}, "none of the 6 groups .* test split"),
        ({"group": "subject", "split_by": "time"}, "Remove split_by"),
        ({"group": "activity"}, "is a target"),
    ],
)
def test_a_group_that_cannot_split_is_refused(data, words):
    with pytest.raises(rnnjax.RnnjaxError, match=words):
        subjects_by_split(sensor_log(), **data)


def test_the_verdict_says_which_classes_a_split_in_time_leaves_out():
    verdict = rnnjax.train(settings(split=[0.9, 0, 0.1]), data=sensor_log()).summary["verdict"]
    assert "lacks 2 of the 3 classes of training, so it says nothing of 'sit', 'walk'" in verdict
    assert "the baseline is no test of the model" in verdict
    assert "data.group" in verdict
