"""Sweeps a baseline's setting, so that a comparison with it is fair."""

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from lopt._internal.checks import check_choice, check_count
from lopt.evaluation.seeds import Curves, MultiSeedRunner, OptimizerFactory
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


def tune(
    make_optimizer: Callable[[Any], AnyOptimizer],
    grid: Sequence[Any] | np.ndarray | Array,
    task: AbstractTaskFamily,
    *,
    num_steps: int,
    num_seeds: int = 8,
    key: PRNGKeyArray,
    measure: Literal["mean", "final"] = "mean",
    refine: int = 0,
) -> Tuned:
    """Finds the value of `grid` for which `make_optimizer(value)` trains `task` best.

    It warns if that is at the edge of the grid, where a wider grid may do better. If every value
    diverges, it raises a `ValueError`. Report the
    winner's figures from another `key`: those it was chosen on flatter it.

    ```python
    rates = [1e-3, 1e-2, 1e-1]
    tuned = lopt.tune(optax.adam, rates, task, num_steps=200, key=jax.random.key(0), refine=2)
    print(tuned.best)
    ```

    **Arguments:**

    - `make_optimizer`: For example `optax.adam`. If it can take a traced number, a grid of floats
        is compiled only once.
    - `grid`: The values to try. They need not be numbers.
    - `measure`: The mean training loss over the whole run, or over its final tenth.
    - `refine`: How many times to go on to try the geometric means of the best value and its two
        neighbours. The grid must then be of positive numbers.
    - `task`, `num_steps`, `num_seeds`, `key`: As for `evaluate`.

    **Returns:**

    A `Tuned`, with the best value, its optimizer and its runs, and the score of every value.
    """
    sweep = SettingSweep(MultiSeedRunner(task, num_steps, num_seeds), make_optimizer)
    tuned = sweep.tune(grid, key, measure, refine)
    if min(tuned.scores) == math.inf:
        raise ValueError("With every value of `grid`, some seed diverged, so none is the best.")
    if tuned.at_edge and len(tuned.grid) > 1:
        warnings.warn(f"The best value, {tuned.best:g}, is at the edge of `grid`.", stacklevel=2)
    return tuned


class SettingSweep:
    """Runs `make(value)` for many values, compiling only once if `make` can take a tracer."""

    def __init__(self, runner: MultiSeedRunner, make: OptimizerFactory):
        self._runner, self._make, self._traceable = runner, make, True

    def run(self, value: Any, key: PRNGKeyArray, *, score: bool = True) -> Curves:
        """As `MultiSeedRunner.run`, with the optimizer that `value` makes."""
        if self._traceable and isinstance(value, float):
            try:
                array = jax.device_put(value)
                return self._runner.run_with_factory(self._make, array, key, score=score)
            except (TypeError, ValueError):
                # Either it needs a Python number, or the same error is about to come up again.
                self._traceable = False
        return self._runner.run(self._make(value), key, score=score)

    def tune(
        self,
        grid: Sequence[Any] | np.ndarray | Array,
        key: PRNGKeyArray,
        measure: str,
        refine: int,
        widen: int = 0,
    ) -> Tuned:
        """As `tune`. While the best is at an edge, the grid gains up to `widen` values there."""
        check_choice("measure", measure, ["mean", "final"])
        check_count("refine", refine, 0)
        values = list(grid if isinstance(grid, Sequence) else grid.tolist())
        numeric = all(isinstance(value, Real) for value in values)
        if not values:
            raise ValueError("`grid` is empty. Give at least one value to try.")
        if refine and not (numeric and min(values) > 0):
            raise ValueError(f"`refine` needs a `grid` of positive numbers, got {values}.")

        scores, best, best_curves = [], None, None
        rounds_left = refine
        while len(scores) < len(values):
            for value in values[len(scores) :]:
                curves = self.run(value, key, score=False)
                loss = np.asarray(curves.loss, np.float64)
                scores.append(math.inf if has_diverged(loss).any() else measure_loss(loss, measure))
                if np.argmin(scores) == len(scores) - 1:
                    best, best_curves = value, curves
            if widen and (beyond := _beyond_the_edge(values, scores)):
                values, widen = [*values, beyond], widen - 1
            elif rounds_left:
                values += _means_with_neighbours(best, values)
                rounds_left, widen = rounds_left - 1, 0
        assert best_curves is not None
        if refine or len(values) > len(grid):
            values, scores = zip(*sorted(zip(values, scores, strict=True)), strict=True)
        at_edge = numeric and best in (min(values), max(values))
        optimizer = as_optimizer(self._make(best))
        return Tuned(best, optimizer, best_curves, tuple(values), tuple(scores), at_edge)


def _beyond_the_edge(values: Sequence[Any], scores: Sequence[float]) -> float | None:
    """The next value of a geometric grid, on the side where its best is; if all diverged, below."""
    ordered = sorted(values)
    best = values[np.argmin(scores)] if min(scores) < math.inf else ordered[0]
    if best == ordered[0]:
        return best**2 / ordered[1]
    return best**2 / ordered[-2] if best == ordered[-1] else None


def _means_with_neighbours(best: Any, values: Sequence[Any]) -> list[float]:
    """The geometric means of `best` and the nearest value on each side of it."""
    below = max((value for value in values if value < best), default=None)
    above = min((value for value in values if value > best), default=None)
    return [math.sqrt(best * neighbour) for neighbour in (below, above) if neighbour is not None]
