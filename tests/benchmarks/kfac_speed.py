"""K-FAC's time per step beside kfac-jax's and Adam's, on Fashion-MNIST.

    python -m tests.benchmarks.kfac_speed [--peer PYTHON]

kfac-jax may need another JAX than lopt's, so each side is a process, and `--peer` names a Python
that has it. The sides share their weights, batches, method and cores, and take turns. Each runs at
the fastest of its `kfac_networks.SETTINGS`, which a short search finds for each network.
"""

import argparse
import contextlib
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from lopt.parallel.backend import available_cores, on_cpu
from tests.benchmarks import images, kfac_networks
from tests.benchmarks.timing import machine, start_all, time_at_best


def compare(name, pythons, rounds, search_rounds, folder):
    network, (x, y) = kfac_networks.NETWORKS[name], images.load().split("train")
    file, count = Path(folder) / f"{name}.npz", 20 * network.batch_size
    np.savez(file, x=np.asarray(x)[:count], y=np.asarray(y)[:count].astype(np.int32))
    first_replies = {}

    def start(entry):
        side, setting = entry
        script = [pythons[side], kfac_networks.__file__]
        command = [*script, side, setting, name, file, str(available_cores())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

        def one_round():
            print(file=process.stdin, flush=True)
            if not (reply := process.stdout.readline().split()):
                sys.exit(f"The {side} side stopped, with {setting}; its error is above.")
            return reply

        first_replies[entry] = one_round()
        return one_round

    print(name, flush=True)
    entries = [
        (side, setting)
        for side in pythons
        for setting, choices in kfac_networks.SETTINGS[side].items()
        if on_cpu() or not {"split", "alone"} & set(choices)
    ]
    with contextlib.ExitStack() as stack:
        turns = start_all(start, {entry: entry for entry in entries})
        for side, setting in entries:
            version, loss = first_replies[side, setting]
            print(f"  loss {loss} after a round, on JAX {version}  {side}: {setting}")
        # A side's BLAS threads spin for a while after its turn, which must not cost the next.
        best = time_at_best(turns, rounds, search_rounds, network.steps_per_round, pause=0.15)
    for side, (setting, seconds) in best.items():
        ratio = seconds / best["lopt"][1]
        print(f"  {side:10}{1e3 * seconds:8.2f} ms {ratio:5.2f} x lopt, with {setting}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a Python that has kfac-jax; by default this one, if it has")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--search-rounds", type=int, default=3)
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
            compare(name, pythons, options.rounds, options.search_rounds, folder)


if __name__ == "__main__":
    main()
