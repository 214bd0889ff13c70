import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given

import rnnjax
from rnnjax._src.data import algorithmic
from rnnjax._src.training.job import prepare_data

STEPS = st.lists(st.integers(1, 20), min_size=1, max_size=5).map(np.array)


def rows_of(problems):
    return [(x[:length].tolist(), y[:length]) for x, y, length in zip(*problems[:3], strict=True)]


@given(STEPS)
def test_the_target_of_parity_counts_the_ones(steps):
    for x, y in rows_of(algorithmic.parity(np.random.RandomState(0), steps)):
        assert list(y) == [x[: end + 1].count(1) % 2 for end in range(len(x))]


@given(STEPS, st.integers(2, 7))
def test_modular_arithmetic_goes_from_left_to_right(steps, modulus):
    for x, y in rows_of(algorithmic.modular_arithmetic(np.random.RandomState(0), steps, modulus)):
        value = x[0]
        for operator, number in zip(x[1::2], x[2::2], strict=True):
            value = [value + number, value - number, value * number][operator - modulus]
        assert y[-1] == value % modulus


@given(STEPS, st.booleans())
def test_a_repeated_key_asks_for_the_value_that_followed_it(steps, many_queries):
    for x, y in rows_of(algorithmic.associative_recall(np.random.RandomState(0), steps, 10, many_queries)):
        asked = np.flatnonzero(np.isfinite(y))
        assert len(asked) == (len(x) // 3 if many_queries else 1)
        assert all(x.count(x[step]) == 2 and x[x.index(x[step]) + 1] == 10 + y[step] for step in asked)


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("kind", ["parity", "modular", "recall"])
def test_the_test_sequences_are_longer_than_those_of_training(kind, per_step):
    data = {"type": "synthetic", "kind": kind, "rows": 300, "window": 9, "test_window": 21}
    model = [{"type": "embedding"}, {"type": "gru"}]
    config = rnnjax.Config.load({"data": data, "model": model, "task": {"per_step": per_step}})
    splits = prepare_data(config, None).splits
    assert [splits[name].arrays["x"].shape[1] for name in ("train", "val", "test")] == [9, 9, 21]


def prepared(per_step=False, model=("embedding", "gru"), **keys):
    layers = [{"type": name} for name in model]
    config = {"data": {"type": "synthetic", **keys}, "model": layers, "task": {"per_step": per_step}}
    return prepare_data(rnnjax.Config.load(config), None)


def test_the_ids_are_known_even_if_training_lacks_some():
    schema = prepared(per_step=True, kind="recall", symbols=500, rows=20, window=4).schema
    assert schema.vocab == 1000


def test_ids_without_an_embedding_get_a_note(caplog):
    prepared(model=["gru"], kind="modular", rows=50, window=5)
    assert "Begin the model with an embedding" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "modular", "window": 2}, "take 3 steps. Raise window"),
        ({"kind": "parity", "split": [0.5, 0.25, 0.25]}, "third share out of split"),
        ({"kind": "adding", "test_window": 9}, "Leave out test_window"),
        ({"kind": "series", "symbols": 9}, "Leave out symbols"),
        ({"kind": "recall", "symbols": 2, "window": 4}, "data.symbols: .* lower data.test_window"),
    ],
)
def test_keys_that_do_not_suit_the_kind_are_named(keys, message):
    with pytest.raises(rnnjax.ConfigError, match=message):
        prepared(**keys)


def test_booleans_are_token_ids():
    bits = np.random.default_rng(0).integers(0, 2, (20, 5))
    config = rnnjax.Config.load({"data": {"type": "arrays"}, "model": [{"type": "embedding"}, {"type": "gru"}]})
    as_integers, as_booleans = (prepare_data(config, {"x": x, "y": bits.sum(1)}) for x in (bits, bits.astype(bool)))
    np.testing.assert_array_equal(as_booleans.splits["train"].arrays["x"], as_integers.splits["train"].arrays["x"])


@pytest.mark.parametrize("kind", ["parity", "modular", "recall"])
def test_steps_without_an_answer_are_not_reported_as_gaps(kind):
    assert not prepared(per_step=True, kind=kind, rows=50, window=6).notes
