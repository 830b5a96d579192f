"""Compares optimizers with baselines that were tuned on other seeds."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, Literal, final

import equinox as eqx
import jax.random as jr
import numpy as np
from jaxtyping import PRNGKeyArray

from lopt.checks import check_choice, check_count, check_positive
from lopt.errors import UserError
from lopt.optimizers.optax_bridge import AnyOptimizer, as_optimizer
from lopt.runs import figures
from lopt.runs.baselines import BASELINES, Baseline
from lopt.runs.results import Comparison, TaskResults, Tuning
from lopt.runs.suite import has_predict, has_split, name_tasks
from lopt.tasks.base import AbstractTaskFamily
from lopt.training.seeds import Curves, Seeds
from lopt.training.tuning import Sweep
from lopt.unrolls import descent

Progress = Callable[[str], object]

# Set these seeds apart from each other, and from those of meta-training and of validation.
_TUNING, _REPORTING = 0x74756E65, 0x72657074


@final
class Evaluation:
    """How to compare optimizers: on which tasks, for how long, and against what.

    Each baseline's rate is tuned for each task. All then train the same tasks, from the same
    models, on the same batches: seeds that neither tuning nor meta-training has seen.

    **Arguments:**

    - `tasks`: A list of tasks or families, or a dictionary that names them.
    - `num_steps`, `num_seeds`: The length and the number of the runs, in tuning too.
    - `baselines`: Any of `"sgd"`, `"adam"`, `"adamw"`, `"muon"` and `"kfac"`.
    - `measure`: The training loss over the whole run (`"mean"`) or its last tenth (`"final"`).
    - `rates`: One grid for all the baselines, in place of their own.
    - `refine`: As for `tune`. Twice narrows half a decade to a factor of 1.33.
    - `reference`: The baseline whose final loss is the target. By default, the lowest.
    - `seed`: Chooses the seeds.
    """

    def __init__(
        self,
        tasks: Sequence[AbstractTaskFamily] | Mapping[str, AbstractTaskFamily],
        num_steps: int,
        num_seeds: int = 8,
        baselines: Sequence[str] = ("adam",),
        *,
        measure: Literal["mean", "final"] = "mean",
        rates: Sequence[float | int] | None = None,
        refine: int = 2,
        reference: str | None = None,
        seed: int = 0,
    ):
        check_count("num_steps", num_steps)
        check_count("num_seeds", num_seeds)
        check_count("refine", refine, 0)
        check_count("seed", seed, 0)
        check_choice("measure", measure, ["mean", "final"])
        self.baselines = tuple(
            dict.fromkeys([baselines] if isinstance(baselines, str) else baselines)
        )
        for name in self.baselines:
            check_choice("baselines", name, BASELINES)
        if reference is not None:
            check_choice("reference", reference, self.baselines)
        if rates is not None and len(rates) == 0:
            raise ValueError("`rates` is empty. Leave it out for each baseline's own grid.")
        for rate in rates or ():
            check_positive("rates", rate)
        self.rates = rates and tuple(sorted({float(rate) for rate in rates}))
        self.tasks, self.num_steps, self.num_seeds = name_tasks(tasks), num_steps, num_seeds
        self.measure, self.refine, self.reference, self.seed = measure, refine, reference, seed

    def compare(
        self,
        optimizers: Mapping[str, AnyOptimizer],
        progress: Progress | None = None,
        devices: Sequence[Any] | None = None,
    ) -> Comparison:
        """Runs `optimizers` as they are and the baselines tuned, telling `progress` of each."""
        if not optimizers and not self.baselines:
            raise UserError("There is nothing to compare: no optimizers and no baselines.")
        taken = {BASELINES[name].label for name in self.baselines}
        optimizers = {f"{n} (given)" if n in taken else n: o for n, o in optimizers.items()}
        # A task that an optimizer cannot even start on should not wait for hours on the others.
        for (name, optimizer), task in itertools.product(optimizers.items(), self.tasks):
            with _blame(name, task):
                descent.check_start(as_optimizer(optimizer), self.tasks[task], self.num_steps)
        progress = progress or (lambda _: None)
        tasks = [self._on_task(task, optimizers, progress, devices) for task in self.tasks]
        steps = figures.thin(np.arange(self.num_steps, dtype=float)[None])[0]
        return Comparison(self.num_steps, self.num_seeds, self.seed, self.measure, steps, tasks)

    def _on_task(
        self,
        task: str,
        optimizers: Mapping[str, AnyOptimizer],
        progress: Progress,
        devices: Sequence[Any] | None,
    ) -> TaskResults:
        splits = ["test"] if has_split(self.tasks[task], "test") else []
        seeds = Seeds(self.tasks[task], self.num_steps, self.num_seeds, None, splits, devices)
        trials, warnings = [], []
        for name, optimizer in optimizers.items():
            progress(f"{task}: running {name}")
            with _blame(name, task):
                trials.append(self._trial(name, None, partial(seeds.run, optimizer), seeds))
        for baseline in (BASELINES[name] for name in self.baselines):
            if baseline.needs_predict and not has_predict(seeds.tasks):
                warnings.append(f"{baseline.label} is left out: this task has no `predict`.")
                continue
            progress(f"{task}: tuning {baseline.label}")
            sweep = Sweep(seeds, eqx.Partial(baseline.make, self.num_steps))
            with _blame(baseline.label, task):
                tuning = self._tune(baseline, sweep)
            warnings += _doubts(baseline.label, tuning)
            run = partial(sweep.run, tuning.rate)
            trials.append(self._trial(baseline.label, tuning, run, seeds))
        reference = None if self.reference is None else BASELINES[self.reference].label
        return figures.summarise(task, trials, warnings, reference)

    def _tune(self, baseline: Baseline, sweep: Sweep) -> Tuning:
        grid = self.rates or baseline.rates
        tuned = sweep.tune(grid, self._key(_TUNING), self.measure, self.refine)
        scores = [score if math.isfinite(score) else math.nan for score in tuned.scores]
        return Tuning(baseline.description, tuned.best, list(tuned.grid), scores)

    def _trial(
        self, name: str, tuning: Tuning | None, run: Callable[..., Curves], seeds: Seeds
    ) -> figures.Trial:
        key = self._key(_REPORTING)
        curves = run(key)
        loss = np.asarray(curves.loss, np.float64)
        test = {n: np.asarray(x, np.float64) for n, x in curves.final.get("test", {}).items()}
        steps_per_device = math.ceil(self.num_seeds / seeds.mesh.size) * self.num_steps
        seconds = _time(lambda: run(key, score=False)) / steps_per_device
        return figures.Trial(name, tuning, loss, test, seconds)

    def _key(self, purpose: int) -> PRNGKeyArray:
        return jr.fold_in(jr.key(self.seed), purpose)


@contextmanager
def _blame(optimizer: str, task: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{optimizer} cannot train the task {task}: {error}") from error


def _time(run: Callable[[], Curves]) -> float:
    """The least of up to five runs of a compiled program; of just one, if it is long."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.5:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return min(times)


def _doubts(label: str, tuning: Tuning) -> list[str]:
    if all(math.isnan(score) for score in tuning.scores):
        return [
            f"{label} diverged on some seed at every rate, so it is not tuned. Try lower rates."
        ]
    if len(tuning.rates) == 1:
        return [f"{label} was given a single rate, so it is not tuned."]
    if tuning.rate in (min(tuning.rates), max(tuning.rates)):
        beyond = "lower" if tuning.rate == min(tuning.rates) else "higher"
        return [
            f"{label}'s best rate, {tuning.rate:.3g}, is at the edge of its grid. "
            f"A {beyond} one may do better."
        ]
    return []
