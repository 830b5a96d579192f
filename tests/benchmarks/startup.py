"""Times the standard workload from the command to the end of its first outer step.

python -m tests.benchmarks.startup [--peer CHECKOUT]

Cold, lopt's cache folder is empty: the images are resized and everything is compiled. The peer is
handed resized images, and does not import TensorFlow, both of which are in its favour.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.standard import save_images
from tests.benchmarks.timing import machine

PEER = """
import sys
from tests.benchmarks import peer
print("step", float(peer.standard_workload(*sys.argv[1:], 4)()), flush=True)
"""


def until_first_step(arguments, cache):
    environment, start = os.environ | {"LOPT_CACHE_DIR": str(cache)}, time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("step "))
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a checkout of google/learned_optimization")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    times = {}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            run = ["-m", "lopt", "recipe", "run", "fashion-mnist", "--out"]
            sides = {name: [*run, Path(folder, name)] for name in ["cold", "cached"]}
            if options.peer:
                sides["peer"] = ["-c", PEER, options.peer, save_images(folder)]
            for name, arguments in sides.items():
                seconds = until_first_step(arguments, Path(folder, "cache"))
                times.setdefault(name, []).append(seconds)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        share = f", {seconds / medians['peer']:.2f} of the peer's" if options.peer else ""
        print(f"{name:7}{seconds:6.1f} s{share}")


if __name__ == "__main__":
    main()
