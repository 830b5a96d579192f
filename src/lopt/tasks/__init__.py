"""The built-in tasks."""

from lopt.tasks.classification import ImageMLP
from lopt.tasks.synthetic import Quadratics

__all__ = ["ImageMLP", "Quadratics"]
