"""Optimizers, which turn gradients into updates and know nothing of tasks.

`optimizer.py` has the base class, and `optax_bridge.py` converts to and from optax. The learned
optimizers are in `learned/`, those of other authors in `published/`, and plain SOAP in `soap/`.
"""
