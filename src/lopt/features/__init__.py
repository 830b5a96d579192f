"""The parts that learned optimizers are built from."""

from lopt.features.averages import Momenta
from lopt.features.network import per_parameter
from lopt.features.progress import time_features
from lopt.features.tensors import init_tensors, update_tensors

__all__ = ["Momenta", "init_tensors", "per_parameter", "time_features", "update_tensors"]
