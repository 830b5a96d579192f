"""The parts with which to adjust `lopt.KFAC`: its curvature blocks, and a learnable schedule."""

from lopt.curvature.blocks import AbstractBlock, Diagonal, Generic, Kronecker, Tokens
from lopt.optimizers.kfac.settings import LearnableSchedule

__all__ = ["AbstractBlock", "Diagonal", "Generic", "Kronecker", "LearnableSchedule", "Tokens"]
