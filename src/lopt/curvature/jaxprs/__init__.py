"""Finds a model's layers by following its parameters through its jaxpr.

Nothing else in lopt reads a jaxpr, so this is the part that a JAX release can break.
"""
