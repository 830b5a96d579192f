"""The seconds that K-FAC and kfac-jax take to reach the same loss, on Fashion-MNIST.

    python -m tests.benchmarks.kfac_speed [--peer PYTHON] [--mode fisher_exact]

kfac-jax may need another JAX than lopt's, so each side is a process, and `--peer` names a Python
that has it. The sides share their weights, batches, rate, damping and cores, and take turns at
rounds of steps. Each runs at the fastest of its `kfac_networks.SETTINGS`, which a short search
finds for each network. lopt has its default periods, and kfac-jax runs with each of `PERIODS`.

The loss to reach is the one that kfac-jax has with its defaults, three quarters of the way through.
Compiling is not counted. With an exact `--mode`, the two take the same steps until their periods
differ.
"""

import argparse
import contextlib
import importlib.util
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lopt.parallel.backend import available_cores, on_cpu
from tests.benchmarks import images, kfac_networks
from tests.benchmarks.kfac_networks import NETWORKS, PERIODS, SETTINGS
from tests.benchmarks.timing import machine, start_all

# A prime, so that no period meets only a few of the batches.
NUM_BATCHES = 47


def seconds_to_reach(target, rounds):
    """From each round's seconds and loss. Within a round, the loss is taken to fall steadily."""
    seconds, losses = np.cumsum(rounds[:, 0]), np.fmin.accumulate(rounds[:, 1])
    return np.interp(-target, -losses, seconds, right=math.inf)


def compare(name, pythons, options, folder):
    network, (x, y) = NETWORKS[name], images.load().split("train")
    file, count = Path(folder) / f"{name}.npz", NUM_BATCHES * network.batch_size
    np.savez(file, x=np.asarray(x)[:count], y=np.asarray(y)[:count].astype(np.int32))

    def start(entry):
        script = [pythons[entry[0]], kfac_networks.__file__]
        command = [*script, *entry, options.mode, name, file, str(available_cores())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

        def one_round(line=""):
            print(line, file=process.stdin, flush=True)
            if not (reply := process.stdout.readline().split()):
                sys.exit(f"A side stopped, with {entry}; its error is above.")
            time.sleep(
                0.15
            )  # A side's BLAS threads spin for a while, which must not cost the next.
            return list(map(float, reply))

        one_round()
        return one_round

    def race(turns, count):
        lines = ["restart", *[""] * (count - 1)]
        rounds = np.array([[turn(line) for turn in turns.values()] for line in lines])
        return dict(zip(turns, rounds.swapaxes(0, 1), strict=True))

    print(name, flush=True)
    entries = [
        (side, setting, PERIODS[0] if side == "kfac-jax" else "")
        for side in pythons
        for setting, choices in SETTINGS[side].items()
        if on_cpu() or not choices
    ]
    with contextlib.ExitStack() as stack:
        turns = start_all(start, {entry: entry for entry in entries})
        tried = {k: x[:, 0].sum() for k, x in race(turns, options.search_rounds).items()}
        best = {side: min((x for x in entries if x[0] == side), key=tried.get) for side in pythons}
        longer = [(*best["kfac-jax"][:2], x) for x in PERIODS[1:]] if "kfac-jax" in best else []
        turns = {x: turns[x] for x in best.values()} | start_all(start, {x: x for x in longer})
        results = race(turns, options.rounds)
    reference = results[best.get("kfac-jax", best["lopt"])]
    target = reference[: max(1, 3 * options.rounds // 4), 1].min()
    ours = seconds_to_reach(target, results[best["lopt"]])
    print(f"  The loss to reach is {target:.4g}.")
    for entry, rounds in results.items():
        step = 1e3 * rounds[:, 0].mean() / network.steps_per_round
        seconds = seconds_to_reach(target, rounds)
        print(
            f"  {step:7.1f} ms a step, to {rounds[-1, 1]:.4g}; there in {seconds:5.1f} s, "
            f"{seconds / ours:.2f} of lopt's  {'; '.join(filter(None, entry))}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a Python that has kfac-jax; by default this one, if it has")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--search-rounds", type=int, default=1)
    parser.add_argument("--network", choices=NETWORKS)
    parser.add_argument("--mode", default="fisher_gradients")
    options = parser.parse_args()
    pythons = {"lopt": sys.executable, "adam": sys.executable}
    if options.peer or importlib.util.find_spec("kfac_jax"):
        pythons["kfac-jax"] = options.peer or sys.executable
    else:
        print("kfac-jax is left out: name a Python that has it with --peer.")
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.network] if options.network else NETWORKS:
            compare(name, pythons, options, folder)


if __name__ == "__main__":
    main()
