"""Finds a model's layers by following its parameters through its jaxpr.

`graph` turns the jaxpr into a graph, and `flow` finds what a gradient reaches. `uses` follows
each parameter along that, keeping track with `views` and `parts`. `products` brings every use as a
weight to one form, `parameter_roles` decides what each parameter is, and `batch_axis` finds the
examples at each use. `replay` then evaluates the graph again, to record what goes into and out of
each layer. `reachability` says which values are computed from which, for `lopt.tasks.MuP`.

Jaxprs are not a stable interface, so this is the part of K-FAC that a JAX release can break.
"""
