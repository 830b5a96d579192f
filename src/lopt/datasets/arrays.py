"""Turns arrays into a data set: checks, labels, shuffles, splits and standardises them.

Every table and array that a user gives ends up in `from_arrays`, so these rules are the same for
all formats. The work is done in NumPy, and only the result goes to the device.
"""

from numbers import Real
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from lopt._internal.checks import check_choice, check_count
from lopt.datasets.dataset import Dataset
from lopt.datasets.file_contents import check_memory

TargetKind = Literal["auto", "classes", "values", "none", "guess"]


def from_arrays(
    x: Any,
    y: Any = None,
    *,
    kind: TargetKind = "auto",
    valid: float | int = 0.1,
    test: float | int = 0.1,
    shuffle: bool = True,
    seed: int = 0,
    standardise: bool = False,
) -> Dataset:
    """Makes a data set from arrays or nested lists, shuffled and then split.

    ```python
    data = lopt.datasets.from_arrays(x, y, valid=0.2, test=0, standardise=True)
    ```

    Pixels are not scaled, and images need their channels first. NaN, infinity and masked entries
    are refused. Inputs and real targets become float32, unless JAX's 64-bit mode is on. A column
    that would lose its differences that way, such as a day of timestamps, is refused unless
    `standardise` is true.

    **Arguments:**

    - `x`: The inputs, one per row. They become floating-point numbers.
    - `y`: The targets, one per row, or `None`.
    - `kind`: `"classes"` numbers the distinct targets from 0, in sorted order; `"values"` keeps
        them as real numbers; `"none"` leaves them out. `"auto"` never changes a number. It takes
        text, and integers that count from 0 without a gap, as classes, and floats as values. For
        other integers it asks you to choose, whereas `"guess"` takes them as classes.
    - `valid`, `test`: The share of the rows in each of those splits. The rest are for training.
    - `shuffle`: With `False`, the rows keep their order and the splits are consecutive stretches,
        as a time series needs.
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
    y, classes = _as_targets(y, len(x), kind, standardise)
    # Unlike `default_rng`, `RandomState` promises the same stream in every version of NumPy.
    order = np.random.RandomState(seed).permutation(len(x)) if shuffle else np.arange(len(x))
    x, y = x[order], y[order]
    if standardise:
        x = _standardise(x, sizes[0])
        if y.size and not classes:
            y = _standardise(y, sizes[0])
    # `jnp.asarray` would compile a program for each shape.
    return Dataset(jax.device_put(x), jax.device_put(y), sizes, classes, is_shuffled=shuffle)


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
    """Whether a table's column, which has no type of its own, may hold the numbers of classes.

    It may if it has two whole numbers, or counts up without a gap from 0 or 1, with repeats.
    """
    distinct = np.unique(values).astype(float)
    if len(distinct) == len(values) or not np.all(distinct == np.round(distinct)):
        return False
    if len(distinct) == 2:
        return True
    return bool(distinct[0] in (0, 1) and np.all(np.diff(distinct) == 1))


def has_masked_entries(value: Any) -> bool:
    """Whether an array, or any in a list of them, hides entries that `np.asarray` would show."""
    return any(map(np.ma.is_masked, value if isinstance(value, list | tuple) else [value]))


def loses_precision(array: np.ndarray, dtype: np.dtype) -> np.ndarray | np.bool_:
    """Whether rounding to `dtype` would lose the differences between an array's values.

    A matrix gets a flag for each column, and any other array a single flag. A flag is set if
    rounding changes some value, and the range of the values holds fewer than 2,000 floats. A range
    far below the spacing of the floats is taken for noise, and does not count. For whole numbers
    the interquartile range is tested too, which catches timestamps that use 0 for "never".
    """
    axis = 0 if array.ndim == 2 else None

    def holds_few_floats(low: Any, high: Any) -> np.ndarray | np.bool_:
        low, high = np.asarray(low, float), np.asarray(high, float)
        num_floats = (high - low) / np.spacing(np.maximum(-low, high).astype(dtype))
        return (num_floats > 1e-7) & (num_floats < 2000)

    low, high = array.min(axis), array.max(axis)
    is_lossy = holds_few_floats(low, high)
    if max(-float(np.min(low)), float(np.max(high))) > 1 / np.finfo(dtype).eps:
        sample = array[:: 1 + len(array) // 10_000].astype(float)
        is_whole = np.all(sample == np.round(sample), axis)
        is_lossy |= is_whole & holds_few_floats(*np.quantile(sample, [0.25, 0.75], axis))
    if not is_lossy.any():
        return is_lossy
    is_changed = (array != array.astype(dtype)).any(axis)
    return is_lossy & is_changed


def _as_array(name: str, value: Any) -> np.ndarray:
    """A NumPy array of numbers or of text, with at least one row. `name` is the argument's."""
    try:
        array = np.asanyarray(value)
    except ValueError:
        raise ValueError(f"The rows of `{name}` differ in length.") from None
    if has_masked_entries(value) or has_masked_entries(array):
        raise ValueError(f"`{name}` has masked entries. Fill them in, or leave their rows out.")
    array = np.asarray(array)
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
    """Casts an array to JAX's floats, and refuses any value that is then not finite.

    A column that would lose its differences is refused too, unless the caller will `standardise`
    it. In that case its minimum is subtracted before the cast.
    """
    if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
        raise ValueError(f"`{name}` must hold real numbers, got {array.dtype}.")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
    check_memory(array.size * dtype.itemsize, "Use fewer examples, or `from_source`.")
    with np.errstate(over="ignore", invalid="ignore"):
        floats = array.astype(dtype, copy=False)
    finite = np.isfinite(floats)
    if not finite.all():
        index = [int(i) for i in np.unravel_index(finite.argmin(), finite.shape)]
        raise ValueError(f"`{name}{index}` is {array[*index]}, which is not a finite {dtype}.")
    is_lossy = loses_precision(array, dtype)
    if not is_lossy.any():
        return floats
    if not standardise:
        raise ValueError(
            f"Column {is_lossy.argmax()} of `{name}` varies too little for its size, as timestamps "
            f"do, so a {dtype} would lose its differences. Subtract its mean, or pass "
            "`standardise=True`."
        )
    lowest = array.min(0 if array.ndim == 2 else None).astype(float)
    shifted = array - lowest
    if loses_precision(np.where(is_lossy, shifted, floats), dtype).any():
        raise ValueError(
            f"Column {is_lossy.argmax()} of `{name}` has some values so far from the rest that a "
            f"{dtype} would lose the differences among those. Fill in any placeholders, such as 0."
        )
    return np.where(is_lossy, shifted.astype(dtype), floats)


def _as_targets(
    y: Any, rows: int, kind: TargetKind, standardise: bool
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The targets as they are stored, and the names of their classes if they have any."""
    if y is None and kind in ("classes", "values"):
        raise ValueError(f"`kind={kind!r}` needs targets, but there are none.")
    if y is None or kind == "none":
        return np.zeros((rows, 0), np.float32), ()
    y = _as_array("y", y)
    if len(y) != rows:
        raise ValueError(f"`x` has {rows} rows, but `y` has {len(y)}.")
    one_column = y.size == rows
    may_be_labels = one_column and y.dtype.kind in "biuSUT"
    if kind == "values" or (kind != "classes" and not may_be_labels):
        return _as_floats("y", y, standardise), ()
    if not one_column:
        raise ValueError(f"Classes need one label per row, but `y` has shape {y.shape}.")
    if not may_be_labels:
        _as_floats("y", y, standardise=True)  # Only for its checks, such as for NaN.
    labels, indices = np.unique(y.ravel(), return_inverse=True)
    names = tuple(_class_name(label) for label in labels.tolist())
    if "" in names:
        raise ValueError(f"`y[{np.argmax(indices == names.index(''))}]` is an empty label.")
    if kind == "auto" and y.dtype.kind in "biu":
        check_counts_from_zero(labels)
    return indices.astype(np.int32), names


def check_counts_from_zero(labels: np.ndarray) -> None:
    """Refuses sorted, distinct whole numbers that would change if they were numbered as classes."""
    if labels[0] != 0 or labels[-1] != len(labels) - 1:
        raise ValueError(
            f"The targets are {len(labels)} distinct whole numbers, from {int(labels[0])} to "
            f'{int(labels[-1])}. Pass `kind="values"` to keep them as amounts, or `kind="classes"` '
            "to number them as classes from 0. For token ids, use `from_tokens` or `from_source`."
        )


def _class_name(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _standardise(array: np.ndarray, num_train: int) -> np.ndarray:
    """Scales by the first `num_train` rows: by column for a matrix, and otherwise as a whole."""
    train = array[:num_train]
    axis = 0 if array.ndim == 2 else None
    mean, deviation = train.mean(axis, np.float64), train.std(axis, np.float64)
    deviation = np.where(train.min(axis) == train.max(axis), 1, deviation)
    return ((array - mean) / deviation).astype(array.dtype)
