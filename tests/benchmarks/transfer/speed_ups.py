"""Scores optimizers on a suite by held-out loss, as speed-up over each task's best tuned baseline.

    python -m tests.benchmarks.transfer.speed_ups validation [OPTIMIZER ...] [--tasks NAME ...]

An optimizer is a saved file, the name of a pretrained one, or `rule` for the newest before its
meta-training. AdamW, Muon and SOAP are tuned as `lopt.compare` tunes them, on the validation split
and a seed of their own. The best is tuned again for half and for twice the steps. All figures are
from the test split, on other seeds. The suite `v2` is the twelve tasks on which v2 was tested, and
there v2 is the baseline.

Tuning takes many hours, so its runs are kept with the source, in `baselines/`. A second call goes
on from the first. With `--rates-only` the baselines' search is cut short, which flatters the rest.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from step_size_objective import train

import lopt
from lopt.evaluation import search
from lopt.evaluation.baselines import BASELINES
from lopt.evaluation.speed_up import lengths_to_run, speed_up
from lopt.unrolls import descent
from tests.benchmarks.transfer import figure, suites, unseen
from tests.benchmarks.transfer.cores import pinned_pool
from tests.benchmarks.transfer.tables import print_table

SUITES = {"validation": suites.VALIDATION, "test": suites.TEST}
SUITES["v2"] = {name: suites.VALIDATION[name] for name in unseen.TASKS}
BASELINES_FOLDER = Path(__file__).with_name("baselines")
TUNED, TUNING_SEED = ("adamw", "muon", "soap"), 100
# The optimizers that also need no tuning, each at one rate for all tasks.
RIVALS = {"schedule-free": 0.01, "prodigy": 1.0, "soap": 0.016}


@eqx.filter_jit
def _train(task, make, num_steps, argument, key):
    return train(make(num_steps, argument), task, num_steps, key)._replace(optimizer_state=None)


def _as_given(num_steps, optimizer):
    return optimizer


@eqx.filter_jit
def _held_out_losses(task, state, num_batches):
    """Every final model of a task is scored on the same batches."""

    def mean_loss(split, seed):
        keys = jr.split(jr.key(seed), num_batches)
        return jax.lax.map(lambda key: descent.score(task, state, split, key)[0], keys).mean()

    return mean_loss("valid", 12345), mean_loss("test", 54321)


@functools.cache
def _maker(name):
    """One function for each baseline, since another would be compiled anew."""
    return lambda num_steps, setting: lopt.FromOptax(BASELINES[name].make(setting, num_steps))


class KeptRuns:
    """The runs of one task. Each gives a validation loss and a test loss, and is made only once."""

    def __init__(self, name, case, folder):
        self.case, (self.task, self.num_steps) = case, case.make()
        file = re.sub(r"\W+", "-", name.replace(",", "").lower()) + ".jsonl"
        self.baselines_file, self.others_file = BASELINES_FOLDER / file, folder / file
        self.known = {}
        for path in filter(Path.exists, (self.baselines_file, self.others_file)):
            self.known |= dict(map(json.loads, path.read_text().splitlines()))

    def of_baseline(self, name, setting, num_steps, seed):
        label = " ".join([name, *(f"{key}={x:.3g}" for key, x in sorted(setting.items()))])
        argument = jax.tree.map(jnp.float32, setting)
        return self._run(self.baselines_file, label, _maker(name), argument, num_steps, seed)

    def of_v2(self, num_steps, seed):
        optimizer = lopt.pretrained("v2")
        return self._run(self.baselines_file, "v2", _as_given, optimizer, num_steps, seed)

    def of_optimizer(self, optimizer, seed):
        label = hashlib.sha256(repr(jax.tree.structure(optimizer)).encode())
        for leaf in jax.tree.leaves(optimizer):
            label.update(np.asarray(leaf).tobytes())
        label = f"{type(optimizer).__name__} {label.hexdigest()[:12]}"
        return self._run(self.others_file, label, _as_given, optimizer, self.num_steps, seed)

    def _run(self, file, label, make, argument, num_steps, seed):
        name = f"{label} steps={num_steps} seed={seed}"
        if name not in self.known:
            state = _train(self.task, make, num_steps, argument, jr.key(seed))
            # A long run tends to have small batches, so it takes more of them to score it.
            losses = _held_out_losses(self.task, state, min(max(self.num_steps // 4, 32), 4096))
            self.known[name] = [float(f"{x:.6g}") if jnp.isfinite(x) else None for x in losses]
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a") as stream:
                print(json.dumps([name, self.known[name]]), file=stream)
        return [math.inf if loss is None else loss for loss in self.known[name]]


class KeptTrials:
    """What `search.find_best` needs of `Trials`, for one baseline and one length of `KeptRuns`."""

    def __init__(self, runs, name, num_steps):
        self._run = functools.partial(runs.of_baseline, name, num_steps=num_steps, seed=TUNING_SEED)
        self.settings = []

    def score(self, setting, measure):
        if setting not in self.settings:
            self.settings.append(setting)
        return self._run(setting)[0]

    def best(self, measure):
        return min(self.settings, key=lambda setting: self._run(setting)[0])


def tune(runs, name, num_steps, rates_only, start=None):
    """A baseline's best setting. Weight decay is always tuned where the model can overfit."""
    baseline = BASELINES[name]
    start = start or baseline.setting(10**-2)
    choices = {
        key: values
        for key, values in baseline.choices.items()
        if (runs.case.can_overfit if key == "weight_decay" else not rates_only)
    }
    baseline = dataclasses.replace(baseline, choices=choices)
    trials = KeptTrials(runs, name, num_steps)
    return search.find_best(baseline, trials, "valid", None, 1, start)


def reference(runs, seeds, rates_only):
    """The name of the best tuned baseline, and its test losses by the length of the run."""

    def losses(name, setting, num_steps):
        return np.array([runs.of_baseline(name, setting, num_steps, seed)[1] for seed in seeds])

    settings = {name: tune(runs, name, runs.num_steps, rates_only) for name in TUNED}
    best = min(TUNED, key=lambda name: losses(name, settings[name], runs.num_steps).mean())
    by_length = {runs.num_steps: losses(best, settings[best], runs.num_steps)}
    for length in set(lengths_to_run(runs.num_steps)) - {runs.num_steps}:
        by_length[length] = losses(
            best, tune(runs, best, length, rates_only, settings[best]), length
        )
    return BASELINES[best].name, by_length


class Found(NamedTuple):
    best: str
    speed_ups: dict[str, float]
    losses: dict[str, float]


def measure(name, options):
    """The best baseline on one task, each optimizer's speed-up over it, and their mean losses."""
    runs, seeds = KeptRuns(name, SUITES[options.suite][name], options.results), range(options.seeds)
    if options.suite == "v2":
        best, lengths = "v2", lengths_to_run(runs.num_steps)
        by_length = {n: np.array([runs.of_v2(n, seed)[1] for seed in seeds]) for n in lengths}
    else:
        best, by_length = reference(runs, seeds, options.rates_only)
    losses = {}
    for label in options.optimizers:
        load = lopt.load if label.endswith(".eqx") else lopt.pretrained
        optimizer = lopt.AutoSoap() if label == "rule" else load(label)
        losses[label] = [runs.of_optimizer(optimizer, seed)[1] for seed in seeds]
    for rival, rate in RIVALS.items() if options.rivals else ():
        run = functools.partial(runs.of_baseline, rival, BASELINES[rival].setting(rate))
        losses[f"{BASELINES[rival].name} at {rate:g}"] = [run(runs.num_steps, x)[1] for x in seeds]
    # A process that keeps every task's programs runs out of memory maps.
    jax.clear_caches()
    speed_ups = {x: speed_up(np.array(losses[x]), runs.num_steps, by_length)[0] for x in losses}
    means = {x: np.mean(each) for x, each in ({"Best": by_length[runs.num_steps]} | losses).items()}
    return Found(best, speed_ups, means)


def show(found):
    labels = list(next(iter(found.values())).speed_ups)
    rows = [[name, x.best, *(f"{x.speed_ups[y]:.2f}" for y in labels)] for name, x in found.items()]
    columns = np.array([list(x.speed_ups.values()) for x in found.values()]).T
    summaries = {
        "Geometric mean": lambda column: np.exp(np.log(column).mean()),
        "Median": np.median,
        "Worst": np.min,
    }
    rows += [[name, "", *(f"{f(x):.2f}" for x in columns)] for name, f in summaries.items()]
    print_table(["Task", "Best baseline", *labels], rows)
    rows = [[name, *(f"{loss:.4g}" for loss in x.losses.values())] for name, x in found.items()]
    print_table(["Held-out loss", "Best baseline", *labels], rows)

    rows = []
    for label, column in zip(labels[1:], columns[1:], strict=True):
        wins = sum(x.losses[labels[0]] < x.losses[label] for x in found.values())
        logs = np.sort(np.log(columns[0] / column))
        ratios = (f"{np.exp(x.mean()):.2f}" for x in (logs, logs[: max(len(logs) - 2, 1)]))
        rows.append([label, f"{wins} of {len(found)}", *ratios])
    if rows:
        heading = "Tasks with a lower loss", "Ratio of speed-ups", "Without its best two tasks"
        print_table([f"{labels[0]} against", *heading], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("optimizers", nargs="*")
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rivals", action="store_true")
    parser.add_argument("--rates-only", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("runs/speed-ups"))
    parser.add_argument("--figure", type=Path, help="where to draw the table")
    options = parser.parse_args()
    with pinned_pool() as pool:
        jobs = {x: pool.submit(measure, x, options) for x in options.tasks or SUITES[options.suite]}
        found = {name: job.result() for name, job in jobs.items()}
    show(found)
    if options.figure:
        figure.draw({name: x.speed_ups for name, x in found.items()}, options.figure)


if __name__ == "__main__":
    main()
