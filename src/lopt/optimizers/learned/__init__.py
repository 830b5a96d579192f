"""Optimizers whose weights are meta-trained."""
