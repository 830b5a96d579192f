"""Optimizers, which turn gradients into updates and know nothing of tasks.

`optimizer` has the base class, and `optax_bridge` converts to and from optax. The learned
optimizers are in `learned`, and K-FAC in `kfac`. The first pretrained architecture is in
`muon_controller`, and the second is with SOAP in `soap`. `axes` and `matrix_stacks` hand a model's
leaves to those as matrices.
"""
