"""Estimators of the gradient of an unroll's loss in its meta-parameters."""
