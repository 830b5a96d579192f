"""Runs at least 10 times as long as meta-training's longest, 3,000 steps, or 4 times as wide as
its widest: 160 for a dense layer, 64 for a transformer. Each entry makes a task and its length."""

from lopt import tasks
from recipes.pretraining import distorted_digits, teacher


def _digits():
    return distorted_digits(seed=8)


def _values():
    return teacher(16, 4, 0.05, seed=8)


TASKS = {
    "Classifier, 64 wide": lambda: (tasks.ImageMLP(_digits(), (64, 64), 32), 30_000),
    "Regression, 32 wide": lambda: (tasks.RegressionMLP(_values(), (32, 32, 32), 64), 100_000),
    "Transformer, 16 wide": lambda: (tasks.CharTransformer(width=16, length=8), 30_000),
    "Classifier, 1,024 wide": lambda: (tasks.ImageMLP(_digits(), (1024, 1024), 128), 100),
    "Regression, 4,096 wide": lambda: (tasks.RegressionMLP(_values(), (4096,), 64), 2000),
    "Transformer, 256 wide": lambda: (tasks.CharTransformer(width=256, heads=4), 200),
}
