"""K-FAC's time per step beside kfac-jax's and Adam's, on Fashion-MNIST.

    python -m tests.benchmarks.kfac_speed [--peer PYTHON]

kfac-jax 0.0.8 needs JAX 0.9, so each side is a process, and `--peer` names a Python that has it.
The sides share their weights, batches and settings, and take turns.
"""

import argparse
import contextlib
import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import lopt
from tests.benchmarks import kfac_networks
from tests.benchmarks.timing import interleave, machine


def compare(name, pythons, rounds, folder):
    network, (x, y) = (
        kfac_networks.NETWORKS[name],
        lopt.datasets.load("fashion-mnist").split("train"),
    )
    file, count = Path(folder) / f"{name}.npz", 20 * network.batch_size
    np.savez(file, x=np.asarray(x)[:count], y=np.asarray(y)[:count].astype(np.int32))
    replies = {}

    def start(side, python):
        command = [python, kfac_networks.__file__, side, name, file]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

        def one_round():
            print(file=process.stdin, flush=True)
            replies[side] = process.stdout.readline().split()
            if not replies[side]:
                sys.exit(f"The {side} side stopped; its error is above.")

        return one_round

    with contextlib.ExitStack() as stack:
        sides = {}
        for side, python in pythons.items():
            sides[side] = start(side, python)
            # A side's BLAS threads spin for a while after its turn, which must not cost the next.
            sides[f"after {side}"] = lambda: time.sleep(0.15)
        seconds = interleave(sides, rounds)
    for side, (version, loss) in replies.items():
        step, ratio = 1e3 * seconds[side] / network.steps_per_round, seconds[side] / seconds["lopt"]
        print(f"{name:12}{side:10}{step:8.2f} ms {ratio:5.2f} x lopt   loss {loss}, JAX {version}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a Python that has kfac-jax; by default this one, if it has")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--network", choices=kfac_networks.NETWORKS)
    options = parser.parse_args()
    pythons = {"lopt": sys.executable, "adam": sys.executable}
    if options.peer or importlib.util.find_spec("kfac_jax"):
        pythons["kfac-jax"] = options.peer or sys.executable
    else:
        print("kfac-jax is left out: name a Python that has it with --peer.")
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.network] if options.network else kfac_networks.NETWORKS:
            compare(name, pythons, options.rounds, folder)


if __name__ == "__main__":
    main()
