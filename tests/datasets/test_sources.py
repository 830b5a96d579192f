"""Sources with a length and an index: every kind gives the rows that it holds, or says why not."""

import pickle

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lopt
from lopt.datasets import from_source, host_rows

X = np.arange(300.0).reshape(100, 3)
Y = np.repeat([0, 1, 3, 4], 25)


class Rows:
    """A source that makes each row as it is asked for."""

    def __init__(self, make, length=100):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int and 0 <= index < self.length
        return self.make(index)


class InBatches(Rows):
    """As PyTorch's and Hugging Face's data sets, which can fetch many rows at once."""

    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


def mapped(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    return from_source(str(tmp_path / "x.npy"), target_file=tmp_path / "y.npy")


def table(tmp_path):
    np.column_stack([X, Y]).tofile(tmp_path / "table.bin")
    whole = np.memmap(tmp_path / "table.bin", float, "r").reshape(100, 4)
    data = from_source(whole[:, :-1], target=whole[:, -1], num_classes=5)
    return pickle.loads(pickle.dumps(data))


KINDS = {
    "arrays": lambda _: from_source(X, target=Y),
    "JAX arrays": lambda _: from_source(jnp.asarray(X), target=Y.tolist()),
    "npy files": mapped,
    "slices of a memmap, pickled": table,
    "records": lambda _: from_source(
        np.array([*zip(X, Y, strict=True)], [("x", "3>f8"), ("y", int)])
    ),
    "tuples": lambda _: from_source(Rows(lambda i: (X[i], int(Y[i])))),
    "mappings": lambda _: from_source(InBatches(lambda i: {"Label": Y[i], "x": X[i].tolist()})),
    "single numbers": lambda _: from_source(
        Rows(lambda i: {"id": f"#{i}", "a": 3 * i, "b": X[i, 1], "c": X[i, 2], "kind": Y[i]}),
        inputs=["a", "b", "c"],
        target="kind",
    ),
}


def whole(data):
    parts = [data.split(name) for name in ("train", "valid", "test")]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_source_gives_each_row_once_with_its_own_label(kind, tmp_path):
    data = KINDS[kind](tmp_path)
    assert (data.sizes, data.input_shape, data.num_classes) == ((80, 10, 10), (3,), 5)
    x, y = whole(data)
    order = np.argsort(x[:, 0])
    assert (x.dtype, y.dtype) == (np.float32, np.int32)
    assert (x[order].tolist(), y[order].tolist()) == (X.tolist(), Y.tolist())
    # The source is sorted by label, and yet each split has them all.
    assert set(y[80:90]) == set(y[90:]) == {0, 1, 3, 4}
    batch, labels = data.sample(jr.key(0), 50, "test")
    assert set(np.asarray(batch)[:, 0]) <= set(x[90:, 0])
    assert labels.tolist() == Y[np.asarray(batch, int)[:, 0] // 3].tolist()


@given(st.integers(3, 3000))
def test_the_splits_share_no_row_at_any_length(length):
    reader = from_source(np.arange(length)).y.reader
    assert sorted(reader.read(0, np.arange(length))[0]) == list(range(length))


def test_more_rows_than_an_int64_could_multiply_are_still_spread_evenly():
    data = from_source(Rows(lambda index: np.float32(index / 10**15), 10**15))
    quartiles = np.quantile(data.sample(jr.key(0), 2000, "valid")[0], [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, [0.25, 0.5, 0.75], atol=0.04)


def test_without_shuffling_the_splits_are_stretches_and_passages_are_consecutive():
    data = from_source(X, shuffle=False)
    np.testing.assert_array_equal(whole(data)[0], X)
    x, y = data.sample(jr.key(0), 4, "valid", length=5)
    assert np.all(np.diff(x, axis=1) == 3) and y.shape == (4, 5, 0)


def test_several_arrays_stay_apart_and_padded_labels_keep_their_values():
    rows = Rows(lambda i: {"ids": [i, 0], "mask": [True, False], "labels": [i + 1, -100]})
    data = from_source(rows)
    x, y = data.sample(jr.key(0), 6)
    assert data.classes == () and x["mask"].dtype == bool
    assert y.tolist() == [[i + 1, -100] for i in x["ids"][:, 0].tolist()]
    with pytest.raises(ValueError, match=r"several inputs, \['ids', 'mask'\]"):
        lopt.tasks.RegressionMLP(data)


def odd_at_70(row, kind=Rows):
    def make(index):
        if index == 70 and isinstance(row, Exception):
            raise row
        return row if index == 70 else {"x": [1, 2], "y": 1}

    return kind(make, 5000)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            odd_at_70({"x": [1, 2, 3], "y": 1}),
            r"'x' of row 70 .* shape \(3,\), but in row 0 .*\(2,\)",
        ),
        (odd_at_70({"x": [1, [2]], "y": 1}), "'x' of row 70 .* is not an array"),
        (odd_at_70({"x": [1, 2], "y": None}), "'y' of row 70 .* is missing"),
        (odd_at_70({"x": [1, 2], "y": 2}), "row 70 .* holds 2, which is not a label from 0 to 1"),
        (odd_at_70({"x": [1, 2], "y": -1}), "holds -1, which is not a label"),
        (odd_at_70({"x": [1, 2.5], "y": 1}), "holds 2.5, which is not an integer"),
        (odd_at_70({"x": [1, 2**40], "y": 1}), "not an integer that fits int32"),
        (odd_at_70({"x": ["a", "b"], "y": 1}), "'x' of row 70 .* not numbers"),
        (odd_at_70(OSError("gone")), r"row 70 of `source` \(Rows\) raised OSError: gone"),
        (odd_at_70(KeyError("k"), InBatches), "row 70 .* raised KeyError"),
        (
            Rows(lambda i: (np.nan if i == 70 else 0.5, 1)),
            "row 70 .* holds nan, which is not a fin",
        ),
    ],
)
def test_a_row_that_is_unlike_the_first_is_refused_by_its_index(source, message):
    data = from_source(source, num_classes=2, valid=0, test=0)
    with pytest.raises(ValueError, match=message):
        data.split("train")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: from_source(iter(X)), "must have a finite length and an index"),
        (lambda: from_source({"train": X}), r"with the keys \['train'\]"),
        (lambda: from_source([]), "has no rows"),
        (lambda: from_source(X, target=Y[1:]), "has 100 rows, but `target` 99"),
        (lambda: from_source(X, target=2), r"pass slices of it"),
        (lambda: from_source(Rows(lambda i: {"x": 1, "kind": 1}), target="kidn"), "mean 'kind'"),
        (lambda: from_source(Rows(lambda i: {"x": 1, "y": 1, "label": 1})), "could be the target"),
        (lambda: from_source(Rows(lambda i: {"text": "hi", "y": 1})), "not numbers. Choose `inp"),
        (lambda: from_source(X, target=Y.astype(str)), "Number the classes from 0"),
        (lambda: from_source(Rows(lambda i: (X[0], 1), 10**6)), "Pass `num_classes`"),
        (lambda: from_source(Rows(lambda i: np.random.rand(3))), "two different rows"),
        (lambda: from_source(Rows(lambda i: jnp.ones(3))), "is a JAX array"),
        (lambda: lopt.tasks.Autoencoder(from_source(X)), r"needs inputs in \[0, 1\]"),
    ],
)
def test_a_source_that_cannot_be_used_is_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: Rows(x.__getitem__)], ids=["array", "rows"]
)
def test_the_fingerprint_follows_the_rows_and_their_order(wrap):
    changed = np.where(X == 151, 0, X)
    datasets = [from_source(wrap(x)) for x in (X, X.copy(), changed, X[::-1])]
    datasets.append(from_source(wrap(X), shuffle=False))
    first, copy, *others = (data.y.reader.fingerprint() for data in datasets)
    assert first == copy and len({first, *others}) == 4


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[3:, :-1], np.s_[:, -1], np.s_[::-2, ::-3], np.s_[5:, None, 1:]]
)
def test_any_view_of_a_large_file_is_read_as_numpy_indexes_it(tmp_path, monkeypatch, order, view):
    monkeypatch.setattr(host_rows, "SMALL_BYTES", 64)
    table = np.arange(40 * 7, dtype=">f4").reshape(40, 7)
    np.save(file := tmp_path / "table.npy", np.asarray(table, order=order))
    rows, starts = host_rows.HostArray(np.load(file, "r")[view], ""), np.array([[0, 9], [17, 2]])
    np.testing.assert_array_equal(rows.take(starts), table[view][starts], strict=True)
    runs = table[view][starts[..., None] + np.arange(3)]
    np.testing.assert_array_equal(rows.take_runs(starts, 3), runs, strict=True)
