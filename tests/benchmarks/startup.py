"""Times the standard workload from the command to the end of its first outer step.

python -m tests.benchmarks.startup [--peer CHECKOUT]

Each side starts twice: cold, with an empty compilation cache, and then with what that run cached.
The first round tries each of the peer's layouts, and later rounds repeat those that won. lopt also
resizes the images when cold. The peer is handed resized images, and does not import TensorFlow,
both of which are in its favour.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lopt.parallel.backend import available_cores
from tests.benchmarks.standard import save_images
from tests.benchmarks.timing import machine

PEER = """
import sys
from tests.benchmarks import peer
print("step", float(peer.StandardWorkload(*sys.argv[1:])()), flush=True)
"""
# `steps_per_jit` is the length of a scan, so a shorter one compiles no sooner. Stacked pairs, and
# `pmap` for one half alone, only add programs to these.
LAYOUTS = ["one device, steps_per_jit=50", "pmap, steps_per_jit=50"]
STATES = ["cold", "cached"]


def until_first_step(arguments, variables):
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], env=inherited | variables, stdout=subprocess.PIPE, text=True
    ) as process:
        stepped = any(line.startswith("step ") for line in process.stdout)
        seconds = time.perf_counter() - start
        process.kill()
    if not stepped:
        sys.exit("A side stopped before its first step; its error is above.")
    return seconds


def start_lopt(folder, state):
    arguments = ["-m", "lopt", "recipe", "run", "fashion-mnist", "--out", Path(folder, state)]
    return until_first_step(arguments, {"LOPT_CACHE_DIR": str(Path(folder, "lopt"))})


def start_peer(checkout, images, folder, layout):
    arguments = ["-c", PEER, checkout, images, "4", str(available_cores()), layout]
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(Path(folder, layout)),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return until_first_step(arguments, cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a checkout of google/learned_optimization")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    layouts, times = LAYOUTS if options.peer else [], {state: {} for state in STATES}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            images = save_images(folder)
            for state, side in itertools.product(STATES, ["lopt", *layouts]):
                if side == "lopt":
                    seconds = start_lopt(folder, state)
                else:
                    seconds = start_peer(options.peer, images, folder, side)
                times[state].setdefault(side, []).append(seconds)
                print(f"  tried {seconds:5.1f} s  {state}: {side}", flush=True)
        medians = {
            state: {side: statistics.median(seconds) for side, seconds in sides.items()}
            for state, sides in times.items()
        }
        best = {state: min(layouts, key=medians[state].get, default=None) for state in STATES}
        layouts = [layout for layout in layouts if layout in best.values()]
    for state, seconds in medians.items():
        line = f"{state:7}lopt {seconds['lopt']:5.1f} s"
        if layout := best[state]:
            share = seconds["lopt"] / seconds[layout]
            line += f", {share:.2f} of the peer's {seconds[layout]:.1f} s with {layout}"
        print(line)


if __name__ == "__main__":
    main()
