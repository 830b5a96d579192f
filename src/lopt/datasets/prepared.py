"""A cache of arrays that are slow to prepare. It only ever saves time: any fault is a miss."""

import contextlib
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lopt.cache import cache_dir
from lopt.datasets.numpy_files import parse_npy, unzip_npz
from lopt.datasets.reading import MAX_BYTES, checksum

Arrays = dict[str, np.ndarray]

# Raise this when the same files come to give other arrays.
_VERSION = 1


def cached(name: str, files: Sequence[Path], prepare: Callable[[], Arrays]) -> Arrays:
    """What `prepare` makes of `files`, kept under `name` while their bytes stay the same."""
    path = cache_dir() / "prepared" / f"{name}.npz"
    origin = [f"version {_VERSION}", *map(checksum, files)]
    with contextlib.suppress(OSError, ValueError, KeyError):
        # Unzipping verifies each array's CRC.
        stored = unzip_npz(path.read_bytes(), MAX_BYTES)
        arrays = {key: parse_npy(content) for key, content in stored.items()}
        if arrays.pop("origin").tolist() == [*origin, *arrays]:
            return arrays
    arrays = prepare()
    with contextlib.suppress(OSError):
        _write(path, {**arrays, "origin": np.array([*origin, *arrays])})
    return arrays


def _write(path: Path, arrays: Arrays) -> None:
    """Other processes may be reading or writing `path`. They see a whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
