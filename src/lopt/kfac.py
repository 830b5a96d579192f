"""K-FAC's blocks, and its learnable schedule."""

from lopt.optimizers.kfac.blocks import AbstractBlock, Diagonal, Generic, Kronecker, Tokens
from lopt.optimizers.kfac.schedules import LearnableSchedule

__all__ = ["AbstractBlock", "Diagonal", "Generic", "Kronecker", "LearnableSchedule", "Tokens"]
