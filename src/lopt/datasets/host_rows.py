"""Rows that stay on the host: which of them a key chooses, and how an array of them is read.

The compiled step hands over a 64-bit seed, and the rows are worked out from it here. So there is no
iterator whose place a checkpoint would have to keep, and there may be more rows than an int32 can
count. `sources.py` and `tokens.py` say what a row is.
"""

import abc
import collections
import functools
import hashlib
import math
import mmap
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, final

import equinox as eqx
import numpy as np
from jaxtyping import PyTree
from numpy.lib.array_utils import byte_bounds

from lopt._internal.checks import UserError
from lopt.datasets.file_contents import check_is_file
from lopt.parallel.host_reads import AbstractHostReader

SMALL_BYTES = 2**28
"""An array of up to this size is read whole: for its fingerprint, and to count its classes."""

# A larger array's fingerprint is of this many stretches, evenly spaced, each of about this size.
_NUM_STRETCHES, _STRETCH_BYTES = 1024, 2**14
# `whole_checksum` doubles the number of rows in a read until a read has this many bytes.
_BLOCK_BYTES = 2**23

Storage = tuple[int, Callable[[int, int], dict[Any, np.ndarray]]]
"""A source's number of rows, and a function `read(start, stop)` that returns columns by name."""


class BatchRequest(NamedTuple):
    """Asks for `batch_size` examples from a split that has `num_rows` rows.

    Each example is one row, or a run of `length` consecutive rows if `length` is not `None`.
    """

    split: int
    num_rows: int
    batch_size: int
    length: int | None


class AbstractRowReader(AbstractHostReader):
    """The rows of the three splits of a data set."""

    @abc.abstractmethod
    def read(
        self, split: int, rows: np.ndarray, length: int | None = None
    ) -> tuple[PyTree, np.ndarray]:
        """Reads the inputs and the targets at the indices `rows`, counted from a split's start.

        The results' shapes begin with that of `rows`. With a `length`, each index begins a run of
        that many consecutive rows, which adds an axis after those.
        """

    @abc.abstractmethod
    def storage(self) -> list[Storage]:
        """Each of the arrays or other sources that hold the rows."""

    def whole_checksum(self, seconds: float) -> str | None:
        digests = collections.defaultdict(hashlib.sha256)
        began = time.monotonic()
        for index, (length, read) in enumerate(self.storage()):
            start, count = 0, 1
            spent = time.monotonic() - began  # On the earlier sources.
            while start < length:
                columns = read(start, min(start + count, length))
                for name, column in columns.items():
                    digests[index, name].update(column.tobytes())
                start += count
                if sum(x.nbytes for x in columns.values()) < _BLOCK_BYTES:
                    count *= 2
                # After a tenth of the time allowed, give up if the projected total is over it.
                elapsed = time.monotonic() - began - spent
                if elapsed > seconds / 10 and spent + elapsed * length / start > seconds:
                    return None
        return hashlib.sha256(b"".join(x.digest() for x in digests.values())).hexdigest()

    def read_batches(self, seeds: np.ndarray, draw: BatchRequest) -> tuple[PyTree, np.ndarray]:
        num_starts = draw.num_rows - (draw.length or 1) + 1
        rows = (_random_words(seeds, draw.batch_size) % np.uint64(num_starts)).astype(np.int64)
        return self.read(draw.split, rows, draw.length)


def _random_words(seeds: np.ndarray, count: int) -> np.ndarray:
    """The first `count` outputs of SplitMix64 (Steele, Lea and Flood 2014) from each seed."""
    wide = seeds.astype(np.uint64)
    start = (wide[..., :1] << np.uint64(32)) | wide[..., 1:]
    words = start + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))


@final
class HostColumn(eqx.Module):
    """Stands in a `Dataset` for an array that is on the host: it has the shape, but no values."""

    reader: AbstractRowReader
    shape: tuple[int, ...] = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(
            "This data is on the host. Read it with the data set's `sample` or `split`."
        )


@final
@dataclass(frozen=True)
class NumberedClasses(Sequence[str]):
    """The names "0", "1" and so on, without a string for each word of a large vocabulary."""

    num_classes: int

    def __len__(self) -> int:
        return self.num_classes

    def __getitem__(self, index: Any) -> Any:
        numbers = range(self.num_classes)[index]
        return tuple(map(str, numbers)) if isinstance(numbers, range) else str(numbers)


class HostArray:
    """A NumPy array, of which only the rows that are asked for are read if it maps a file.

    Each page of a mapping that is touched counts as the process's memory from then on, and so do
    its neighbours. So the rows of a large file are read from the file itself, and not the mapping.

    **Attributes:**

    - `name`: What messages call it: the file, or else the `name` that it was given.
    """

    def __init__(self, array: np.ndarray, name: str):
        if np.ma.is_masked(array):
            raise ValueError(f"{name} has masked entries. Fill them in, or leave their rows out.")
        self.array = np.asarray(array)
        self._memmap = _underlying_memmap(array)
        self._file = None if self._memmap is None else Path(str(self._memmap.filename))
        self._stamp = self._file_stamp()
        self.name = name if self._file is None else str(self._file)
        self._descriptor = None
        if self._file and self._stamp and self._stamp[0] > SMALL_BYTES and hasattr(os, "pread"):
            self._descriptor = os.open(self._file, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles a mapped array as its place in the file, and not as its contents."""
        if self._memmap is None:
            return HostArray, (self.array, self.name)
        array = self.array
        offset = self._file_offset(array.ctypes.data)
        return _map_again, (self._file, array.shape, array.dtype, offset, array.strides)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Copies out the rows at the indices `rows`. The result's shape begins with theirs."""
        return self.take_runs(rows, 1).squeeze(rows.ndim)

    def take_runs(self, starts: np.ndarray, length: int) -> np.ndarray:
        """A copy of `length` consecutive rows from each of `starts`."""
        # Reading past the end of a file that has been cut short would kill the process.
        if self._file_stamp() not in (self._stamp, None):
            raise UserError(f"{self.name} has changed since it was opened. Load it again.")
        first = self.array[:length]
        low, high = byte_bounds(first)
        # Use the mapping if a run spans far more bytes than it holds, as in an array that is stored
        # by columns, or if it is too long for `pread`, which reads at most 2 GB in one call.
        if self._descriptor is None or high - low > min(2**16 + 4 * first.nbytes, 2**30):
            return self.array[starts[..., None] + np.arange(length)]
        file_offsets = self._file_offset(low) + starts.reshape(-1) * self.array.strides[0]
        read_run = functools.partial(os.pread, self._descriptor, high - low)
        runs = b"".join(map(read_run, file_offsets.tolist()))
        if len(runs) != len(file_offsets) * (high - low):
            raise UserError(f"{self.name} was cut short while it was being read.")
        # Each run's bytes are laid out as those of `first` are, and the runs follow one another.
        offset = first.ctypes.data - low
        strides = (high - low, *first.strides)
        taken = np.ndarray((len(file_offsets), *first.shape), first.dtype, runs, offset, strides)
        return taken.reshape(*starts.shape, *first.shape)

    def sampled_rows(self) -> np.ndarray:
        """All the rows of a small array. Of a large one, stretches from its start to its end."""
        if self.array.nbytes <= SMALL_BYTES:
            return self.array
        row_bytes = self.array.nbytes // len(self)
        count = max(1, min(_NUM_STRETCHES, SMALL_BYTES // 4 // row_bytes))
        length = max(1, _STRETCH_BYTES // row_bytes)
        starts = np.linspace(0, len(self) - length, count).astype(np.int64)
        return self.take_runs(starts, length).reshape(-1, *self.array.shape[1:])

    def storage(self) -> Storage:
        """The array, as one column."""
        return len(self), lambda start, stop: {"": self.take_runs(np.array([start]), stop - start)}

    def fingerprint(self) -> str:
        """A checksum of the dtype, the shape and the `sampled_rows`."""
        digest = hashlib.sha256(f"{self.array.dtype}{list(self.array.shape)}".encode())
        digest.update(np.ascontiguousarray(self.sampled_rows()).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def _file_stamp(self) -> tuple[int, int] | None:
        """The file's size and modification time, by which a change to it is noticed.

        It is `None` if there is no file, or if it was deleted, which leaves its mapping intact. The
        time is given as 0 for a writable mapping, since flushing that may change it.
        """
        if self._file is None:
            return None
        try:
            status = self._file.stat()
        except FileNotFoundError:
            return None
        modified = 0 if self.array.flags.writeable else status.st_mtime_ns
        return status.st_size, modified

    def _file_offset(self, address: int) -> int:
        """Where in the file an address of the mapping lies."""
        assert self._memmap is not None
        return self._memmap.offset + address - self._memmap.ctypes.data


def map_npy(path: Path) -> np.ndarray:
    """Maps an npy file into memory, without reading it."""
    check_is_file(path)
    try:
        return np.lib.format.open_memmap(path, "r")
    except Exception as error:  # The header is parsed as Python, which can raise almost anything.
        raise ValueError(
            f"{path} cannot be mapped as an npy array ({error}). It may be cut short or packed, or "
            "hold Python objects. Write it with `np.save`."
        ) from None


def _underlying_memmap(array: Any) -> np.memmap | None:
    """The `np.memmap` of a named file that `array` is a view of, or `None`.

    A copy-on-write mapping does not count: its file lacks the user's changes.
    """
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return array if is_mapped and array.filename and array.mode != "c" else None


def _map_again(file: Path, shape: Any, dtype: Any, offset: int, strides: Any) -> HostArray:
    """Unpickles a `HostArray`, by mapping its file again."""
    whole = np.memmap(file, np.uint8, "r")
    return HostArray(np.ndarray(shape, dtype, whole, offset, strides), str(file))
