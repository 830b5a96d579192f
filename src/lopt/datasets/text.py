"""Text as a data set of characters."""

import unicodedata
from pathlib import Path

import jax
import numpy as np

from lopt._internal.checks import check_count
from lopt.datasets.arrays import check_shares, split_sizes
from lopt.datasets.dataset import Dataset
from lopt.datasets.reading import MAX_BYTES, blaming, check_memory, decode, read_bytes


def from_text(
    path: str | Path,
    *,
    valid: float | int = 0.1,
    test: float | int = 0.1,
    encoding: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> Dataset:
    """Reads a text file. Each row is a character, and its target is the next one.

    The splits are consecutive stretches of the text. Draw passages with `sample(..., length=n)`.
    Line ends become `"\\n"`, and accents are composed with their letters (NFC).

    **Arguments:**

    - `path`: The file, which may be gzipped.
    - `valid`, `test`: The share of the text in each of those splits.
    - `encoding`: By default UTF-8, or what the file's byte-order mark says.
    - `max_bytes`: A larger file is refused.
    """
    check_shares(valid, test)
    check_count("max_bytes", max_bytes)
    path = Path(path).expanduser()
    with blaming(path):
        return from_string(decode(read_bytes(path, max_bytes), encoding), valid, test)


def from_string(text: str, valid: float | int = 0.1, test: float | int = 0.1) -> Dataset:
    if not text or text.isspace():
        raise ValueError("It has no text.")
    check_memory(8 * len(text), "Use a shorter text.")
    text = unicodedata.normalize("NFC", text)
    sizes = split_sizes(len(text) - 1, valid, test)
    characters = sorted(set(text))
    index_of = np.zeros(ord(characters[-1]) + 1, np.int32)
    index_of[[ord(character) for character in characters]] = np.arange(len(characters))
    tokens = index_of[np.frombuffer(text.encode("utf-32-le"), "<u4")]
    x, y = jax.device_put((tokens[:-1], tokens[1:]))
    return Dataset(x, y, sizes, tuple(characters))
