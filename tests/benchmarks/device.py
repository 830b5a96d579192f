"""Checks and times lopt on whatever device JAX finds, and writes one file of results.

    python -m tests.benchmarks.device [--out FILE] [--peer CHECKOUT] [--kfac-peer PYTHON]

It runs the numerical tests, and then the standard, apply and K-FAC benchmarks, one after another.
It downloads nothing. Each part is stopped at its limit, and the limits add up to ten minutes.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from lopt.parallel.backend import available_cores

NUMERICAL_TESTS = [
    f"tests/{name}" for name in ("curvature", "estimators", "features", "optimizers", "training")
]
# Several processes share the device, so none may reserve most of its memory.
VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "LOPT_RANDOM_IMAGES": "1"}


def parts(options):
    """Each part's limit in seconds, and the module that it runs with its arguments."""
    peer = ["--peer", options.peer] if options.peer else []
    kfac_peer = ["--peer", options.kfac_peer] if options.kfac_peer else []
    workers, short = str(min(available_cores(), 16)), ["--rounds", "5", "--search-rounds", "2"]
    return {
        "tests": (320, ["pytest", "-q", "-n", workers, "--tb=short", *NUMERICAL_TESTS]),
        "standard": (100, ["tests.benchmarks.standard", *short, *peer]),
        "apply": (70, ["tests.benchmarks.apply", "--models", "transformer", *short, *peer]),
        "kfac": (110, ["tests.benchmarks.kfac_speed", "--rounds", "4", *kfac_peer]),
    }


def run_part(limit, arguments, file):
    """Appends the part's output to `file`, and returns how it ended."""
    command, variables = [sys.executable, "-u", "-m", *arguments], os.environ | VARIABLES
    process = subprocess.Popen(
        command, stdout=file, stderr=subprocess.STDOUT, env=variables, start_new_session=True
    )
    try:
        return "failed" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("device-results.txt"))
    parser.add_argument("--peer", help="a checkout of google/learned_optimization")
    parser.add_argument("--kfac-peer", help="a Python that has kfac-jax")
    parser.add_argument("--only", nargs="+", choices=["tests", "standard", "apply", "kfac"])
    options = parser.parse_args()
    outcomes = []
    with options.out.open("w") as file:
        for name, (limit, arguments) in parts(options).items():
            if options.only and name not in options.only:
                continue
            print(f"== python -m {' '.join(arguments)}", file=file, flush=True)
            start = time.perf_counter()
            outcomes.append(run_part(limit, arguments, file))
            line = f"{name}: {outcomes[-1]} after {time.perf_counter() - start:.0f} s"
            print(f"== {line}\n", file=file, flush=True)
            print(line, flush=True)
    print(f"The results are in {options.out}.")
    sys.exit(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
