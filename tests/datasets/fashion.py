"""The real Fashion-MNIST for any test that needs it. It is never downloaded."""

import functools
import os
from pathlib import Path

import pytest

import lopt
from lopt.datasets.named import SYSTEM_DIR


def fashion_mnist_folder():
    """Where the files are. Without them the test is skipped, or fails if `CI` is set."""
    for root in filter(None, (os.environ.get("LOPT_DATA_DIR"), SYSTEM_DIR)):
        if any((Path(root) / "fashion-mnist").glob("*-ubyte*")):
            return Path(root) / "fashion-mnist"
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop("Fashion-MNIST is missing: install dataset-fashion-mnist, or set LOPT_DATA_DIR.")


@functools.cache
def fashion_mnist(size=8):
    return lopt.datasets.load("fashion-mnist", size, folder=fashion_mnist_folder())
