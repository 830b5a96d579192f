"""Compares optimizers with baselines that were tuned on other seeds.

For each task, every baseline's rate is tuned on one set of seeds. All the optimizers then run on a
second set, since the seeds that a rate was chosen on would flatter it. `Evaluation` checks the
settings before any work is done, so that a recipe can refuse them before it meta-trains.
"""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, Literal, cast, final

import equinox as eqx
import jax.random as jr
import numpy as np
from jaxtyping import PRNGKeyArray
from rich.console import Console
from rich.text import Text

from lopt._internal.checks import UserError, check_choice, check_count, check_positive
from lopt.evaluation.baselines import BASELINES, Baseline
from lopt.evaluation.seeds import Curves, MultiSeedRunner
from lopt.evaluation.summaries import OptimizerRuns, summarise_task, thin_curves
from lopt.evaluation.tuning import SettingSweep
from lopt.optimizers.optax_bridge import AnyOptimizer, FromOptax, as_optimizer
from lopt.reports.results import Comparison, TaskResults, TuningResult
from lopt.reports.table import printable
from lopt.tasks.task import AbstractTaskFamily
from lopt.unrolls import descent

_Tasks = AbstractTaskFamily | Sequence[AbstractTaskFamily] | Mapping[str, AbstractTaskFamily]
_ShowStage = Callable[[str], object]
_RunFunction = Callable[..., Curves]

# Folded into the key, so that tuning, reporting, validation and meta-training share no seeds.
_TUNING_SALT, _REPORTING_SALT = 0x74756E65, 0x72657074
# Six decades past either end of a baseline's own grid.
_MOST_ADDED_RATES = 12


def compare(
    optimizers: AnyOptimizer | Mapping[str, AnyOptimizer],
    tasks: _Tasks,
    *,
    num_steps: int,
    num_seeds: int = 8,
    baselines: Sequence[str] = ("sgd", "adam", "adamw", "muon"),
    measure: Literal["mean", "final"] = "mean",
    rates: Sequence[float | int] | None = None,
    refine: int = 2,
    reference: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Compares optimizers with tuned baselines, as `lopt evaluate` does.

    Each baseline's rate is tuned for each task. All the optimizers then train the same tasks, from
    the same models and on the same batches, with seeds that the tuning has not seen.

    ```python
    comparison = lopt.compare({"mine": result.meta}, {"digits": task}, num_steps=100)
    print(comparison)
    comparison.save("report.html")
    ```

    **Arguments:**

    - `optimizers`: A learned optimizer or one of optax's, or several by name. They are not tuned.
    - `tasks`: A task or a family, a list of them, or a dictionary that names them.
    - `num_steps`, `num_seeds`: The length and the number of the runs, in tuning too.
    - `baselines`: Any of `"sgd"`, `"adam"`, `"adamw"`, `"muon"`, `"soap"` and `"kfac"`.
    - `measure`: What the rates are tuned for: the training loss over the whole run (`"mean"`), or
        over its last tenth (`"final"`).
    - `rates`: One grid for all the baselines, in place of their own.
    - `refine`: How many rounds of closer search follow the grid, as for `tune`.
    - `reference`: The baseline whose final loss is the target. By default, the lowest.
    - `seed`: Chooses the seeds.
    - `progress`: Whether to say, on standard error, what is being run.

    **Returns:**

    A `Comparison`. Nothing is written until its `save` is called.
    """
    if not isinstance(optimizers, Mapping):
        is_native = not isinstance(as_optimizer(optimizers), FromOptax)
        optimizers = {type(optimizers).__name__ if is_native else "optax": optimizers}
    evaluation = Evaluation(
        name_tasks(tasks),
        num_steps,
        num_seeds,
        baselines,
        measure=measure,
        rates=rates,
        refine=refine,
        reference=reference,
        seed=seed,
    )
    with showing_stages() if progress else nullcontext() as show:
        return evaluation.compare(optimizers, show)


def name_tasks(tasks: _Tasks) -> dict[str, AbstractTaskFamily]:
    """Keeps the names of a mapping. Other tasks are named by class, and numbered if they clash."""
    if not isinstance(tasks, Mapping):
        listed = tasks if isinstance(tasks, Sequence) else [tasks]
        kinds = [type(task).__name__ for task in listed]
        counts, numbers, tasks = Counter(kinds), Counter[str](), {}
        for kind, task in zip(kinds, listed, strict=True):
            numbers[kind] += 1
            tasks[kind if counts[kind] == 1 else f"{kind} {numbers[kind]}"] = task
    if not tasks or not all(isinstance(task, AbstractTaskFamily) for task in tasks.values()):
        kinds = [type(task).__name__ for task in tasks.values()]
        raise ValueError(f"`tasks` must be one or more tasks or task families, got {kinds}.")
    return dict(tasks)


def has_split(tasks: AbstractTaskFamily, split: str) -> bool:
    """Whether a batch can be drawn from `split`, which a user's data may have left empty."""
    try:
        eqx.filter_eval_shape(lambda tasks: tasks.sample(jr.key(0)).batch(jr.key(0), split), tasks)
    except (ValueError, KeyError):
        return False
    return True


def _has_predict(tasks: AbstractTaskFamily) -> bool:
    """Whether the family's tasks define `predict`."""
    return eqx.filter_eval_shape(lambda tasks: tasks.sample(jr.key(0)).has_predict(), tasks)


@contextmanager
def showing_stages() -> Iterator[_ShowStage]:
    """Shows what a comparison is running: on one line of a terminal, or else a line for each."""
    console = Console(stderr=True, force_jupyter=False)
    # A notebook forces colour, which Rich takes for a terminal, but it cannot move the cursor.
    if sys.stderr.isatty() and console.is_interactive:
        with console.status("") as status:
            yield lambda text: status.update(Text(printable(text)))
    else:
        yield lambda text: print(printable(text), file=sys.stderr)


@final
class Evaluation:
    """The checked settings of a comparison, as `compare` or `[evaluation]` gives them.

    It keeps its baselines' runs, so that the runs of a sweep that share it tune them only once.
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
        names = [baselines] if isinstance(baselines, str) else baselines
        self.baselines = tuple(dict.fromkeys(names))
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
        self._baseline_runs: dict[tuple[str, str], OptimizerRuns] = {}

    def compare(
        self,
        optimizers: Mapping[str, AnyOptimizer],
        progress: _ShowStage | None = None,
        devices: Sequence[Any] | None = None,
    ) -> Comparison:
        """Runs `optimizers` as they are and the baselines tuned, telling `progress` of each."""
        if not optimizers and not self.baselines:
            raise UserError("There is nothing to compare: no optimizers and no baselines.")
        labels = {BASELINES[name].label for name in self.baselines}
        optimizers = {f"{n} (given)" if n in labels else n: o for n, o in optimizers.items()}
        # A task that an optimizer cannot even start on should not wait for hours on the others.
        for (name, optimizer), task in itertools.product(optimizers.items(), self.tasks):
            with _naming_optimizer_and_task(name, task):
                descent.check_start(as_optimizer(optimizer), self.tasks[task], self.num_steps)
        progress = progress or (lambda _: None)
        tasks = [self._compare_on_task(task, optimizers, progress, devices) for task in self.tasks]
        steps = thin_curves(np.arange(self.num_steps, dtype=float)[None])[0]
        return Comparison(self.num_steps, self.num_seeds, self.seed, self.measure, steps, tasks)

    def _compare_on_task(
        self,
        task: str,
        optimizers: Mapping[str, AnyOptimizer],
        progress: _ShowStage,
        devices: Sequence[Any] | None,
    ) -> TaskResults:
        family = self.tasks[task]
        splits = ["test"] if has_split(family, "test") else []
        runner = MultiSeedRunner(family, self.num_steps, self.num_seeds, None, splits, devices)
        all_runs, warnings = [], []
        for name, optimizer in optimizers.items():
            progress(f"{task}: running {name}")
            with _naming_optimizer_and_task(name, task):
                run = partial(runner.run, optimizer)
                all_runs.append(self._run_and_time(name, None, run, runner))
        for baseline in (BASELINES[name] for name in self.baselines):
            if baseline.needs_predict and not _has_predict(runner.tasks):
                warnings.append(f"{baseline.label} is left out: this task has no `predict`.")
                continue
            if (task, baseline.label) not in self._baseline_runs:
                progress(f"{task}: tuning {baseline.label}")
                with _naming_optimizer_and_task(baseline.label, task):
                    self._baseline_runs[task, baseline.label] = self._tune_and_run(baseline, runner)
            all_runs.append(runs := self._baseline_runs[task, baseline.label])
            warnings += _tuning_warnings(baseline.label, cast(TuningResult, runs.tuning))
        reference = None if self.reference is None else BASELINES[self.reference].label
        return summarise_task(task, all_runs, warnings, reference)

    def _tune_and_run(self, baseline: Baseline, runner: MultiSeedRunner) -> OptimizerRuns:
        sweep = SettingSweep(runner, eqx.Partial(baseline.make, self.num_steps))
        grid, widen = (self.rates, 0) if self.rates else (baseline.rates, _MOST_ADDED_RATES)
        tuned = sweep.tune(grid, self._key(_TUNING_SALT), self.measure, self.refine, widen)
        scores = [score if math.isfinite(score) else math.nan for score in tuned.scores]
        tuning = TuningResult(baseline.description, tuned.best, list(tuned.grid), scores)
        return self._run_and_time(baseline.label, tuning, partial(sweep.run, tuning.rate), runner)

    def _run_and_time(
        self, name: str, tuning: TuningResult | None, run: _RunFunction, runner: MultiSeedRunner
    ) -> OptimizerRuns:
        """Runs on the reporting seeds, then times more runs that need no compiling or scoring."""
        key = self._key(_REPORTING_SALT)
        curves = run(key)
        loss = np.asarray(curves.loss, np.float64)
        test = {n: np.asarray(x, np.float64) for n, x in curves.final.get("test", {}).items()}
        steps_per_device = math.ceil(self.num_seeds / runner.mesh.size) * self.num_steps
        seconds = _least_seconds(lambda: run(key, score=False)) / steps_per_device
        return OptimizerRuns(name, tuning, loss, test, seconds)

    def _key(self, purpose: int) -> PRNGKeyArray:
        return jr.fold_in(jr.key(self.seed), purpose)


@contextmanager
def _naming_optimizer_and_task(optimizer: str, task: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{optimizer} cannot train the task {task}: {error}") from error


def _least_seconds(run: Callable[[], Curves]) -> float:
    """The least time that `run` takes in five calls, or in fewer once half a second has passed."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.5:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return min(times)


def _tuning_warnings(label: str, tuning: TuningResult) -> list[str]:
    """Says why a baseline may be weaker than it could be, if there is a reason to think so."""
    if all(math.isnan(score) for score in tuning.scores):
        advice = "Try lower rates."
        return [f"{label} diverged on some seed at every rate, so it is not tuned. {advice}"]
    if len(tuning.rates) == 1:
        return [f"{label} was given a single rate, so it is not tuned."]
    if tuning.rate in (min(tuning.rates), max(tuning.rates)):
        beyond = "lower" if tuning.rate == min(tuning.rates) else "higher"
        advice = f"A {beyond} one may do better."
        return [f"{label}'s best rate, {tuning.rate:.3g}, is at the edge of its grid. {advice}"]
    return []
