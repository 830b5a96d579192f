"""A model's curvature: likelihoods, the finding of layers, and blocks. It knows no optimizer."""
