"""The parts that learned optimizers are built from.

A learned optimizer keeps moving averages of each tensor's gradient (`Momenta`, `FactoredMoments`),
describes the run by numbers of order one (`time_features`, `LossFeatures` and others), and feeds
both to a small network (`per_parameter`, `LSTM`). `init_tensors` and `update_tensors` apply such a
rule, written for one tensor, to a whole model, and `tensor_roles` tells the rule what its tensor
is.
"""

from lopt.features.averages import FactoredMoments, Momenta
from lopt.features.descriptors import (
    LossFeatures,
    progress_features,
    tensor_statistics,
    time_features,
)
from lopt.features.optimizer_networks import LSTM, per_parameter
from lopt.features.roles import TensorRole, tensor_roles
from lopt.features.tensors import by_path, init_tensors, map_stacks, stack, unstack, update_tensors

__all__ = [
    "LSTM",
    "FactoredMoments",
    "LossFeatures",
    "Momenta",
    "TensorRole",
    "by_path",
    "init_tensors",
    "map_stacks",
    "per_parameter",
    "progress_features",
    "stack",
    "tensor_roles",
    "tensor_statistics",
    "time_features",
    "unstack",
    "update_tensors",
]
