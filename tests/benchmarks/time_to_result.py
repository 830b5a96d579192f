"""The seconds from a cold start until the standard workload's optimizer reaches a fixed loss.

    python -m tests.benchmarks.time_to_result --peer CHECKOUT --folder DIR

The peer runs for `--steps` with Adam at five rates, and then from more seeds at the best. The
target is the median of its final losses. lopt runs with its default outer optimizer, and again with
the peer's Adam, which shows how much of the ratio is due to the implementation alone.

Every run is a new process with every core and no compiled programs. All start from the same weights
for a seed, and train the same tasks. Each saves its weights as it goes, and those are scored
afterwards, on problems that no run has met. Runs that `--folder` already has are not repeated.
"""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RATES = [1e-3, 3e-3, 1e-2, 3e-2, 1e-1]


def train(side, rate, seed, steps, file, began, *for_peer):
    """One run, in this process. It saves the steps, seconds and weights at every 5% more steps."""
    advance = _start_peer(rate, seed, *for_peer) if side == "peer" else _start_lopt(rate, seed)
    marks, rows = np.unique(np.geomspace(10, int(steps), 96).round().astype(int)).tolist(), []
    for before, step in itertools.pairwise([0, *marks]):
        weights = np.concatenate([np.ravel(x) for x in advance(step - before)])
        rows.append([step, time.time() - float(began), *weights])
    np.save(file, rows)


def _start_lopt(rate, seed):
    import jax

    import lopt
    from lopt.recipes.reading import read_recipe
    from lopt.recipes.sections import build_plan
    from lopt.runs.compiled import CompiledTrainer

    lopt.use_cpu_cores()
    adam = f'trainer.outer_optimizer={{type = "optax.adam", learning_rate = {rate}}}'
    plan = build_plan(read_recipe("fashion-mnist", [adam] * (rate != "default"), seed=int(seed)))
    compiled = CompiledTrainer(plan)
    compiled.start(plan.meta)

    def advance(count):
        compiled.advance(count)
        return [x for x in jax.tree.leaves(compiled.state.meta) if isinstance(x, jax.Array)]

    return advance


def _start_peer(rate, seed, checkout, images, first_weights, cores, setting):
    from tests.benchmarks import peer

    with np.load(first_weights) as arrays:
        weights = list(arrays.values())
    run = peer.StandardWorkload(checkout, images, 4, cores, setting, rate, seed, weights)

    def advance(count):
        for _ in range(count):
            run()
        return run.weights()

    return advance


def main():
    import equinox as eqx
    import jax
    from jax.flatten_util import ravel_pytree

    import lopt
    from lopt.parallel.backend import available_cores
    from lopt.recipes.reading import read_recipe
    from lopt.recipes.sections import build_plan
    from tests.benchmarks import peer
    from tests.benchmarks.meta_objective import scorer
    from tests.benchmarks.standard import save_images
    from tests.benchmarks.timing import machine

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", required=True, help="a checkout of google/learned_optimization")
    parser.add_argument("--folder", type=Path, required=True, help="where to keep the runs")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--setting",
        choices=peer.SETTINGS,
        default="pmap, steps_per_jit=50",
        help="the peer's fastest layout, which tests.benchmarks.standard finds",
    )
    options = parser.parse_args()
    lopt.use_cpu_cores()
    print(machine())
    options.folder.mkdir(parents=True, exist_ok=True)
    images, seeds = save_images(options.folder), range(options.seeds)
    plans = [build_plan(read_recipe("fashion-mnist", seed=seed)) for seed in seeds]
    weights, settings = eqx.partition(plans[0].meta, eqx.is_array)
    unravel, score_meta = ravel_pytree(weights)[1], scorer(plans[0].trainer)

    def score(row):
        return score_meta(eqx.combine(unravel(row[2:].astype(np.float32)), settings))

    def run(side, rate, seed):
        file, first = options.folder / f"{side}-{rate}-{seed}.npy", options.folder / "first.npz"
        if not file.exists():
            np.savez(first, *jax.tree.leaves(eqx.filter(plans[seed].meta, eqx.is_array)))
            for_peer = options.peer, images, first, available_cores(), options.setting
            arguments = side, rate, seed, options.steps, file, time.time(), *for_peer
            code = (
                f"from tests.benchmarks.time_to_result import train; train{(*map(str, arguments),)}"
            )
            with tempfile.TemporaryDirectory() as cache:
                cold = {"JAX_COMPILATION_CACHE_DIR": cache, "LOPT_CACHE_DIR": cache}
                subprocess.run([sys.executable, "-c", code], env=os.environ | cold, check=True)
        return np.load(file)

    losses = {rate: score(run("peer", rate, 0)[-1]) for rate in RATES}
    best = min(losses, key=losses.get)
    print("The peer's final losses:", ", ".join(f"{x:.4g} at {r}" for r, x in losses.items()))
    target = statistics.median(score(run("peer", best, seed)[-1]) for seed in seeds)
    print(f"The target is {target:.4g}.", flush=True)
    medians = []
    for side, rate in ("peer", best), ("lopt", "default"), ("lopt", best):
        found = [_first_at_target(run(side, rate, seed), score, target) for seed in seeds]
        medians.append(statistics.median(seconds for _, seconds in found))
        each = "; ".join(f"{step:.0f} steps in {seconds:.1f} s" for step, seconds in found)
        ratio = medians[0] / medians[-1]
        print(
            f"{side} at {rate}: {medians[-1]:.1f} s, {ratio:.1f} times as fast ({each})", flush=True
        )


def _first_at_target(rows, score, target):
    return next((row[:2] for row in rows if score(row) <= target), (math.inf, math.inf))


if __name__ == "__main__":
    main()
