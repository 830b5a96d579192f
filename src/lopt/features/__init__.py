"""The parts that learned optimizers are built from."""

from lopt.features.averages import FactoredMoments, Momenta
from lopt.features.descriptors import (
    LossFeatures,
    progress_features,
    tensor_statistics,
    time_features,
)
from lopt.features.optimizer_networks import LSTM, per_parameter
from lopt.features.tensors import init_tensors, map_stacks, stack, unstack, update_tensors

__all__ = [
    "LSTM",
    "FactoredMoments",
    "LossFeatures",
    "Momenta",
    "init_tensors",
    "map_stacks",
    "per_parameter",
    "progress_features",
    "stack",
    "tensor_statistics",
    "time_features",
    "unstack",
    "update_tensors",
]
