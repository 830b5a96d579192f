"""Finds a model's layers by following its parameters through its jaxpr.

`graph` turns the jaxpr into a graph, `uses` follows each parameter through it, `products` brings
every use as a weight to one form, and `roles` decides what each parameter is. `replay` then
evaluates the graph again, to record what goes into and out of each layer.

Nothing else in lopt reads a jaxpr, so this is the part that a JAX release can break.
"""
