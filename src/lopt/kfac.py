"""K-FAC's blocks, and its learnable schedule."""

from lopt.curvature.blocks import AbstractBlock, Diagonal, Generic, Kronecker, Tokens
from lopt.optimizers.kfac.settings import LearnableSchedule

__all__ = ["AbstractBlock", "Diagonal", "Generic", "Kronecker", "LearnableSchedule", "Tokens"]
