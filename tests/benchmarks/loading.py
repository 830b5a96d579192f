"""How long data takes to load: `python -m tests.benchmarks.loading`.

It needs Fashion-MNIST on this machine. Times are CPU seconds, after the imports.
"""

import functools
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from lopt.datasets import from_file, load
from tests.benchmarks.timing import machine
from tests.datasets.fashion import fashion_mnist_folder


def write_tables(folder):
    """The same 20,000 rows of 41 numbers, as plain CSV, with decimal commas, and with labels."""
    rng = np.random.default_rng(0)
    plain, european = folder / "plain.csv", folder / "european.csv"
    np.savetxt(plain, rng.normal(size=(20_000, 41)), "%.6f", ",")
    european.write_text(plain.read_text().replace(",", ";").replace(".", ","))
    labelled = folder / "labelled.csv"
    labelled.write_text(plain.read_text().replace("\n", ",cat\n"))
    return plain, european, labelled


def main(folder):
    os.environ["LOPT_CACHE_DIR"] = str(folder / "cache")
    fashion = functools.partial(load, "fashion-mnist", folder=fashion_mnist_folder())
    sides = {
        "digits": lambda: load("digits"),
        "fashion-mnist, size 8, first time": lambda: fashion(8),
        "fashion-mnist, size 8, cached": lambda: fashion(8),
        "fashion-mnist, full size": fashion,
    }
    for path in write_tables(folder):
        sides[f"{path.name}, {path.stat().st_size / 1e6:.0f} MB"] = lambda p=path: from_file(p)
    seconds = {name: [] for name in sides}
    for _ in range(5):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for name, run in sides.items():
            start = time.process_time()
            jax.block_until_ready(run())
            seconds[name].append(time.process_time() - start)
    print(machine())
    for name, times in seconds.items():
        print(f"{name:36}{statistics.median(times):6.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
