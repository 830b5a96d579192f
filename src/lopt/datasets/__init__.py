"""Data sets: named ones, and the user's own arrays, tables, text, tokens and other sources."""

from lopt.datasets.arrays import from_arrays
from lopt.datasets.dataset import Dataset
from lopt.datasets.files import from_file, from_text
from lopt.datasets.named import load
from lopt.datasets.sources import from_source
from lopt.datasets.tokens import from_tokens

__all__ = ["Dataset", "from_arrays", "from_file", "from_source", "from_text", "from_tokens", "load"]
