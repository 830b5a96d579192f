"""Estimates and inverts a model's curvature, layer by layer. It knows of no optimizer.

`likelihoods` gives the curvature of the loss in the model's outputs. `traced_model` and `jaxprs`
find what the model does with each parameter, and `layers` groups the parameters and gives each
group one of the `blocks`. `estimation` fills the blocks from a batch, with the help of `signals`,
`padding` and `shards`. `streaming` does so over a data set, to make the `Curvature` in `operator`.
"""
