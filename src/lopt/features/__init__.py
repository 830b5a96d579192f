"""The parts that learned optimizers are built from.

A learned optimizer keeps moving averages of each tensor's gradient (`Momenta`, `FactoredMoments`),
describes the run by numbers of order one (`time_features`, `LossFeatures` and others), and feeds
both to a small network (`per_parameter`, `LSTM`). `init_tensors` and `update_tensors` apply such a
rule, written for one tensor, to a whole model, and `tensor_roles` tells the rule what its tensor
is.
"""

import lazy_loader as _lazy_loader

# The exports load on first use, so that `lopt.torch` can import `tensor_layout` without JAX.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
