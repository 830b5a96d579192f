"""Optimizers whose weights are meta-trained.

From the fewest weights to the most freedom: `sgd_and_adam` learns the hyperparameters of a fixed
rule, `controllers` sets them at each step, and `mlp` and `recurrent` learn the update itself.
"""
