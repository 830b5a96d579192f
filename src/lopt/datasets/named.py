"""The data sets that are known by name."""

import gzip
import importlib.util
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from lopt.checks import check_choice
from lopt.datasets.dataset import Dataset


def load(name: str, size: int | None = None) -> Dataset:
    """Loads a data set of images, as float32 pixels in [0, 1]."""
    check_choice("name", name, ("digits", "fashion-mnist"))
    if name == "digits":
        spec = importlib.util.find_spec("sklearn")
        assert spec is not None and spec.origin is not None
        path = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
        table = np.loadtxt(path, np.uint8, delimiter=",")
        table = table[np.random.RandomState(0).permutation(len(table))]
        x, y, white, sizes = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1], 16, (1437, 180, 180)
    else:
        x = _idx("images-idx3", 16).reshape(-1, 1, 28, 28)
        y, white, sizes = _idx("labels-idx1", 8), 255, (54_000, 6_000, 10_000)
    x = _pixels(x, white, size)
    return Dataset(jnp.asarray(x), jnp.asarray(y, jnp.int32), sizes, tuple("0123456789"))


def _idx(kind: str, header: int) -> np.ndarray:
    folder = Path("/usr/share/datasets/fashion-mnist")
    files = [(folder / f"{part}-{kind}-ubyte.gz").read_bytes() for part in ("train", "t10k")]
    return np.concatenate([np.frombuffer(gzip.decompress(f), np.uint8)[header:] for f in files])


def _pixels(images: np.ndarray, white: int, size: int | None) -> np.ndarray:
    side = images.shape[-1]
    if size in (None, side):
        return np.divide(images, white, dtype=np.float32)
    edges, cells = np.linspace(0, side, size + 1), np.arange(side)
    overlap = np.minimum(edges[1:, None], cells + 1) - np.maximum(edges[:-1, None], cells)
    weights = (overlap.clip(0) * size / side).astype(np.float32)
    return (weights @ images.astype(np.float32) @ weights.T / white).clip(0, 1)
