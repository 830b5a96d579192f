"""The task of the recipe `width-transfer`, at any width."""

import lopt


def digits(width: int, mup: bool) -> lopt.AbstractTask:
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=(width, width), batch_size=64)
    return lopt.tasks.MuP(task) if mup else task
