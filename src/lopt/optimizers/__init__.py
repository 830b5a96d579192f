"""Optimizers: the base class, the optax bridge, learned optimizers and K-FAC."""
