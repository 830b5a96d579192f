"""Optimizers, which turn gradients into updates and know nothing of tasks.

`optimizer` has the base class, and `optax_bridge` converts to and from optax. The learned
optimizers are in `learned`, the architecture of the pretrained one in `muon_controller`, and K-FAC
in `kfac`.
"""
