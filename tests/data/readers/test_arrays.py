import h5py
import hypothesis
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.io
from helpers import sequences
from hypothesis import strategies as st

from rnnjax import DataError
from rnnjax._src.data.arrays import ArraysSpec
from rnnjax._src.data.readers.arrays import read_arrays
from rnnjax._src.data.schema import TargetLayout, TargetSpec

REGRESSION = TargetSpec(layout=TargetLayout.NUMBERS)
PER_STEP = TargetSpec(layout=TargetLayout.NUMBERS, per_step=True)
X, Y = sequences().values()
LENGTHS = 2 + np.arange(40) % 5
RAGGED = [x[:length] for x, length in zip(X, LENGTHS, strict=True)]
PADDED = X * (np.arange(6) < LENGTHS[:, None])[..., None]
LABELS = ["up", "déjà vu"] * 20


def prepare(source, target_spec=REGRESSION, **keys):
    return ArraysSpec(type="arrays", **keys).prepare(target_spec, source)


def assert_read(source, x=X, y=Y, lengths=None):
    data = read_arrays(source)
    for found, expected in ((data.x, x), (data.y, y), (data.lengths, lengths)):
        np.testing.assert_array_equal(found, expected)


def objects(items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


class Examples:
    def __len__(self):
        return len(RAGGED)

    def __getitem__(self, index):
        return RAGGED[index], Y[index]


@hypothesis.given(
    st.lists(st.integers(1, 6), min_size=2, max_size=8).filter(lambda lengths: len(set(lengths)) > 1),
    st.sampled_from([list, tuple, objects, pd.Series, lambda rows: [row.tolist() for row in rows]]),
)
def test_unequal_sequences_are_encoded_as_padded_ones_are(lengths, container):
    x = X[: len(lengths), : max(lengths)].astype(float)
    rows = [row[:length] for row, length in zip(x, lengths, strict=True)]
    found = prepare({"x": container(rows), "y": container([row[:, 0] for row in rows])}, PER_STEP, split=[1.0])
    expected = prepare((x, x[..., 0], lengths), PER_STEP, split=[1.0])
    assert found.schema == expected.schema
    np.testing.assert_equal(found.splits["train"].arrays, expected.splits["train"].arrays)


@pytest.mark.parametrize("source", [(RAGGED, Y), [RAGGED, list(Y)], (PADDED, Y, LENGTHS), Examples()])
def test_a_pair_a_triple_and_a_map_style_dataset_are_x_and_y(source):
    assert_read(source, PADDED, Y, LENGTHS)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("container", [list, tuple])
def test_a_few_sequences_to_predict_for_are_not_taken_for_x_and_y(container, count):
    spec = ArraysSpec(type="arrays")
    schema = prepare((X, Y)).schema
    assert len(spec.query(schema, REGRESSION, container(RAGGED[:count]), ["y"]).examples) == count
    assert len(spec.query(schema, REGRESSION, container([RAGGED, Y]), ["y"]).examples) == 40


@pytest.mark.parametrize(
    "source, target_spec, words",
    [
        ((RAGGED, [x[:, 0] for x in RAGGED]), REGRESSION, "per_step: true"),
        ((RAGGED, [x[1:, 0] for x in RAGGED]), PER_STEP, r"y\[0\] has 1 steps, but x\[0\] has 2"),
        (([x.T for x in RAGGED], Y), REGRESSION, r"x\[1\] is \[3, 3\] and the first is \[3, 2\]"),
        ((RAGGED, Y, np.full(40, 6)), REGRESSION, "lengths does not fit"),
        ({"signal": X, "y": Y}, REGRESSION, "data.x"),
    ],
)
def test_sequences_that_do_not_fit_are_named(source, target_spec, words):
    with pytest.raises(DataError, match=words):
        prepare(source, target_spec)


def test_bfloat16_is_read_and_streamed_as_float32():
    x = jnp.asarray(X, jnp.bfloat16)
    assert_read((x, Y), np.asarray(x, np.float32))
    schema = prepare((X, Y), scale=False).schema
    np.testing.assert_array_equal(ArraysSpec(type="arrays").steps(schema, x).x, np.asarray(x, np.float32))


@pytest.mark.slow
@pytest.mark.peer
def test_tensors_are_read_with_gradients_in_bfloat16_and_from_datasets():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    y = torch.tensor(Y)
    assert_read((x, y))
    assert_read((x.bfloat16(), y), x.bfloat16().float().detach().numpy())
    assert_read(([torch.tensor(row, requires_grad=True) for row in RAGGED], list(y)), PADDED, Y, LENGTHS)
    dataset = torch.utils.data.TensorDataset(x, y)
    assert_read(torch.utils.data.Subset(dataset, [3, 1]), X[[3, 1]], Y[[3, 1]])
    assert_read(torch.utils.data.TensorDataset(x), X, None)
    assert prepare(torch.utils.data.DataLoader(dataset, batch_size=8)).live.batch == 8


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_matlab_hdf5(path, arrays):
    """Writes version 7.3: HDF5 after a header, with reversed axes, references for cells and UTF-16 for text."""

    def write(file, name, value):
        if isinstance(value, list):
            cells = [write(file, f"#refs#/{name}{number}", cell).ref for number, cell in enumerate(value)]
            stored, kind = np.array([cells], h5py.ref_dtype), b"cell"
        elif isinstance(value, str):
            stored, kind = np.frombuffer(value.encode("utf-16-le"), np.uint16)[:, None], b"char"
        else:
            stored, kind = np.atleast_2d(value).T, b"single"
        dataset = file.create_dataset(name, data=stored)
        dataset.attrs["MATLAB_class"] = np.bytes_(kind)
        return dataset

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in arrays.items():
            write(file, name, value)


def save_matlab(path, arrays):
    scipy.io.savemat(
        path, {name: objects(value) if isinstance(value, list) else value for name, value in arrays.items()}
    )


SAVERS = [
    ("a.npz", lambda path, arrays: np.savez(path, **arrays)),
    ("a.h5", save_hdf5),
    ("a.jld2", save_hdf5),
    ("a.mat", save_matlab),
    ("a.mat", save_matlab_hdf5),
]


@hypothesis.given(st.sampled_from(SAVERS), st.tuples(st.integers(2, 4), st.integers(1, 4), st.integers(1, 3)))
def test_every_format_gives_back_the_axes_whatever_their_sizes(tmp_path_factory, saver, shape):
    name, save = saver
    path = tmp_path_factory.mktemp("arrays") / name
    x = X[: shape[0], : shape[1], : shape[2]]
    save(path, {"X": x, "labels": Y[: len(x)]})
    assert_read(path, x, Y[: len(x)])


@pytest.mark.parametrize("name, save", SAVERS[2:])
def test_julia_and_matlab_may_have_the_sequences_on_either_end(tmp_path, name, save):
    save(tmp_path / name, {"x": X.T, "y": Y[None]})
    assert_read(tmp_path / name)


@pytest.mark.parametrize("vector_shape", [(1, -1), (-1, 1)])
def test_every_matlab_vector_may_be_a_row_or_a_column(tmp_path, vector_shape):
    vectors = {name: LENGTHS.reshape(vector_shape) for name in ("lengths", "y_lengths", "w")}
    save_matlab(tmp_path / "a.mat", {"x": X, "y": np.ones((40, 6)), **vectors})
    data = ArraysSpec(type="arrays", sample_weight="w").read_transcribed(tmp_path / "a.mat")
    for vector in (data.lengths, data.y_lengths, data.weights):
        assert vector.tolist() == LENGTHS.tolist()


def test_the_weights_of_steps_are_turned_with_the_sequences(tmp_path):
    weights = np.abs(X[..., 0])
    save_matlab(tmp_path / "a.mat", {"x": X.T, "y": X[..., 1].T, "w": weights.T})
    np.testing.assert_array_equal(read_arrays(tmp_path / "a.mat", {"weights": "w"}).weights, weights)


@pytest.mark.parametrize("save", [save_matlab, save_matlab_hdf5])
@pytest.mark.parametrize("turned", [False, True])
def test_matlab_cells_are_sequences_along_the_axis_that_varies(tmp_path, save, turned):
    save(tmp_path / "a.mat", {"XTrain": [x.T if turned else x for x in RAGGED], "YTrain": LABELS})
    assert_read(tmp_path / "a.mat", PADDED, LABELS, LENGTHS)


def test_a_julia_vector_of_matrices_is_read_time_first(tmp_path):
    with h5py.File(tmp_path / "a.jld2", "w") as file:
        cells = [file.create_dataset(f"_refs/{number}", data=x).ref for number, x in enumerate(RAGGED)]
        file.update(x=np.array(cells, h5py.ref_dtype), y=LABELS)
    assert_read(tmp_path / "a.jld2", PADDED, LABELS, LENGTHS)


@pytest.mark.parametrize("pattern", ["{role}_{split}", "{split}/{role}", "ecg_{split}_{role}"])
def test_a_file_with_splits_trains_on_one_and_is_scored_on_another(tmp_path, pattern):
    rows = {"train": slice(20), "valid": slice(20, 25), "test": slice(25, 40)}
    arrays = {
        pattern.format(role=role, split=split): array[rows[split]]
        for role, array in {"X": X, "y": Y}.items()
        for split in rows
    }
    save_hdf5(tmp_path / "a.h5", arrays)
    assert {split: len(part) for split, part in prepare(tmp_path / "a.h5").splits.items()} == {
        "train": 20,
        "val": 5,
        "test": 15,
    }
    assert_read(tmp_path / "a.h5", X[25:], Y[25:])


def test_a_dict_with_splits_trains_on_the_training_one():
    dataset = prepare({"x_test": X[30:], "y_test": Y[30:], "x_train": X[:30], "y_train": Y[:30]}, split=[1.0])
    assert {split: len(part) for split, part in dataset.splits.items()} == {"train": 30, "test": 10}


def test_an_npy_file_is_read_with_its_partner_and_no_other(tmp_path):
    for name, array in {"X_train": X, "y_train": Y, "X_test": X[:5], "y_test": Y[:5], "other_y_train": -Y}.items():
        np.save(tmp_path / name, array)
    assert_read(tmp_path / "X_train.npy")
    assert_read(tmp_path / "X_test.npy", X[:5], Y[:5])
    assert len(prepare(tmp_path).splits["test"]) == 5


def test_the_config_names_arrays_that_cannot_be_guessed(tmp_path):
    save_hdf5(tmp_path / "a.h5", {"ecg/signal": X, "age": Y, "y": -Y})
    assert prepare(tmp_path / "a.h5", x="ecg/signal", y="age").fingerprint == prepare((X, Y)).fingerprint


def test_next_step_makes_each_step_the_target_of_the_one_before():
    found = prepare({"x": RAGGED}, PER_STEP, next_step=True).splits["train"].arrays
    expected = prepare(([x[:-1] for x in RAGGED], [x[1:] for x in RAGGED]), PER_STEP).splits["train"].arrays
    np.testing.assert_equal(found, expected)


@hypothesis.given(st.sampled_from(SAVERS), st.floats(0, 0.9))
def test_a_file_that_is_cut_short_is_refused_with_a_data_error(tmp_path_factory, saver, share):
    name, save = saver
    path = tmp_path_factory.mktemp("arrays") / name
    save(path, {"x": X, "y": Y})
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=name):
        prepare(path)


def test_a_small_file_that_declares_a_huge_array_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**5, 10**5, 10), chunks=(10, 10, 10), dtype="f")
    with pytest.raises(DataError, match="the limit"):
        prepare(tmp_path / "a.h5")


@pytest.mark.parametrize("dtype, classes", [(str, ["a", "b"]), (object, ["a", "b", "nan"])])
def test_nan_in_an_array_of_strings_is_no_class(dtype, classes):
    labels = np.array(["a", "b", np.nan, "a"] * 10).astype(dtype)
    assert prepare((X, labels), TargetSpec(layout=TargetLayout.LABELS)).schema.classes == classes


def test_a_run_that_goes_on_keeps_the_scales_that_it_stored():
    stored = prepare((X + 1, Y)).schema
    assert prepare((X, Y), REGRESSION.model_copy(update={"trained": stored})).schema == stored
