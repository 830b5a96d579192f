"""Runs the optimizers and the tuned baselines of a comparison on one task.

A baseline is tuned on one set of seeds, and everything is then run on a second, since the seeds
that a setting was chosen on would flatter it. A baseline has a winner for each kind of figure: its
training losses are those of the setting that trained best, and its held-out ones are those of the
setting that did best on the validation split. Both are chosen from the same runs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import equinox as eqx
import jax.random as jr
import numpy as np
from jax.stages import Traced

from lopt._internal.checks import UserError
from lopt.evaluation import search
from lopt.evaluation.baselines import Baseline, BuiltInBaseline
from lopt.evaluation.seeds import Curves, MultiSeedRunner, held_out_splits
from lopt.evaluation.speed_up import lengths_to_run, speed_up
from lopt.evaluation.summaries import OptimizerRuns, final_loss, has_diverged, summarise_task
from lopt.evaluation.tuning import Trials
from lopt.optimizers.optax_bridge import AnyOptimizer, as_optimizer
from lopt.parallel.backend import available_cores
from lopt.storage.comparison_file import TaskResults, TuningResult
from lopt.tasks.task import AbstractTaskFamily

AnyBaseline = Baseline | BuiltInBaseline

# Folded into the key, so that tuning, reporting, validation and meta-training share no seeds.
_TUNING_SALT = 0x74756E65
_REPORTING_SALT = 0x72657074
# The number is limited because each compilation takes memory of its own.
_MAX_PARALLEL_COMPILATIONS = 4


class Protocol(NamedTuple):
    """The settings of a comparison that all its tasks share, as `compare` describes them."""

    num_steps: int
    num_seeds: int
    baselines: Sequence[AnyBaseline]
    measure: str
    rates: Sequence[float] | None
    refine: int
    reference: str | None
    speed_up: bool
    seed: int


class _Winner(NamedTuple):
    """A baseline's best setting for one measure, and its runs on the reporting seeds."""

    setting: Any
    tuning: TuningResult
    warnings: list[str]
    curves: Curves


class TaskComparison:
    """One task of a comparison. It keeps its baselines' runs, to tune them only once."""

    def __init__(
        self, name: str, task: AbstractTaskFamily, protocol: Protocol, devices: Sequence[Any] | None
    ):
        self._name = name
        self._protocol = protocol
        self._splits = held_out_splits(task)
        self._runner_for = partial(
            MultiSeedRunner,
            task,
            num_seeds=protocol.num_seeds,
            splits=self._splits,
            devices=devices,
        )
        self._tuning_key = jr.fold_in(jr.key(protocol.seed), _TUNING_SALT)
        self._reporting_key = jr.fold_in(jr.key(protocol.seed), _REPORTING_SALT)
        self._has_predict = eqx.filter_eval_shape(lambda x: x.sample(jr.key(0)).has_predict(), task)
        # Each baseline's runs, and the warnings about its tuning, by its name.
        self._baseline_runs: dict[str, tuple[OptimizerRuns, list[str]]] = {}
        # Each baseline's best setting for the measure that speed-up uses, by its name.
        self._speed_up_winners: dict[str, _Winner] = {}
        # The best baseline's loss on each seed, by the number of steps that it was tuned for.
        self._reference_losses: dict[int, np.ndarray] = {}

    def trace(self, optimizers: Mapping[str, AnyOptimizer]) -> list[Traced]:
        """Traces a run of each optimizer and baseline, and so raises if one cannot be run."""
        return list(self._programs(MultiSeedRunner.trace, optimizers))

    def _programs(
        self, stage: Callable[..., Any], optimizers: Mapping[str, AnyOptimizer]
    ) -> Iterator[Any]:
        """Yields the program of each optimizer, and then of each baseline that can be run.

        `stage` is `MultiSeedRunner.trace` or `MultiSeedRunner.lower`.
        """
        runner = self._runner_for(self._protocol.num_steps)
        for name, optimizer in optimizers.items():
            with naming_optimizer_and_task(name, self._name):
                optimizer = as_optimizer(optimizer)
                program = stage(runner, as_optimizer, optimizer, self._reporting_key)
            yield program
        for baseline in filter(self._can_run, self._protocol.baselines):
            if isinstance(baseline, Baseline):
                setting = baseline.settings[0]
            else:
                setting = baseline.setting(baseline.rates[0])
            with naming_optimizer_and_task(baseline.name, self._name):
                program = self._trials(baseline, runner).prepare(stage, setting)
            yield program

    def compare(
        self, optimizers: Mapping[str, AnyOptimizer], progress: Callable[[str], object]
    ) -> TaskResults:
        """Runs `optimizers` untuned, and tunes and runs the baselines.

        `progress` is called with a line of text as each stage begins.
        """
        protocol = self._protocol
        all_runs, warnings = [], []
        runner = self._runner_for(protocol.num_steps)
        # Much of compiling keeps only one core busy, so the programs are compiled side by side.
        progress(f"{self._name}: compiling")
        with ThreadPoolExecutor(min(available_cores(), _MAX_PARALLEL_COMPILATIONS)) as pool:
            programs = self._programs(MultiSeedRunner.lower, optimizers)
            list(pool.map(lambda program: program.compile(), programs))
        for name, optimizer in optimizers.items():
            progress(f"{self._name}: running {name}")
            with naming_optimizer_and_task(name, self._name):
                all_runs.append(self._run_untuned(name, optimizer, runner))
        for baseline in protocol.baselines:
            if not self._can_run(baseline):
                warnings.append(f"{baseline.name} is left out: this task has no `predict`.")
                continue
            if baseline.name not in self._baseline_runs:
                progress(f"{self._name}: tuning {baseline.name}")
                with naming_optimizer_and_task(baseline.name, self._name):
                    self._baseline_runs[baseline.name] = self._run_baseline(baseline, runner)
            runs, baseline_warnings = self._baseline_runs[baseline.name]
            all_runs.append(runs)
            warnings.extend(baseline_warnings)
        if self._baseline_runs and self._splits == ["test"]:
            warnings.append(
                "The baselines have no test figures, since this task has no validation split to "
                "tune them on."
            )
        speed_up_reference = None
        if protocol.speed_up:
            all_runs, speed_up_reference = self._add_speed_ups(all_runs, progress)
        has_target = protocol.measure != "valid"
        return summarise_task(
            self._name, all_runs, warnings, protocol.reference, has_target, speed_up_reference
        )

    def _can_run(self, baseline: AnyBaseline) -> bool:
        return self._has_predict or isinstance(baseline, Baseline) or not baseline.needs_predict

    @property
    def _speed_up_measure(self) -> str:
        return "valid" if "valid" in self._splits else "final"

    def _run_untuned(
        self, name: str, optimizer: AnyOptimizer, runner: MultiSeedRunner
    ) -> OptimizerRuns:
        run = partial(runner.run, optimizer, self._reporting_key)
        curves = run()
        seconds = self._seconds_per_step(run, runner)
        return OptimizerRuns(name, None, _training_loss(curves), _held_out(curves), seconds)

    def _run_baseline(
        self, baseline: AnyBaseline, runner: MultiSeedRunner
    ) -> tuple[OptimizerRuns, list[str]]:
        """Tunes a baseline, and returns its runs and any warnings about the tuning.

        The training losses come from the best setting for the comparison's measure. The held-out
        figures come from the best setting on the validation split, if the task has one.
        """
        protocol = self._protocol
        trials = self._trials(baseline, runner)
        measures = [protocol.measure]
        if "valid" in self._splits:
            measures.append("valid")
        if protocol.speed_up:
            measures.append(self._speed_up_measure)
        measures = list(dict.fromkeys(measures))
        for measure in measures:
            search.find_best(baseline, trials, measure, protocol.rates, protocol.refine)
        # A later search may have come upon a better setting for an earlier measure.
        winners = {measure: self._run_winner(baseline, trials, measure) for measure in measures}
        main = winners[protocol.measure]
        held_out = winners.get("valid")
        if protocol.speed_up:
            self._speed_up_winners[baseline.name] = winners[self._speed_up_measure]
        runs = OptimizerRuns(
            baseline.name,
            main.tuning,
            _training_loss(main.curves),
            _held_out(held_out.curves) if held_out else {},
            self._seconds_per_step(partial(trials.run, main.setting, self._reporting_key), runner),
            held_out.tuning if held_out else None,
        )
        warnings = [warning for winner in winners.values() for warning in winner.warnings]
        return runs, list(dict.fromkeys(warnings))

    def _trials(self, baseline: AnyBaseline, runner: MultiSeedRunner) -> Trials:
        make = eqx.Partial(_make_for_length, baseline.make, runner.num_steps)
        return Trials(runner, make, self._tuning_key)

    def _run_winner(self, baseline: AnyBaseline, trials: Trials, measure: str) -> _Winner:
        """Runs the best setting for `measure` on the reporting seeds, without keeping models."""
        best = trials.best(measure)
        tuning = search.describe_tuning(baseline, trials, best, measure)
        warnings = search.tuning_warnings(baseline, trials, best, measure)
        curves = trials.run(best, self._reporting_key)
        curves = eqx.tree_at(lambda x: x.params, curves, None)
        return _Winner(best, tuning, warnings, curves)

    def _seconds_per_step(self, run: Callable[..., Curves], runner: MultiSeedRunner) -> float:
        """The time of one seed's step, from the fastest of up to five calls of `run`.

        `run` must already be compiled. The calls stop once they have taken half a second.
        """
        times: list[float] = []
        while len(times) < 5 and sum(times) < 0.5:
            start = perf_counter()
            run(scored=())
            times.append(perf_counter() - start)
        seeds_per_device = math.ceil(runner.num_seeds / runner.mesh.size)
        return min(times) / (seeds_per_device * runner.num_steps)

    def _add_speed_ups(
        self, all_runs: list[OptimizerRuns], progress: Callable[[str], object]
    ) -> tuple[list[OptimizerRuns], str | None]:
        """Returns the runs with their speed-ups over the best baseline, and that baseline's name.

        If no baseline has finite losses, the runs are returned unchanged and the name is `None`.
        """
        protocol = self._protocol
        losses = {runs.name: self._speed_up_loss(runs.loss, runs.held_out) for runs in all_runs}
        for name, winner in self._speed_up_winners.items():
            losses[name] = self._speed_up_loss(
                _training_loss(winner.curves), _held_out(winner.curves)
            )
        finite = [name for name in self._speed_up_winners if np.isfinite(losses[name]).all()]
        if not finite:
            return all_runs, None
        best = min(finite, key=lambda name: losses[name].mean())
        [baseline] = [x for x in protocol.baselines if x.name == best]
        self._reference_losses[protocol.num_steps] = losses[best]
        for length in lengths_to_run(protocol.num_steps):
            if length not in self._reference_losses:
                progress(f"{self._name}: tuning {best} for {length:,} steps")
                self._reference_losses[length] = self._losses_at_length(baseline, length)
        speed_ups = {
            name: speed_up(loss, protocol.num_steps, self._reference_losses)
            for name, loss in losses.items()
        }
        return [runs._replace(speed_up=speed_ups[runs.name]) for runs in all_runs], best

    def _losses_at_length(self, baseline: AnyBaseline, num_steps: int) -> np.ndarray:
        """Tunes a baseline again for `num_steps`, from its best setting, and returns its losses."""
        protocol = self._protocol
        trials = self._trials(baseline, self._runner_for(num_steps))
        start = self._speed_up_winners[baseline.name].setting
        measure = self._speed_up_measure
        best = search.find_best(baseline, trials, measure, protocol.rates, protocol.refine, start)
        curves = trials.run(best, self._reporting_key)
        return self._speed_up_loss(_training_loss(curves), _held_out(curves))

    def _speed_up_loss(self, loss: np.ndarray, held_out: Mapping[str, Any]) -> np.ndarray:
        """The loss of each seed that speed-up is computed from, or NaN if the seed diverged.

        If the task has a validation split, this is the loss on the test split, or on the validation
        split if that is the only one. Otherwise it is the final training loss.
        """
        is_held_out = self._speed_up_measure == "valid"
        end = held_out[self._splits[-1]]["loss"] if is_held_out else final_loss(loss)
        return np.where(has_diverged(loss), np.nan, end)


@contextmanager
def naming_optimizer_and_task(optimizer: str, task: str) -> Iterator[None]:
    """Raises any `ValueError` again as a `UserError` that names the optimizer and the task."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{optimizer} cannot train the task {task}: {error}") from error


def _make_for_length(make: Callable[[Any, int], AnyOptimizer], num_steps: int, setting: Any) -> Any:
    return make(setting, num_steps)


def _training_loss(curves: Curves) -> np.ndarray:
    return np.asarray(curves.loss, np.float64)


def _held_out(curves: Curves) -> dict[str, dict[str, np.ndarray]]:
    """The final models' figures by split and name, with NaN for each seed that diverged."""
    diverged = has_diverged(_training_loss(curves))
    return {
        split: {
            name: np.where(diverged, np.nan, np.asarray(values, np.float64))
            for name, values in figures.items()
        }
        for split, figures in curves.final.items()
    }
