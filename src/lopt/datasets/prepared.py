"""A cache of arrays that are slow to prepare. It only ever saves time: any fault is a miss."""

import contextlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lopt._internal.atomic import write_atomically
from lopt._internal.cache import cache_dir
from lopt.datasets.numpy_files import arrays_in, parse_npy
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
        stored = arrays_in(path.read_bytes(), MAX_BYTES)
        arrays = {key: parse_npy(content) for key, content in stored.items()}
        if arrays.pop("origin").tolist() == [*origin, *arrays]:
            return arrays
    arrays = prepare()
    packed = io.BytesIO()
    np.savez(packed, allow_pickle=False, **arrays, origin=np.array([*origin, *arrays]))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, packed.getvalue())
    return arrays
