"""Estimates and inverts a model's curvature, layer by layer. It knows of no optimizer.

`lopt.likelihoods` gives the curvature of the loss in the model's outputs. `traced_model` uses
`lopt.kfac.finder` to find what the model does with each of its `parameters`, and `layers` groups
those and gives each group one of the `blocks`. `estimation` fills the blocks from a batch, with the
help of `signals` and `padding`, and `inversion` inverts them. `streaming` fills them from a whole
data set, with the help of `heads`, `inference` and `spectra`, to make `operator.Curvature`.
"""
