"""The data sets that need no files of their own: they come with scikit-learn or with Python."""

import importlib.util
from pathlib import Path

import numpy as np

from lopt.datasets.arrays import from_arrays
from lopt.datasets.dataset import Dataset
from lopt.datasets.images import to_pixels
from lopt.datasets.text import from_string

# Each table's files in scikit-learn, their delimiter, and the lines above their rows.
_TABLES = {
    "digits": (["digits.csv.gz"], ",", 0),
    "breast-cancer": (["breast_cancer.csv"], ",", 1),
    "wine": (["wine_data.csv"], ",", 1),
    "diabetes": (["diabetes_data_raw.csv.gz", "diabetes_target.csv.gz"], None, 0),
}


def digits(size: int | None) -> Dataset:
    x, y = _read_table("digits")
    images = x.astype(np.uint8).reshape(-1, 1, 8, 8)
    return from_arrays(to_pixels(images, 16, size), y, kind="classes")


def table(name: str) -> Dataset:
    kind = "values" if name == "diabetes" else "classes"
    return from_arrays(*_read_table(name), kind=kind, standardise=True)


def two_moons() -> Dataset:
    """Two interlocking half circles of radius 1, blurred by normal noise of deviation 0.1."""
    angles = np.linspace(0, np.pi, 1000)
    upper = np.column_stack([np.cos(angles), np.sin(angles)])
    points = np.concatenate([upper, np.array([1, 0.5]) - upper])
    points += np.random.RandomState(0).normal(0, 0.1, points.shape)
    return from_arrays(points, np.repeat([0, 1], len(angles)), standardise=True)


def python_docs() -> Dataset:
    """The part of the language reference that `help()` shows."""
    from pydoc_data.topics import topics

    # Topics overlap. Keeping each paragraph once keeps the held-out text out of the training text.
    paragraphs = (part for topic in sorted(topics) for part in topics[topic].split("\n\n"))
    return from_string("\n\n".join(dict.fromkeys(paragraphs)))


def _read_table(name: str) -> tuple[np.ndarray, np.ndarray]:
    # Importing scikit-learn takes over a second, so its files are read directly if they are there.
    files, delimiter, skip = _TABLES[name]
    spec = importlib.util.find_spec("sklearn")
    if spec is not None and spec.origin is not None:
        paths = [Path(spec.origin).parent / "datasets" / "data" / file for file in files]
        if all(path.is_file() for path in paths):
            parts = [np.loadtxt(path, delimiter=delimiter, skiprows=skip) for path in paths]
            rows = np.column_stack(parts)
            return rows[:, :-1], rows[:, -1]
    from sklearn import datasets

    options = {"scaled": False} if name == "diabetes" else {}
    return getattr(datasets, "load_" + name.replace("-", "_"))(return_X_y=True, **options)
