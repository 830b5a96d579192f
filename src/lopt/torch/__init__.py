"""The pretrained optimizer for PyTorch. Nothing here imports JAX."""

from lopt.torch.optimizer import Pretrained

__all__ = ["Pretrained"]
