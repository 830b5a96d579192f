"""Measures finished optimizers: on several seeds, against tuned baselines, or for validation."""
