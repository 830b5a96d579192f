"""A stream of token ids as a data set, read from the host as it is needed.

A raw file says nothing of its own layout, and any bytes can be read as some integers. So what can
be checked of one is checked here, at once: its length, and whether its ids look like ids.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from lopt._internal.checks import UserError, check_count
from lopt.datasets.arrays import check_shares, split_sizes
from lopt.datasets.dataset import Dataset
from lopt.datasets.file_contents import check_is_file, naming_file
from lopt.datasets.host_rows import (
    SMALL_BYTES,
    AbstractRowReader,
    HostArray,
    HostColumn,
    NumberedClasses,
    Storage,
    map_npy,
)

# llm.c and the nanoGPT speedrun begin a file with 256 int32s. The first gives its dtype, and the
# third its number of tokens.
_HEADER_BYTES = 1024
_HEADER_DTYPES = {
    (20240520).to_bytes(4, "little"): np.dtype("uint16"),
    (20240801).to_bytes(4, "little"): np.dtype("uint32"),
}
# No tokenizer has more words than this, so a larger id is a sign of the wrong dtype.
_LARGEST_LIKELY_VOCABULARY = 2**24


def from_tokens(
    tokens: str | Path | Any,
    *,
    dtype: Any = None,
    vocabulary_size: int | None = None,
    valid: float | int | str | Path | Any = 0.1,
    test: float | int = 0.1,
) -> Dataset:
    """Makes a data set of token ids. Each row is a token, and its target is the next one.

    The ids are kept as they are. A file is mapped into memory and read a batch at a time, so it may
    be of any size. The splits are consecutive stretches. For passages, give `sample` a `length`.

    ```python
    data = lopt.datasets.from_tokens("train.bin", dtype="uint16", vocabulary_size=50257)
    task = lopt.tasks.GPT(data, width=64, length=128)
    ```

    **Arguments:**

    - `tokens`: An array of integers with one axis, an npy file of one, or a raw file of nothing
        but the integers, as nanoGPT writes.
    - `dtype`: The type of a raw file's integers. nanoGPT's is `"uint16"`.
    - `vocabulary_size`: The number of ids. By default it is the largest id plus one. Above 256 MiB
        the tokens are not searched for that: the default is then every value of an 8-bit or 16-bit
        dtype, and a wider dtype has none.
    - `valid`: The share of the tokens to validate on; or other tokens, such as nanoGPT's `val.bin`.
    - `test`: The share of the tokens to test on.

    **Returns:**

    A `Dataset` with a class for each id. Its rows stay on the host.
    """
    has_own_valid = isinstance(valid, str | Path) or np.ndim(valid) > 0
    share: Any = 0 if has_own_valid else valid
    check_shares(share, test)
    if vocabulary_size is not None:
        check_count("vocabulary_size", vocabulary_size, maximum=2**31 - 1)
    main = _open_tokens("tokens", tokens, dtype)
    train_size, valid_size, test_size = split_sizes(len(main) - 1, share, test)
    splits = [(main, 0), (main, train_size), (main, train_size + valid_size)]
    if has_own_valid:
        valid_stream = _open_tokens("valid", valid, dtype)
        splits[1] = valid_stream, 0
        valid_size = len(valid_stream) - 1
    streams = list(dict.fromkeys(stream for stream, _ in splits))
    vocabulary_size = int(vocabulary_size or max(map(_infer_vocabulary_size, streams)))
    for stream in streams:
        _check_ids(stream, stream.sampled_rows(), vocabulary_size)
    sizes = train_size, valid_size, test_size
    column = HostColumn(_TokenReader(splits, vocabulary_size), (sum(sizes),), np.dtype(np.int32))
    return Dataset(column, column, sizes, NumberedClasses(vocabulary_size))


class _TokenReader(AbstractRowReader):
    """Reads tokens as the inputs, and the tokens that follow them as the targets.

    Each of `splits` is a stream of tokens, and the index in it at which the split begins.
    """

    def __init__(self, splits: list[tuple[HostArray, int]], vocabulary_size: int):
        self._splits, self._vocabulary_size = splits, vocabulary_size

    def read(
        self, split: int, rows: np.ndarray, length: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        stream, start = self._splits[split]
        runs = stream.take_runs(start + rows, (length or 1) + 1)
        _check_ids(stream, runs, self._vocabulary_size)
        runs = runs.astype(np.int32)
        return (runs[..., :-1], runs[..., 1:]) if length else (runs[..., 0], runs[..., 1])

    def storage(self) -> list[Storage]:
        streams = dict.fromkeys(stream for stream, _ in self._splits)
        return [stream.storage() for stream in streams]

    def fingerprint(self) -> str:
        streams = dict.fromkeys(stream for stream, _ in self._splits)
        parts = [stream.fingerprint() for stream in streams]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _open_tokens(argument: str, tokens: Any, dtype: Any) -> HostArray:
    """Opens a file or an array of integers with one axis. `argument` names it in errors."""
    if isinstance(tokens, str | Path):
        tokens = _map_file(Path(tokens).expanduser(), dtype)
    stream = HostArray(np.asanyarray(tokens), f"`{argument}`")
    array = stream.array
    if array.dtype.kind not in "iu":
        raise ValueError(f"{stream.name} must hold integers, got {array.dtype}.")
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(
            f"{stream.name} must be one stream of at least two tokens, got shape {array.shape}. "
            "Join passages with `reshape(-1)`, or keep them apart with `from_source`."
        )
    return stream


def _map_file(path: Path, dtype: Any) -> np.ndarray:
    """Maps an npy file, a raw file, or a raw file with llm.c's header."""
    check_is_file(path)
    with path.open("rb") as file:
        start = file.read(12)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return map_npy(path)
    with naming_file(path):
        if start.startswith((b"\x1f\x8b\x08", b"PK\x03\x04")):
            raise ValueError("It is packed, as gzip or zip, and cannot be mapped. Unpack it first.")
        header_dtype = _HEADER_DTYPES.get(start[:4])
        dtype = _raw_dtype(dtype, header_dtype)
        offset = 0 if header_dtype is None else _HEADER_BYTES
        size = path.stat().st_size - offset
        if size <= 0:
            raise ValueError("It has no tokens.")
        count = int.from_bytes(start[8:12], "little")
        if header_dtype is not None and size != count * dtype.itemsize:
            cause = "was cut short" if size < count * dtype.itemsize else "has been added to"
            raise ValueError(
                f"Its header says that it holds {count:,} tokens, but it has "
                f"{size // dtype.itemsize:,}, so it {cause}. Copy it again."
            )
        if size % dtype.itemsize:
            raise ValueError(
                f"Its {size:,} bytes are not a whole number of {dtype}s, which take "
                f"{dtype.itemsize} each. It may be cut short, or have another `dtype`."
            )
        tokens = np.memmap(path, dtype, "r", offset)
        # If `dtype` is half as wide as the true one, each id is read as its lower half followed by
        # its upper half, which is nearly 0.
        lower, upper = tokens[:4096:2], tokens[1:4096:2]
        if len(np.unique(lower)) > 16 and 0 <= upper.min() <= upper.max() < 4:
            raise ValueError(
                f"Read as {dtype}, every second token is nearly 0, so its `dtype` must be wider."
            )
        return tokens


def _raw_dtype(given: Any, header_dtype: np.dtype | None) -> np.dtype:
    """The dtype of a raw file, from the argument and from any header."""
    if given is None and header_dtype is None:
        raise ValueError('A raw file needs a `dtype`. For nanoGPT\'s, pass `dtype="uint16"`.')
    try:
        dtype = np.dtype(header_dtype if given is None else given)
    except TypeError:
        raise ValueError(
            f'`dtype` must be one of NumPy\'s, like "uint16", got {given!r}.'
        ) from None
    if header_dtype is not None and dtype != header_dtype:
        raise ValueError(f"Its header says that it holds {header_dtype}, but `dtype` is {dtype}.")
    return dtype


def _infer_vocabulary_size(stream: HostArray) -> int:
    """The size of a vocabulary that holds every id of `stream`."""
    array = stream.array
    if array.nbytes > SMALL_BYTES:
        if array.itemsize <= 2:
            return int(np.iinfo(array.dtype).max) + 1
        raise ValueError(
            f"{stream.name} is too large to search for its largest id. Pass `vocabulary_size`."
        )
    largest = int(array.max())
    if largest >= _LARGEST_LIKELY_VOCABULARY:
        raise ValueError(
            f"{stream.name} has the id {largest:,} if it holds {array.dtype}, so its `dtype` is "
            "probably another. If it is not, pass `vocabulary_size`."
        )
    return largest + 1


def _check_ids(stream: HostArray, ids: np.ndarray, vocabulary_size: int) -> None:
    """Refuses an id outside the vocabulary, for which JAX would silently use another embedding."""
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= vocabulary_size:
        raise UserError(
            f"{stream.name} has the id {low if low < 0 else high:,}, but ids must be from 0 to "
            f"{vocabulary_size - 1:,}. Check `vocabulary_size`, and a raw file's `dtype`."
        )
