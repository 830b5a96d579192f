"""Estimates the gradient of an unroll's loss in its meta-parameters.

`estimator.py` averages over problems. `windows.py` and `episodes.py` run one problem, for a window
or for a whole episode, through the `BoundUnroll` of `bound_unroll.py`. Nothing here knows of tasks
or optimizers.
"""
