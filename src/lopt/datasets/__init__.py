"""Data sets: named ones, and the user's own arrays, tables and text."""

from lopt.datasets.arrays import from_arrays
from lopt.datasets.dataset import Dataset
from lopt.datasets.files import from_file, from_text
from lopt.datasets.named import load

__all__ = ["Dataset", "from_arrays", "from_file", "from_text", "load"]
