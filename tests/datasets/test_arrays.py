import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lopt.datasets import Dataset, from_arrays
from lopt.tasks import CharGRU
from tests.datasets.helpers import assert_same

X = np.arange(20.0).reshape(10, 2)


@given(st.integers(5, 200), st.floats(0, 0.3), st.floats(0, 0.3), st.integers(0, 2**32 - 1))
def test_splits_share_out_every_row_once_with_its_own_target(rows, valid, test, seed):
    data = from_arrays(np.arange(rows), -np.arange(rows) / 2, valid=valid, test=test, seed=seed)
    assert sorted(data.x.tolist()) == list(range(rows))
    np.testing.assert_array_equal(data.y, -np.asarray(data.x) / 2)
    for size, share in zip(data.sizes[1:], (valid, test), strict=True):
        assert abs(size - rows * share) <= 1 and (size > 0) == (share > 0)


def test_rows_sorted_by_label_are_shuffled_by_the_seed():
    x, y = np.arange(300), np.repeat([0, 1, 2], 100)
    data = from_arrays(x, y)
    for split in np.split(np.asarray(data.y), [240, 270]):
        assert set(split) == {0, 1, 2}
    assert_same(from_arrays(x, y), data)
    assert from_arrays(x, y, seed=1).x.tolist() != data.x.tolist()


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        ([10, -1, 2], {"kind": "classes"}, ("-1", "2", "10")),
        ([[1], [0], [1]], {}, ("0", "1")),
        ([True, False, True], {}, ("False", "True")),
        (["dog", "cat", "émeu"], {}, ("cat", "dog", "émeu")),
        (np.array(["dog", "cat", "dog"], object), {}, ("cat", "dog")),
        ([2.0, 0.5, 2.0], {"kind": "classes"}, ("0.5", "2")),
    ],
)
def test_classes_are_numbered_in_order_and_keep_their_names(labels, options, classes):
    data = from_arrays([0, 1, 2], labels, **options)
    assert data.classes == classes and data.y.dtype == jnp.int32
    for row, index in zip(data.x.tolist(), data.y.tolist(), strict=True):
        assert str(np.ravel(labels)[int(row)]).removesuffix(".0") == classes[index]


@pytest.mark.parametrize(
    ("y", "options", "shape"),
    [
        (np.ones(10), {}, (10,)),
        (np.ones((10, 3), int), {}, (10, 3)),
        (jnp.arange(10), {"kind": "values"}, (10,)),
        (np.arange(10), {"kind": "none"}, (10, 0)),
        (None, {}, (10, 0)),
    ],
)
def test_other_targets_are_real_values(y, options, shape):
    data = from_arrays(X, y, **options)
    assert (data.num_classes, data.y.shape, data.y.dtype) == (0, shape, jnp.float32)


def test_standardising_uses_the_training_split_alone():
    x = np.column_stack([np.arange(50.0) ** 2, np.full(50, 0.1)])
    raw, data = from_arrays(x, x[:, 0] + 1), from_arrays(x, x[:, 0] + 1, standardise=True)
    column = np.asarray(raw.x)[:, 0]
    expected = (column - column[:40].mean()) / column[:40].std()
    np.testing.assert_allclose(data.x, np.column_stack([expected, np.zeros(50)]), atol=1e-5)
    np.testing.assert_allclose(data.y, expected, atol=1e-5)


@pytest.mark.parametrize(
    "times",
    [1_700_000_000 + np.arange(50), 1.7e9 + np.arange(50) / 8, 17 * 10**17 + 2**20 * np.arange(50)],
)
def test_timestamps_are_standardised_before_they_are_rounded(times):
    x, steps = np.column_stack([times, np.full(50, times[7])]), np.arange(50)
    data = from_arrays(x, times, kind="values", standardise=True)
    order = np.asarray(from_arrays(steps).x)
    expected = (order - order[:40].mean()) / order[:40].std()
    np.testing.assert_allclose(data.x, np.column_stack([expected, np.zeros(50)]), atol=1e-5)
    np.testing.assert_allclose(data.y, expected, atol=1e-5)
    with pytest.raises(ValueError, match="Column 0 of `x` varies too little"):
        from_arrays(x)


@pytest.mark.filterwarnings("error")
def test_other_columns_are_rounded_first_so_that_stored_runs_know_their_data():
    noise = np.random.default_rng(0).normal(size=50)
    x = np.column_stack([noise, 1.7e9 + 1e7 * noise, 10**6 + np.arange(50), 0.3 + 1e-16 * noise])
    rounded = np.asarray(from_arrays(x).x)
    mean, deviation = rounded[:40].mean(0, float), [*rounded[:40, :3].std(0, float), 1]
    expected = ((rounded - mean) / deviation).astype(np.float32)
    np.testing.assert_array_equal(from_arrays(x, standardise=True).x, expected)


TOKENS = np.random.default_rng(0).choice(np.array([5, 700, 42, 50000], np.uint16), 200)
WINDOWS = np.lib.stride_tricks.sliding_window_view(TOKENS, 5)


@pytest.mark.parametrize(("x", "y"), [(TOKENS[:-1], TOKENS[1:]), (WINDOWS[:, :-1], WINDOWS[:, -1])])
def test_token_ids_are_refused_unless_they_are_called_classes(x, y):
    with pytest.raises(ValueError, match="token ids"):
        from_arrays(x, y)
    assert from_arrays(x, y, kind="classes").classes == ("5", "42", "700", "50000")


def test_token_ids_keep_their_order_in_a_data_set_made_as_advised():
    x, y = jnp.asarray(TOKENS[:-1]), jnp.asarray(TOKENS[1:])
    data = Dataset(x, y, (199, 0, 0), tuple(map(str, range(50001))))
    inputs, targets = CharGRU(data, length=6).batch(jr.key(0), "train")
    np.testing.assert_array_equal(inputs[:, 1:], targets[:, :-1])


def test_double_precision_is_kept_when_it_is_on(x64):
    assert from_arrays(np.full(5, 1 + 1e-12)).x.tolist() == [1 + 1e-12] * 5


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, np.ones(9), {}, "`x` has 10 rows, but `y` has 9"),
        (np.where(X == 7, np.nan, X), None, {}, r"`x\[3, 1\]` is nan"),
        (X, [0] * 9 + [1e300], {}, r"`y\[9\]` is 1e\+300, which is not a finite float32"),
        (X, [0] * 9 + [np.nan], {"kind": "classes"}, r"`y\[9\]` is nan"),
        (X, ["a"] * 9 + [None], {}, r"`y\[9\]` is None"),
        (X, ["a"] * 9 + [""], {}, r"`y\[9\]` is an empty label"),
        (X, X, {"kind": "classes"}, "one label per row"),
        (X, None, {"kind": "values"}, "needs targets"),
        (X.astype(str), None, {}, "must hold real numbers"),
        (X * 1j, None, {}, "must hold real numbers"),
        (np.ma.masked_equal(X, 3), None, {}, "masked"),
        ([[1, 2], [3]], None, {}, "differ in length"),
        ([], None, {}, "a row for each example"),
        (X[:2], None, {}, "Too few examples"),
        (X, None, {"valid": 0.5, "test": 0.5}, "less than 1"),
        (X, None, {"valid": float("nan")}, "less than 1"),
        (X, None, {"seed": -1}, "`seed`"),
    ],
)
def test_bad_arrays_are_refused(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        from_arrays(x, y, **options)


def test_what_cannot_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr("lopt.datasets.file_contents.host_memory", lambda: 2**30)
    with pytest.raises(
        ValueError, match=r"would take 8\.0 GiB of memory, and this machine has 1\.0 GiB"
    ):
        from_arrays(np.broadcast_to(np.uint8(0), (2**20, 2**10)))
