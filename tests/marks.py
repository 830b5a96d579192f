import pytest


def slow_except(fast, values):
    """A test's parameters, of which the default run takes only those in `fast`."""
    return [x if x in fast else pytest.param(x, marks=pytest.mark.slow) for x in values]
