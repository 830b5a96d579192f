"""Turns arrays into a data set: checks, labels, shuffles, splits and standardises them.

Every table and array that a user gives ends up in `from_arrays`, so these rules are the same for
all formats. The work is done in NumPy, and only the result goes to the device.
"""

import warnings
from numbers import Real
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from lopt._internal.checks import check_choice, check_count
from lopt.datasets.dataset import Dataset
from lopt.datasets.file_contents import check_memory

TargetKind = Literal["auto", "classes", "values", "none"]


def from_arrays(
    x: Any,
    y: Any = None,
    *,
    kind: TargetKind = "auto",
    valid: float | int = 0.1,
    test: float | int = 0.1,
    seed: int = 0,
    standardise: bool = False,
) -> Dataset:
    """Makes a data set from arrays or nested lists, shuffled and then split.

    ```python
    data = lopt.datasets.from_arrays(x, y, valid=0.2, test=0, standardise=True)
    ```

    **Arguments:**

    - `x`: The inputs, one per row. They become floating-point numbers.
    - `y`: The targets, one per row, or `None`.
    - `kind`: `"classes"` numbers the distinct targets from 0, in sorted order; `"values"` keeps
        them as real numbers; `"none"` leaves them out. `"auto"` takes one column of integers,
        booleans or strings as classes, and anything else as values. It refuses token ids.
    - `valid`, `test`: The share of the rows in each of those splits. The rest are for training.
    - `seed`: Decides which rows go to which split.
    - `standardise`: Whether to give each input column, and real targets, mean 0 and variance 1
        over the training split. Images are standardised as a whole, not pixel by pixel.

    **Returns:**

    A `Dataset`.
    """
    check_options(kind, valid, test, seed)
    x = _as_array("x", x)
    sizes = split_sizes(len(x), valid, test)
    x = _as_floats("x", x, standardise)
    y, classes = _as_targets(y, x, kind, standardise)
    # Unlike `default_rng`, `RandomState` promises the same stream in every version of NumPy.
    order = np.random.RandomState(seed).permutation(len(x))
    x, y = x[order], y[order]
    if standardise:
        x = _standardise(x, sizes[0])
        y = y if classes or not y.size else _standardise(y, sizes[0])
    # `jnp.asarray` would compile a program for each shape.
    return Dataset(jax.device_put(x), jax.device_put(y), sizes, classes)


def check_options(kind: str, valid: float | int, test: float | int, seed: int) -> None:
    """Refuses bad options of `from_arrays`, which `from_file` does before it reads anything."""
    check_choice("kind", kind, get_args(TargetKind))
    check_shares(valid, test)
    check_count("seed", seed, minimum=0)
    if seed >= 2**32:
        raise ValueError(f"`seed` must be below 2**32, got {seed}.")


def check_shares(valid: float | int, test: float | int) -> None:
    """Refuses shares of the rows that are negative, or that leave none for training."""
    shares = (valid, test)
    if not all(isinstance(share, Real) and share >= 0 for share in shares) or valid + test >= 1:
        raise ValueError(
            f"`valid` and `test` must be shares that add up to less than 1, got {valid!r} and "
            f"{test!r}."
        )


def split_sizes(rows: int, valid: float | int, test: float | int) -> tuple[int, int, int]:
    """The rows in each split. A share above zero gets at least one."""
    num_valid, num_test = (max(1, round(rows * share)) if share else 0 for share in (valid, test))
    if rows <= num_valid + num_test:
        raise ValueError(
            f"Too few examples: of {rows}, `valid={valid}` and `test={test}` leave none to train "
            "on."
        )
    return rows - num_valid - num_test, num_valid, num_test


def look_like_classes(values: np.ndarray) -> bool:
    """Whether a table's column, which has no type of its own, holds the numbers of classes.

    It does if it has two whole numbers, or counts up without a gap from 0 or 1, with repeats.
    """
    distinct = np.unique(values).astype(float)
    if len(distinct) == len(values) or not np.all(distinct == np.round(distinct)):
        return False
    return len(distinct) == 2 or bool(distinct[0] in (0, 1) and np.all(np.diff(distinct) == 1))


def _as_array(name: str, value: Any) -> np.ndarray:
    """A NumPy array of numbers or of text, with at least one row. `name` is the argument's."""
    if np.ma.is_masked(value):
        raise ValueError(f"`{name}` has masked entries. Fill them in, or leave their rows out.")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"The rows of `{name}` differ in length.") from None
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`{name}` must have a row for each example, got shape {array.shape}.")
    if array.dtype != object:
        return array
    # A data frame's column of text, or its columns of mixed types, arrive as Python objects.
    wanted = str if isinstance(array.flat[0], str) else (Real, np.bool_)
    for index, item in np.ndenumerate(array):
        if not isinstance(item, wanted):
            raise ValueError(
                f"`{name}{list(index)}` is {item!r}. Entries must be all numbers or all text."
            )
    return array.astype(str if wanted is str else float)


def _as_floats(name: str, array: np.ndarray, standardise: bool) -> np.ndarray:
    """Rounds to JAX's floats. If `standardise`, a column that this would blur is centred first."""
    if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
        raise ValueError(f"`{name}` must hold real numbers, got {array.dtype}.")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
    check_memory(array.size * dtype.itemsize, "Use fewer examples, or `from_source`.")
    with np.errstate(over="ignore", invalid="ignore"):
        floats = array.astype(dtype, copy=False)
    if not (finite := np.isfinite(floats)).all():
        index = [int(i) for i in np.unravel_index(finite.argmin(), finite.shape)]
        raise ValueError(f"`{name}{index}` is {array[*index]}, which is not a finite {dtype}.")
    axis = 0 if array.ndim == 2 else None
    low, high = (np.asarray(end, float) for end in (array.min(axis), array.max(axis)))
    # Rounding blurs a column whose range has few floats in it, unless that range is itself noise.
    num_floats = (high - low) / np.spacing(np.maximum(-low, high).astype(dtype))
    blurred = (num_floats > 1e-7) & (num_floats < 2000)
    if not blurred.any() or not (blurred := blurred & (array != floats).any(axis)).any():
        return floats
    if not standardise:
        warnings.warn(
            f"Column {blurred.argmax()} of `{name}` varies too little for a {dtype}, as timestamps "
            "do. Subtract its mean, or pass `standardise=True`.",
            stacklevel=3,
        )
        return floats
    return np.where(blurred, (array - low).astype(dtype), floats)


def _as_targets(
    y: Any, x: np.ndarray, kind: TargetKind, standardise: bool
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The targets as they are stored, and the names of their classes if they have any."""
    rows = len(x)
    if y is None and kind in ("classes", "values"):
        raise ValueError(f"`kind={kind!r}` needs targets, but there are none.")
    if y is None or kind == "none":
        return np.zeros((rows, 0), np.float32), ()
    y = _as_array("y", y)
    if len(y) != rows:
        raise ValueError(f"`x` has {rows} rows, but `y` has {len(y)}.")
    one_column = y.size == rows
    if kind == "values" or (kind == "auto" and not (one_column and y.dtype.kind in "biuSUT")):
        return _as_floats("y", y, standardise), ()
    if not one_column:
        raise ValueError(f"Classes need one label per row, but `y` has shape {y.shape}.")
    if y.dtype.kind not in "biuSUT":
        _as_floats("y", y, standardise=True)
    labels, indices = np.unique(y.ravel(), return_inverse=True)
    names = tuple(_class_name(label) for label in labels.tolist())
    if "" in names:
        raise ValueError(f"`y[{np.argmax(indices == names.index(''))}]` is an empty label.")
    if kind == "auto" and y.dtype.kind in "iu":
        _check_not_tokens(x, y.ravel(), labels)
    return indices.astype(np.int32), names


def _check_not_tokens(x: np.ndarray, y: np.ndarray, labels: np.ndarray) -> None:
    """Refuses integer targets that are surely token ids, and warns of those that may be.

    Numbering them as classes from 0 would part them from the same ids in `x`. The signs are that
    `x` and `y` share most values, and that the ids have gaps or each target ends the next input.
    """
    if len(labels) < 3 or labels[0] < 0 or labels[-1] == len(labels) - 1:
        return
    has_gaps, ids = labels[-1] - labels[0] >= len(labels), x.flat[: 2**20]
    follows = x.ndim < 3 and np.array_equal(x.reshape(len(x), -1)[1:, -1], y[:-1])
    if (follows or has_gaps) and np.isin(ids, labels).mean() > 0.5 and np.isin(y, ids).mean() > 0.5:
        message = (
            "`y` seems to hold token ids, which would be renumbered as classes and no longer match "
            "those in `x`. To keep the ids and their order, use `from_tokens`, or `from_source` "
            'for pairs of inputs and targets. If they are class labels, pass `kind="classes"`.'
        )
        if follows and has_gaps:
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)


def _class_name(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _standardise(array: np.ndarray, num_train: int) -> np.ndarray:
    """Scales by the first `num_train` rows: by column for a matrix, and otherwise as a whole."""
    train, axis = array[:num_train], 0 if array.ndim == 2 else None
    mean, deviation = train.mean(axis, np.float64), train.std(axis, np.float64)
    deviation = np.where(train.min(axis) == train.max(axis), 1, deviation)
    return ((array - mean) / deviation).astype(array.dtype)
