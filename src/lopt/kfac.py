"""K-FAC's blocks, state and learnable schedule."""

from lopt.optimizers.kfac.blocks import AbstractBlock, Diagonal, Generic, Kronecker, Tokens
from lopt.optimizers.kfac.factors import Symmetric
from lopt.optimizers.kfac.layout import Layer
from lopt.optimizers.kfac.schedules import LearnableSchedule
from lopt.optimizers.kfac.state import KFACState, KFACStats

__all__ = [
    "AbstractBlock",
    "Diagonal",
    "Generic",
    "KFACState",
    "KFACStats",
    "Kronecker",
    "Layer",
    "LearnableSchedule",
    "Symmetric",
    "Tokens",
]
