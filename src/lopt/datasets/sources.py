"""Anything with a length and an index as a data set, read from the host as it is needed.

Every source is first read as *columns*: the entries of its rows by name or by position. Some
columns are the inputs, and one may be the target. A source cannot be checked whole, so each batch
is checked as it is read, against the first row.
"""

import hashlib
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from lopt._internal.checks import UserError, check_count, suggest
from lopt.datasets.arrays import check_shares, has_masked_entries, loses_precision, split_sizes
from lopt.datasets.dataset import Dataset
from lopt.datasets.host_rows import (
    SMALL_BYTES,
    AbstractRowReader,
    HostArray,
    HostColumn,
    NumberedClasses,
    Storage,
    map_npy,
)

_Columns = dict[Any, np.ndarray]

# The name of the only column of a source whose rows are plain arrays.
_WHOLE_ROW = ""
# The name under which a second source's rows join the columns of the first.
_SECOND_SOURCE = "`target`"
_USUAL_TARGETS = ("label", "labels", "target", "y")
# A source that is not an array is identified by this many rows at most, and by this many bytes.
_MAX_SAMPLED_ROWS, _MAX_SAMPLED_BYTES = 2048, 2**26
# The number of rows that `check_rounding` looks at.
_ROWS_FOR_ROUNDING = 64
# A source need not be safe for threads, and each device reads on a thread of its own.
_ONE_READ_AT_A_TIME = threading.RLock()


def from_source(
    source: str | Path | Any,
    *,
    target: str | int | Any = None,
    target_file: str | Path | None = None,
    inputs: str | int | Sequence[str | int] | None = None,
    num_classes: int | None = None,
    valid: float | int = 0.1,
    test: float | int = 0.1,
    shuffle: bool = True,
) -> Dataset:
    """Makes a data set of rows that are read as they are needed, so it may be of any size.

    A row is an array, a tuple such as `(x, y)`, or a mapping of names to arrays. Every row must
    have the shapes of the first, and a source must give the same row for the same index every time.
    Values are not scaled, and keep their dtypes as far as JAX has them.

    ```python
    images, labels = np.load("images.npy", mmap_mode="r"), np.load("labels.npy")
    data = lopt.datasets.from_source(images, target=labels)
    ```

    To crop or flip at random, do so in the task's `batch`, from its key. A bad row, or an error
    from the source, stops the run when it is read.

    A run does not resume on data that has changed. If reading all of the data for a checksum takes
    over three seconds, the run goes by its length and a sample, and misses a change that lies
    wholly outside the sample. For an array or a file of over 256 MiB, the sample is 1,024 evenly
    spaced stretches of 16 KiB. For a source that is not an array, it is 2,048 rows, or at most 64
    MiB.

    **Arguments:**

    - `source`: Anything with `len(source)` and `source[index]`, such as a memmap, or a data set of
        Grain, Hugging Face or PyTorch. Or an npy file, which is mapped into memory. A table or a
        column of pandas is read in the order of its rows, whatever its index.
    - `target`: The name or place of the target in a row, or a second source that holds the targets.
        By default it is a tuple's last entry, or one named `label`, `labels`, `target` or `y`.
    - `target_file`: An npy file that holds the targets.
    - `inputs`: The name or place of the input in a row, or several. By default, all but the target.
        Several single numbers become one vector, and several arrays a dictionary of them.
    - `num_classes`: The number of classes, whose labels count from 0; or 0 if the targets are not
        classes. By default a target that is one integer is a label, and the classes are counted if
        that is quick: in an array of up to 256 MiB, or another source of up to 2,048 rows.
    - `valid`, `test`: The share of the rows in each of those splits.
    - `shuffle`: Spread each split evenly over the source, so that it may be sorted by label.
        Otherwise the splits are consecutive stretches, as a time series needs.

    **Returns:**

    A `Dataset` whose rows stay on the host.
    """
    check_shares(valid, test)
    if num_classes is not None:
        check_count("num_classes", num_classes, minimum=0, maximum=2**31 - 1)
    if target is not None and target_file is not None:
        raise ValueError("`target` cannot be given with `target_file`.")
    parts = [_open_source("source", source)]
    if target_file is not None or not isinstance(target, str | int | None):
        parts.append(_open_source("target", target if target_file is None else target_file))
        target = _SECOND_SOURCE
        if len(parts[0]) != len(parts[1]):
            raise ValueError(f"`source` has {len(parts[0])} rows, but `target` {len(parts[1])}.")
    sizes = split_sizes(len(parts[0]), valid, test)
    reader = _SourceReader(parts, inputs, target, sizes, shuffle)
    reader.num_classes = reader.count_classes() if num_classes is None else int(num_classes)

    def as_column(first: np.ndarray) -> HostColumn:
        return HostColumn(reader, (sum(sizes), *first.shape[1:]), first.dtype)

    first_row = reader.read(0, np.zeros(1, np.int64))
    x, y = jax.tree.map(as_column, first_row)
    classes = NumberedClasses(reader.num_classes) if reader.num_classes else ()
    reader.check_rounding()
    return Dataset(x, y, sizes, classes, is_shuffled=shuffle)


class _ArraySource:
    """An array. Its columns are its fields if it has any, and otherwise it is one column."""

    def __init__(self, array: np.ndarray, name: str):
        self._rows = HostArray(array, name)
        self.name = self._rows.name
        self.names = list(array.dtype.names or [_WHOLE_ROW])
        self.is_small = array.nbytes <= SMALL_BYTES

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: np.ndarray, names: Sequence[Any]) -> _Columns:
        """Reads the columns called `names` at the indices `rows`."""
        taken = self._rows.take(rows)
        return {name: taken if name == _WHOLE_ROW else taken[name] for name in names}

    def fingerprint(self, names: Sequence[Any]) -> str:
        """A checksum of all of a small array, and of a sample of a large one."""
        return self._rows.fingerprint()

    def storage(self, names: Sequence[Any]) -> Storage:
        """The whole array, whichever columns are used."""
        return self._rows.storage()


class _IndexedSource:
    """Any other object with a length and an index, whose own code makes each row."""

    def __init__(self, source: Any, name: str):
        self._source = source
        self.name = f"{name} ({type(source).__name__})"
        self._length = len(source)
        self._first = self._read_rows([0])[0]
        self.names = list(self._first)
        self.is_small = len(self) <= _MAX_SAMPLED_ROWS

    def __len__(self) -> int:
        return self._length

    def take(self, rows: np.ndarray, names: Sequence[Any]) -> _Columns:
        """Reads the columns called `names` at `rows`, which must have the first row's shapes."""
        indices = rows.tolist()
        read = self._read_rows(indices)
        return {name: self._stack(name, indices, read) for name in names}

    def fingerprint(self, names: Sequence[Any]) -> str:
        """A checksum of the length, and of rows that are evenly spaced from first to last."""
        first_row = self.take(np.zeros(1, np.int64), names)
        row_bytes = sum(column.nbytes for column in first_row.values())
        count = min(len(self), _MAX_SAMPLED_ROWS, 2 + _MAX_SAMPLED_BYTES // max(row_bytes, 1))
        rows = np.array([(len(self) - 1) * i // max(count - 1, 1) for i in range(count)])
        digest = hashlib.sha256(str(len(self)).encode())
        for column in self.take(rows, names).values():
            digest.update(f"{column.dtype}{column.shape}".encode() + column.tobytes())
        return digest.hexdigest()

    def storage(self, names: Sequence[Any]) -> Storage:
        """The number of rows, and a function that reads the columns `names` of a range of them."""
        return len(self), lambda start, stop: self.take(np.arange(start, stop), names)

    def _read_rows(self, indices: list[int]) -> list[Mapping[Any, Any]]:
        with _ONE_READ_AT_A_TIME:
            if hasattr(self._source, "__getitems__"):
                # If this fails, reading one row at a time finds the one to blame.
                with suppress(Exception):
                    return list(map(_row_entries, self._source.__getitems__(indices)))
            return [_row_entries(self._read_row(index)) for index in indices]

    def _read_row(self, index: int) -> Any:
        try:
            return self._source[index]
        except Exception as error:
            kind = type(error).__name__
            raise UserError(f"Reading row {index} of {self.name} raised {kind}: {error}") from error

    def _stack(self, name: Any, indices: list[int], rows: list[Mapping[Any, Any]]) -> np.ndarray:
        """Stacks the entry `name` of each of `rows`, after checking it against that of row 0."""
        first = self._as_array(name, 0, self._first)
        values = []
        for index, row in zip(indices, rows, strict=True):
            value = self._as_array(name, index, row)
            values.append(value)
            if _holds_numbers(first) and not _holds_numbers(value):
                entry = _describe_entry(name, index, self.name)
                raise UserError(f"{entry} is {row[name]!r:.40}, not numbers as in row 0.")
            if value.shape != first.shape:
                raise UserError(
                    f"{_describe_entry(name, index, self.name)} has shape {value.shape}, but in "
                    f"row 0 it has {first.shape}. Pad or crop every row to one shape."
                )
        return np.stack(values)

    def _as_array(self, name: Any, index: int, row: Mapping[Any, Any]) -> np.ndarray:
        """The entry `name` of a row as a NumPy array. Errors give `index` as the row's number."""
        value = row.get(name)
        if value is None:
            fault = "is missing"
        elif isinstance(value, jax.Array):
            fault = "is a JAX array, and JAX can hang if a compiled step waits on it. Use NumPy"
        else:
            fault = "is not an array: its parts differ in length"
            with suppress(ValueError):
                array = np.asanyarray(value)
                if not (has_masked_entries(value) or has_masked_entries(array)):
                    return np.asarray(array)
                fault = "has masked entries. Fill them in, or leave such rows out"
        raise UserError(f"{_describe_entry(name, index, self.name)} {fault}.")


_Source = _ArraySource | _IndexedSource


class _SourceReader(AbstractRowReader):
    """Reads one source, or two of which the second has the targets, as inputs and targets.

    **Attributes:**

    - `num_classes`: The labels that are read must be below this, unless it is 0.
    """

    def __init__(
        self, parts: list[_Source], inputs: Any, target: Any, sizes: Sequence[int], shuffle: bool
    ):
        self._parts = parts
        self._sizes = sizes
        self.num_classes = 0
        self._stride = _shuffle_stride(len(parts[0])) if shuffle else 1
        self._inputs, self._target = _choose_columns(parts[0].names, inputs, target)
        own_target = [] if self._target in (None, _SECOND_SOURCE) else [self._target]
        # The columns to read from each of `parts`.
        self._names: list[list[Any]] = [[*self._inputs, *own_target]]
        if len(parts) > 1:
            self._names.append([_WHOLE_ROW])
        if len(parts) > 1 and parts[1].names != [_WHOLE_ROW]:
            raise ValueError(f"The rows of {parts[1].name} must be numbers or plain arrays.")
        # The first row is read twice, to catch a source that changes its rows at random.
        first = self._take(np.zeros(1, np.int64))
        again = self._take(np.zeros(1, np.int64))
        self._dtypes = {name: self._jax_dtype(name, column) for name, column in first.items()}
        if any(first[name].tobytes() != again[name].tobytes() for name in first):
            raise ValueError(
                f"{parts[0].name} gave two different rows for the index 0, so a run on it could "
                "not be resumed. Make random changes in the task's `batch`, from its `key`."
            )

    def read(
        self, split: int, rows: np.ndarray, length: int | None = None
    ) -> tuple[PyTree, np.ndarray]:
        rows = rows if length is None else rows[..., None] + np.arange(length)
        # Row `i` of the data set is row `i * stride % count` of the source.
        positions = sum(self._sizes[:split]) + rows.reshape(-1)
        count = len(self._parts[0])
        if count * self._stride >= 2**63:
            positions = positions.astype(object)  # Python's integers cannot overflow.
        indices = (positions * self._stride % count).astype(np.int64)
        columns = {
            name: self._converted(name, column, indices).reshape(*rows.shape, *column.shape[1:])
            for name, column in self._take(indices).items()
        }
        no_targets = np.zeros((*rows.shape, 0), np.float32)
        y = no_targets if self._target is None else columns[self._target]
        x = {name: columns[name] for name in self._inputs}
        if len(x) == 1:
            return columns[self._inputs[0]], y
        if all(column.shape == rows.shape for column in x.values()):
            # Inputs that are all single numbers are joined into one vector.
            return np.stack(list(x.values()), -1).astype(jax.dtypes.canonicalize_dtype(float)), y
        return x, y

    def storage(self) -> list[Storage]:
        return [x.storage(names) for x, names in zip(self._parts, self._names, strict=True)]

    def fingerprint(self) -> str:
        sums = [x.fingerprint(names) for x, names in zip(self._parts, self._names, strict=True)]
        return hashlib.sha256(repr((sums, self._names, self._stride)).encode()).hexdigest()

    def count_classes(self) -> int:
        """The largest label plus one, if a target is one integer; and otherwise 0."""
        if self._target is None or self._dtypes[self._target].kind not in "biu":
            return 0
        # The target is the last column that is read from the last source.
        part, name = self._parts[-1], self._names[-1][-1]
        if part.take(np.zeros(1, np.int64), [name])[name].ndim > 1:
            return 0
        if not part.is_small:
            raise ValueError(
                f"The targets are integers, and {part.name} is too large to count their classes. "
                "Pass `num_classes`, which is 0 if they are not classes."
            )
        labels = part.take(np.arange(len(part)), [name])[name]
        return max(int(labels.max()), 0) + 1

    def check_rounding(self) -> None:
        """Refuses a column whose values would be hard to tell apart once rounded to JAX's floats.

        It looks only at a sample of evenly spaced rows.
        """
        floats = np.dtype(jax.dtypes.canonicalize_dtype(float))
        first = self._take(np.zeros(1, np.int64))
        count = len(self._parts[0])
        # Integers become floats only if `read` joins the inputs into one vector.
        are_joined = len(self._inputs) > 1 and all(first[x].ndim == 1 for x in self._inputs)
        rounded = [
            name
            for name, column in first.items()
            if column.ndim <= 2
            and not np.can_cast(column.dtype, floats)
            and (column.dtype.kind == "f" or (are_joined and name in self._inputs))
        ]
        rows = np.unique(np.linspace(0, count - 1, _ROWS_FOR_ROUNDING).astype(np.int64))
        sample = self._take(np.minimum(rows, count - 1)) if rounded else {}
        for name in rounded:
            if np.isfinite(sample[name]).all() and loses_precision(sample[name], floats).any():
                raise ValueError(
                    f"{self._describe(name, 0)} holds numbers that vary too little for their size, "
                    f"as timestamps do, so a {floats} would lose their differences. Subtract "
                    "their mean, or leave them out with `inputs`."
                )

    def _take(self, indices: np.ndarray) -> _Columns:
        columns = self._parts[0].take(indices, self._names[0])
        for second in self._parts[1:]:
            columns[_SECOND_SOURCE] = second.take(indices, [_WHOLE_ROW])[_WHOLE_ROW]
        return columns

    def _jax_dtype(self, name: Any, column: np.ndarray) -> np.dtype:
        if not _holds_numbers(column):
            advice = "Number the classes from 0" if name == self._target else "Choose `inputs`"
            raise ValueError(
                f"{self._describe(name, 0)} is {column[0]!r:.40}, not numbers. {advice}."
            )
        return np.dtype(jax.dtypes.canonicalize_dtype(column.dtype.newbyteorder("=")))

    def _converted(self, name: Any, column: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Casts a column to the dtype that JAX expects. `indices` are its rows in the source.

        It refuses a label that is out of range, an integer that the cast would change, and a float
        that is not finite after the cast.
        """
        are_labels = name == self._target and self.num_classes > 0
        dtype = np.dtype(np.int32) if are_labels else self._dtypes[name]
        with np.errstate(over="ignore", invalid="ignore"):
            converted = column.astype(dtype, copy=False)
        if are_labels:
            is_valid = (converted == column) & (converted >= 0) & (converted < self.num_classes)
            wanted = f"a label from 0 to {self.num_classes - 1}. Check `num_classes`"
        elif dtype.kind in "biu":
            is_valid = converted == column
            wanted = f"an integer that fits {dtype}, as in row 0"
        else:
            is_valid = np.isfinite(converted)
            wanted = f"a finite {dtype}"
        if not is_valid.all():
            place = np.unravel_index(is_valid.argmin(), is_valid.shape)
            entry = self._describe(name, int(indices[place[0]]))
            raise UserError(f"{entry} holds {column[place]}, which is not {wanted}.")
        return converted

    def _describe(self, name: Any, index: int) -> str:
        if name == _SECOND_SOURCE:
            return _describe_entry(_WHOLE_ROW, index, self._parts[1].name)
        return _describe_entry(name, index, self._parts[0].name)


def _open_source(argument: str, source: Any) -> _Source:
    if isinstance(source, str | Path):
        source = map_npy(Path(source).expanduser())
    elif hasattr(source, "iloc"):
        source = _from_pandas(source)
    kind = type(source).__name__
    if isinstance(source, Mapping):
        raise ValueError(
            f"`{argument}` is a {kind} with the keys {list(source)[:5]}, and has no rows. Pass one "
            "of its values, such as a split; the targets can be another, as `target`."
        )
    try:
        length = len(source) if hasattr(source, "__getitem__") else None
    except TypeError:
        length = None
    if length is None or length >= 2**62:
        raise ValueError(
            f"`{argument}` must have a finite length and an index, which this {kind} has not. A "
            "stream cannot be resumed: pass the data set that it reads from."
        )
    if length == 0:
        raise ValueError(f"`{argument}` has no rows.")
    if isinstance(source, np.ndarray | jax.Array) and source.dtype != object:
        return _ArraySource(np.asanyarray(source), f"`{argument}`")
    return _IndexedSource(source, f"`{argument}`")


def _from_pandas(table: Any) -> np.ndarray:
    """A column or a table as an array, since pandas itself would look rows up by their labels."""
    if table.ndim == 1:
        return table.to_numpy()
    columns = [column.to_numpy() for _, column in table.items()]
    # An array of Python objects has no bytes of its own to take a checksum of.
    columns = [np.array(x.tolist()) if x.dtype == object else x for x in columns]
    columns = [x.astype(str) if x.dtype == object else x for x in columns]
    fields = [(str(name), x.dtype, x.shape[1:]) for name, x in zip(table, columns, strict=True)]
    return np.asarray(np.rec.fromarrays(columns, dtype=fields))


def _row_entries(row: Any) -> Mapping[Any, Any]:
    """A row's entries by name or by position. A list counts as one array, as it does for NumPy."""
    if isinstance(row, tuple):
        return dict(enumerate(row))
    return row if isinstance(row, Mapping) else {_WHOLE_ROW: row}


def _choose_columns(names: list[Any], inputs: Any, target: Any) -> tuple[list[Any], Any]:
    """The names of the inputs, and that of the target or `None`."""

    def find(argument: str, name: Any) -> Any:
        if names == [_WHOLE_ROW]:
            raise ValueError(
                f"`{argument}` is {name!r}, but a row is one array, with no entries to choose. "
                "For a table, pass slices of it: `from_source(table[:, :-1], target=table[:, -1])`."
            )
        if isinstance(name, int) and -len(names) <= name < len(names):
            name = names[name]
        if name not in names:
            hint = suggest(str(name), map(str, names))
            raise ValueError(f"`{argument}` is {name!r}, which a row does not have. {hint}")
        return name

    chosen = [inputs] if isinstance(inputs, str | int) else inputs or []
    chosen = [find("inputs", name) for name in chosen]
    if target is None and len(names) > 1:
        usual = [name for name in names if str(name).lower() in _USUAL_TARGETS]
        is_tuple = names[0] == 0
        defaults = names[-1:] if is_tuple else usual
        candidates = [name for name in defaults if name not in chosen]
        if len(candidates) > 1:
            raise ValueError(f"Any of {candidates} could be the target. Choose one with `target`.")
        target = candidates[0] if candidates else None
    elif target not in (None, _SECOND_SOURCE):
        target = find("target", target)
    chosen = chosen or [name for name in names if name != target]
    if not chosen:
        raise ValueError("A row has nothing but its target, so there are no `inputs`.")
    return chosen, target


def _shuffle_stride(count: int) -> int:
    """A stride for which `i * stride % count` is a permutation that spreads any range of `i`.

    The stride is coprime with `count`, and close to `count` over the golden ratio, whose
    consecutive multiples are spread evenly. So it serves as a shuffle that needs no stored table.
    """
    stride = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride


def _holds_numbers(column: np.ndarray) -> bool:
    return column.dtype.kind in "biufc" or column.dtype == jax.dtypes.bfloat16


def _describe_entry(name: Any, index: int, source: str) -> str:
    entry = "Row" if name == _WHOLE_ROW else f"Entry {name!r} of row"
    return f"{entry} {index} of {source}"
