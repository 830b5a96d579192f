"""A model's curvature as a matrix, and the parts with which to adjust `lopt.KFAC`."""

from lopt.curvature.blocks import AbstractBlock, Diagonal, Generic, Kronecker, Tokens
from lopt.curvature.operator import Curvature
from lopt.curvature.streaming import estimate, ggn_product
from lopt.optimizers.kfac.settings import LearnableSchedule
from lopt.optimizers.kfac.sharding import shard_state

__all__ = [
    "AbstractBlock",
    "Curvature",
    "Diagonal",
    "Generic",
    "Kronecker",
    "LearnableSchedule",
    "Tokens",
    "estimate",
    "ggn_product",
    "shard_state",
]
