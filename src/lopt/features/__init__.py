"""The parts that learned optimizers are built from."""

from lopt.features.averages import FactoredMoments, Momenta
from lopt.features.losses import LossFeatures
from lopt.features.network import per_parameter
from lopt.features.progress import progress_features, time_features
from lopt.features.recurrent import LSTM
from lopt.features.statistics import tensor_statistics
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
