"""lopt's optimizers for PyTorch. Only `FromJax` imports JAX, and only `TrainerCallback` imports
`transformers`.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
