"""Optimizers, which turn gradients into updates and know nothing of tasks.

`optimizer` has the base class, and `optax_bridge` converts to and from optax. The learned
optimizers are in `learned`, and K-FAC in `kfac`. The pretrained architecture is `auto_soap`, and
plain SOAP is in `soap`. `matrix_stacks` hands a model's leaves to those as matrices.
"""
