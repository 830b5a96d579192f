"""Meta-training and evaluation, free of any input and output."""
