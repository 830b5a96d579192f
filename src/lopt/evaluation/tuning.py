"""Tries an optimizer's settings on a task, so that a comparison with it is fair."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from numbers import Real
from typing import Any, Literal, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from lopt._internal.cache import compilation_cache
from lopt._internal.checks import check_count
from lopt.evaluation.baselines import list_settings
from lopt.evaluation.seeds import Curves, MultiSeedRunner, OptimizerFactory, check_measure
from lopt.evaluation.summaries import has_diverged, measure_loss
from lopt.optimizers.optax_bridge import AnyOptimizer, as_optimizer
from lopt.optimizers.optimizer import AbstractOptimizer
from lopt.tasks.task import AbstractTaskFamily


@final
class Tuned(eqx.Module):
    """What `tune` returns.

    **Attributes:**

    - `best`: The value with the lowest score.
    - `optimizer`, `curves`: The optimizer made from it, and its runs.
    - `grid`, `scores`: Every value tried and its score, which is infinite if any seed diverged.
    - `at_edge`: Whether `best` is the least or the greatest of a grid of numbers.
    """

    best: Any
    optimizer: AbstractOptimizer
    curves: Curves
    grid: tuple[Any, ...]
    scores: tuple[float, ...]
    at_edge: bool


@compilation_cache()
def tune(
    make_optimizer: Callable[[Any], AnyOptimizer],
    grid: Sequence[Any] | np.ndarray | Array,
    task: AbstractTaskFamily,
    *,
    num_steps: int,
    num_seeds: int = 8,
    key: PRNGKeyArray,
    measure: Literal["mean", "final", "valid"] = "mean",
    refine: int = 0,
) -> Tuned:
    """Finds the value of `grid` for which `make_optimizer(value)` trains `task` best.

    It warns if that is at the edge of the grid, where a wider grid may do better. If every value
    diverges, it raises a `ValueError`. Report the winner's figures from another `key`: those it was
    chosen on flatter it.

    ```python
    rates = [1e-3, 1e-2, 1e-1]
    tuned = lopt.tune(optax.adam, rates, task, num_steps=200, key=jax.random.key(0), refine=2)
    print(tuned.best)
    ```

    **Arguments:**

    - `make_optimizer`: For example `optax.adam`. If it can take a traced number, a grid of floats
        is compiled only once.
    - `grid`: The values to try. They need not be numbers.
    - `measure`: The mean training loss over the whole run (`"mean"`) or over its final tenth
        (`"final"`), or the final model's loss on the validation split (`"valid"`). Use the last if
        you will report a held-out figure.
    - `refine`: How many times to go on to try the geometric means of the best value and its two
        neighbours. The grid must then be of positive numbers.
    - `task`, `num_steps`, `num_seeds`, `key`: As for `evaluate`.

    **Returns:**

    A `Tuned`, with the best value, its optimizer and its runs, and the score of every value.
    """
    check_count("refine", refine, 0)
    values = list_settings("grid", grid)
    is_numeric = all(isinstance(value, Real) for value in values)
    if refine and not (is_numeric and min(values) > 0):
        raise ValueError(f"`refine` needs a `grid` of positive numbers, got {values}.")
    splits = ["valid"] if measure == "valid" else []
    runner = MultiSeedRunner(task, num_steps, num_seeds, splits=splits)
    check_measure(measure, {type(task).__name__: task})
    trials = Trials(runner, make_optimizer, key)

    def best_so_far() -> Any:
        return min(values, key=lambda value: trials.score(value, measure))

    for _ in range(refine):
        values = sorted([*values, *means_with_neighbours(best_so_far(), values)])
    best = best_so_far()
    scores = tuple(trials.score(value, measure) for value in values)
    if min(scores) == math.inf:
        raise ValueError("With every value of `grid`, some seed diverged, so none is the best.")
    at_edge = is_numeric and best in (min(values), max(values))
    if at_edge and len(values) > 1:
        warnings.warn(f"The best value, {best:g}, is at the edge of `grid`.", stacklevel=2)
    optimizer = as_optimizer(make_optimizer(best))
    return Tuned(best, optimizer, trials.run(best, key), tuple(values), scores, at_edge)


class Trials:
    """Runs `make(setting)` for many settings, each once, and scores each run by every measure.

    It compiles only once for all the settings that differ in floats, if `make` can take tracers.

    **Attributes:**

    - `settings`: Those that have been scored, in order.
    """

    def __init__(self, runner: MultiSeedRunner, make: OptimizerFactory, key: PRNGKeyArray):
        self._runner, self._make, self._key = runner, make, key
        self._traceable = True  # Until `make` has been seen to refuse a traced setting.
        self.settings: list[Any] = []
        self._scores: dict[Hashable, dict[str, float]] = {}

    def run(self, setting: Any, key: PRNGKeyArray, scored: Sequence[str] | None = None) -> Curves:
        """As `MultiSeedRunner.run`, with the optimizer that `setting` makes."""
        run = functools.partial(self._runner.run_with_factory, key=key, scored=scored)
        return self._call(run, setting)

    def prepare(self, stage: Callable[..., Any], setting: Any) -> Any:
        """Calls `MultiSeedRunner.trace` or `lower`, with the optimizer that `setting` makes."""
        return self._call(functools.partial(stage, self._runner, key=self._key), setting)

    def _call(self, method: Callable[[OptimizerFactory, PyTree], Any], setting: Any) -> Any:
        """Calls `method(make, argument)`, where `make(argument)` is the optimizer for `setting`.

        The setting's floats are passed as arrays if possible, so that all values share one compiled
        program. Otherwise the optimizer is built here, outside the compiled function.
        """
        if self._traceable and any(isinstance(x, float) for x in jax.tree.leaves(setting)):
            try:
                return method(self._make, jax.tree.map(_as_array_if_float, setting))
            except (TypeError, ValueError):
                # Either `make` needs a Python number, or the call below raises the same error.
                self._traceable = False
        return method(as_optimizer, as_optimizer(self._make(setting)))

    def score(self, setting: Any, measure: str) -> float:
        """The mean of `measure` over the tuning seeds. It is infinite if any of them diverged."""
        cache_key = _cache_key(setting)
        if cache_key in self._scores:
            return self._scores[cache_key][measure]
        curves = self.run(setting, self._key, scored=["valid"])
        loss = np.asarray(curves.loss, np.float64)
        has_failed = has_diverged(loss).any()
        scores = {x: math.inf if has_failed else measure_loss(loss, x) for x in ("mean", "final")}
        if "valid" in curves.final:
            valid = np.asarray(curves.final["valid"]["loss"], np.float64)
            is_finite = np.isfinite(valid).all() and not has_failed
            scores["valid"] = float(valid.mean()) if is_finite else math.inf
        self.settings.append(setting)
        self._scores[cache_key] = scores
        return scores[measure]

    def best(self, measure: str) -> Any:
        """The first of the settings so far with the lowest score."""
        return self.settings[np.argmin([scores[measure] for scores in self._scores.values()])]


def _cache_key(setting: Any) -> Hashable:
    """A hashable key for a setting. Numbers and strings count by value, other objects by `id`."""
    leaves, structure = jax.tree.flatten(setting)
    leaf_keys = [(type(x), x) if isinstance(x, Real | str) else id(x) for x in leaves]
    return (structure, *leaf_keys)


def _as_array_if_float(value: Any) -> Any:
    return jax.device_put(value) if isinstance(value, float) else value


def means_with_neighbours(best: Any, values: Sequence[Any]) -> list[float]:
    """The geometric means of `best` and the nearest value on each side of it."""
    below = max((value for value in values if value < best), default=None)
    above = min((value for value in values if value > best), default=None)
    return [math.sqrt(best * neighbour) for neighbour in (below, above) if neighbour is not None]
