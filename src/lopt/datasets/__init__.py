"""Data sets: named ones, and the user's own arrays, tables and text."""

from lopt.datasets.dataset import Dataset
from lopt.datasets.named import load

__all__ = ["Dataset", "load"]
