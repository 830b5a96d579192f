"""K-FAC's blocks and state, for those who choose blocks or write their own."""

from lopt.optimizers.kfac.blocks import AbstractBlock, Diagonal, Generic, Kronecker, Tokens
from lopt.optimizers.kfac.layout import Layer
from lopt.optimizers.kfac.state import KFACState, KFACStats

__all__ = [
    "AbstractBlock",
    "Diagonal",
    "Generic",
    "KFACState",
    "KFACStats",
    "Kronecker",
    "Layer",
    "Tokens",
]
