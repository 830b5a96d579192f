"""The seconds from a cold start until a learned optimizer is as good as the peer's final one.

    python -m tests.benchmarks.time_to_result --peer CHECKOUT --folder DIR [--workloads NAME ...]

The peer has PES and Adam. Its `sigma`, its rate, whether that decays, and the learned optimizer's
two scales are tuned one at a time, on a seed that is not reported. Those runs use lopt's PES, which
is the same estimator and takes less time. lopt then runs like for like, with all the peer's
settings; and with NRES and nothing but its defaults.

Every timed run is a new process with every core and no compiled programs. All start from the same
weights for a seed, and train the same tasks. Each saves its weights as it goes, and those are
scored afterwards, on problems that no run has met. A side's time is when its loss, as a mean over
the seeds, first comes as near the peer's last as 1% of that, or of the peer's progress if that is
less. Runs that `--folder` has are not repeated.
"""

import argparse
import functools
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

STEPS = {"images": 1000, "transformer": 800}
# lopt may take this many times the peer's steps.
ALLOWANCE = 1.25
TUNING_SEED = 100
GRID = {
    "sigma": [0.003, 0.01, 0.03, 0.1, 0.3],
    "rate": [0.001, 0.003, 0.01, 0.03, 0.1],
    "final_share": [0.1, 1.0],
    "scale": [0.001, 0.01],
}
FIRST_GUESS = {"sigma": 0.03, "rate": 0.01, "final_share": 0.1, "scale": 0.01}


def outer_adam(workload, rate, final_share):
    """Adam, whose rate falls along a cosine to `final_share` of itself, and then stays there."""
    import optax

    return optax.adam(optax.cosine_decay_schedule(rate, STEPS[workload], final_share))


def make_unrolls(workload):
    """Each of a workload's unrolls, with its number of problems and its window."""
    import lopt

    if workload == "transformer":
        task = lopt.tasks.CharTransformer(width=16, length=16, batch_size=8)
        return [(lopt.InnerTraining(task, lopt.LogUniformSchedule(50, 150)), 8, 20)]
    images = lopt.tasks.ImageMLP(lopt.datasets.load("fashion-mnist", size=8), [32])
    schedule = lopt.LogUniformSchedule(100, 300)
    return [(lopt.InnerTraining(x, schedule), 4, 50) for x in (lopt.tasks.Quadratics(10), images)]


def make_run(workload, settings, seed):
    """A trainer and its first `meta`: with the peer's `settings`, or with none lopt's defaults."""
    import jax

    import lopt

    unrolls, key = make_unrolls(workload), jax.random.key(seed)
    if not settings:
        estimators = [lopt.NRES(x, num_tasks=count, window=window) for x, count, window in unrolls]
        return lopt.Trainer(estimators), lopt.MLPOptimizer(key=key)
    sigma, scale = settings["sigma"], settings["scale"]
    estimators = [lopt.PES(x, num_tasks=n, window=window, sigma=sigma) for x, n, window in unrolls]
    adam = outer_adam(workload, settings["rate"], settings["final_share"])
    meta = lopt.MLPOptimizer(step_scale=scale, exp_scale=scale, key=key)
    return lopt.Trainer(estimators, adam), meta


def marks(workload, side):
    """The steps after which a run saves its weights."""
    steps = STEPS[workload]
    shares = np.concatenate([np.arange(0.025, 0.5, 0.025), np.arange(0.5, ALLOWANCE + 0.01, 0.05)])
    found = (shares * steps).round().astype(int).tolist()
    return [step for step in found if step <= steps or side != "peer"]


def train(side, workload, settings, seed, file, began, for_peer):
    """One timed run, in this process. It saves the step, seconds and weights at each mark."""
    if side == "peer":
        from tests.benchmarks import peer

        advance = peer.start(workload, settings, seed, *for_peer)
    else:
        advance = _start_lopt(workload, settings, seed)
    rows = []
    for before, step in itertools.pairwise([0, *marks(workload, side)]):
        weights = np.concatenate([np.ravel(x) for x in advance(step - before)])
        rows.append([step, time.time() - began, *weights])
    np.save(file, rows)


def _start_lopt(workload, settings, seed):
    import jax

    import lopt

    lopt.use_cpu_cores()
    trainer, meta = make_run(workload, settings, seed)
    state = trainer.init(meta, jax.random.key(seed))

    def advance(count):
        nonlocal state
        for index in range(count):
            state, metrics = trainer.step(state)
            if index % 16 == 15:  # Several CPU devices deadlock if too many steps are queued.
                metrics["loss"].block_until_ready()
        return [x for x in jax.tree.leaves(state.meta) if isinstance(x, jax.Array)]

    return advance


@functools.cache
def _scorer(workload):
    from tests.benchmarks.meta_objective import scorer

    return scorer(make_run(workload, {}, 0)[0])


def tune(workload, folder):
    """The peer's best settings: each is moved along its grid for as long as that helps."""
    import lopt

    file = folder / f"{workload}-tuning.json"
    losses = json.loads(file.read_text()) if file.exists() else {}

    def loss(settings):
        if (name := json.dumps(settings)) not in losses:
            run = make_run(workload, settings, TUNING_SEED)
            try:
                result = lopt.run(*run, steps=STEPS[workload], seed=TUNING_SEED, progress=False)
                losses[name] = _scorer(workload)(result.meta)
            except ValueError:  # It diverged.
                losses[name] = math.inf
            file.write_text(json.dumps(losses))
            print(f"  tried {name}: {losses[name]:.4g}", flush=True)
        return losses[name]

    best = FIRST_GUESS
    for (name, values), direction in itertools.product(GRID.items(), (1, -1)):
        while 0 <= (index := values.index(best[name]) + direction) < len(values):
            if loss(best | {name: values[index]}) >= loss(best):
                break
            best = best | {name: values[index]}
    return best


def timed_run(side, workload, settings, seed, options):
    """The rows that `train` saves, from a new process."""
    import equinox as eqx
    import jax

    from lopt.parallel.backend import available_cores
    from tests.benchmarks import peer

    file = options.folder / f"{workload}-{side}-{seed}.npy"
    if not file.exists():
        first = eqx.filter(make_run(workload, settings, seed)[1], eqx.is_array)
        np.savez(weights := options.folder / "first.npz", *jax.tree.leaves(first))
        data = peer.save_data(workload, options.folder)
        for_peer = options.peer, str(data), str(weights), available_cores()
        arguments = side, workload, settings, seed, str(file), time.time(), for_peer
        code = f"from tests.benchmarks.time_to_result import train; train{arguments}"
        with tempfile.TemporaryDirectory() as cache:
            cold = {"JAX_COMPILATION_CACHE_DIR": cache, "LOPT_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", code], env=os.environ | cold, check=True)
    return np.load(file)


def compare(workload, options):
    import equinox as eqx
    from jax.flatten_util import ravel_pytree

    tuned = tune(workload, options.folder)
    print(f"{workload}: the peer's best settings are {tuned}", flush=True)
    if options.only_tune:
        return
    sides = {"peer": tuned, "like for like": tuned, "defaults": {}}
    runs = {side: [] for side in sides}
    for seed, side in itertools.product(range(options.seeds), sides):
        runs[side].append(timed_run(side, workload, sides[side], seed, options))

    def mean_loss(side, mark):
        weights, rest = eqx.partition(make_run(workload, sides[side], 0)[1], eqx.is_array)
        unravel, score = ravel_pytree(weights)[1], _scorer(workload)
        metas = (eqx.combine(unravel(x[mark, 2:].astype(np.float32)), rest) for x in runs[side])
        return np.mean(list(map(score, metas)))

    last = mean_loss("peer", -1)
    first = _scorer(workload)(make_run(workload, tuned, 0)[1])
    target = last + 0.01 * min(last, first - last)
    print(f"  The peer goes from {first:.4g} to {last:.4g}.")
    reached = {
        side: next((i for i in range(len(rows[0])) if mean_loss(side, i) <= target), None)
        for side, rows in runs.items()
    }

    def describe(side, mark):
        step, seconds = np.median([x[mark, :2] for x in runs[side]], 0)
        peers = np.median([x[reached["peer"], 1] for x in runs["peer"]])
        return f"{step:.0f} steps in {seconds:.1f} s, {peers / seconds:.1f} times as soon"

    for side, mark in reached.items():
        there = "never there" if mark is None else describe(side, mark)
        print(f"  {side}: {there}. It ends at {mean_loss(side, -1):.4g}.", flush=True)
    # The two sides then differ only in their random numbers, so this ratio has the least noise.
    print(f"  like for like, for the peer's steps: {describe('like for like', reached['peer'])}.")


def main():
    import lopt
    from tests.benchmarks.timing import machine

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", required=True, help="a checkout of google/learned_optimization")
    parser.add_argument("--folder", type=Path, required=True, help="where to keep the runs")
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only-tune", action="store_true", help="stop before anything is timed")
    options = parser.parse_args()
    lopt.use_cpu_cores()
    print(machine())
    options.folder.mkdir(parents=True, exist_ok=True)
    for workload in options.workloads:
        compare(workload, options)


if __name__ == "__main__":
    main()
