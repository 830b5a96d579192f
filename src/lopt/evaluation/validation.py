"""Scores `meta` during meta-training, so that the best so far can be kept."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, final

import jax.random as jr
import numpy as np
from jax.stages import Traced
from jaxtyping import PRNGKeyArray, PyTree

from lopt._internal.checks import check_count
from lopt.evaluation.comparison import name_tasks
from lopt.evaluation.seeds import MultiSeedRunner, check_measure
from lopt.evaluation.summaries import has_diverged, measure_loss
from lopt.optimizers.optax_bridge import AnyOptimizer, as_optimizer
from lopt.tasks.task import AbstractTaskFamily

# Folded into the key, so that meta-training and a comparison with the same `seed` use other seeds.
_VALIDATION_SALT = 0x76616C69


@final
class Validation:
    """Scores `meta` at intervals, always with the same random numbers.

    A run logs the score as `validation/loss`, and keeps the `meta` with the lowest. An optimizer is
    scored by training `tasks`. Anything else is scored by a function of your own.

    ```python
    validation = lopt.Validation([task], every=100, num_steps=300)
    best = lopt.run(trainer, meta, steps=2000, validation=validation).best

    validation = lopt.Validation(score=lambda meta, key: (meta["rate"] - 0.1) ** 2, every=100)
    ```

    The comparison that ends a run is of the last optimizer. To compare the best one, give
    `best.eqx` to `lopt evaluate`.

    **Arguments:**

    - `tasks`: A task or a family, a list of them, or a dictionary that names them.
    - `every`: The outer steps between scores.
    - `num_steps`, `num_seeds`: The length and the number of each task's runs. There are 4 seeds by
        default.
    - `measure`: The training loss over the whole run (`"mean"`, the default) or its last tenth
        (`"final"`), or the final model's loss on the validation split (`"valid"`).
    - `score`: In place of `tasks`, a function `score(meta, key)` that returns a number, of which
        lower is better. It is called as it is, so compile it yourself if that helps.
    - `seed`: Chooses the seeds, or the key.
    """

    def __init__(
        self,
        tasks: Sequence[AbstractTaskFamily]
        | Mapping[str, AbstractTaskFamily]
        | AbstractTaskFamily
        | None = None,
        every: int = 100,
        num_steps: int | None = None,
        *,
        num_seeds: int | None = None,
        measure: Literal["mean", "final", "valid"] | None = None,
        score: Callable[[Any, Any], Any] | None = None,
        seed: int = 0,
    ):
        check_count("every", every)
        check_count("seed", seed, 0)
        if (tasks is None) == (score is None):
            raise ValueError("A `Validation` needs either `tasks` or a function `score`.")
        self.every = every
        self.seed = seed
        self.tasks = {}
        if tasks is None:
            for_tasks = {"num_steps": num_steps, "num_seeds": num_seeds, "measure": measure}
            for name, value in for_tasks.items():
                if value is not None:
                    raise ValueError(f"`{name}` is for `tasks`, and has no effect on your `score`.")
            if not callable(score):
                raise ValueError(f"`score` must be a function of `meta` and a key, got {score!r}.")
            self.scorer = score
            return
        self.tasks = name_tasks(tasks)
        self.measure = measure or "mean"
        self.num_steps = num_steps or 0
        self.num_seeds = 4 if num_seeds is None else num_seeds
        check_count("num_steps", num_steps)
        check_count("num_seeds", self.num_seeds)
        check_measure(self.measure, self.tasks)
        self._runners: dict[tuple[Any, ...], list[MultiSeedRunner]] = {}

    def score(self, meta: PyTree, devices: Sequence[Any] = ()) -> float:
        """Scores `meta` once.

        **Arguments:**

        - `meta`: What is being learned.
        - `devices`: The devices to spread the seeds over. By default, all of this process's.

        **Returns:**

        The function's score, or the mean over tasks and seeds of the normalised loss. It is
        infinite if it is not a number, or if any run diverged.
        """
        if not self.tasks:
            score = np.asarray(self.scorer(meta, self._key()))
            if score.shape != () or score.dtype.kind not in "iufV":
                raise ValueError(f"`score` must return one real number, got {score!r}.")
            return float(score) if math.isfinite(score) else math.inf
        scores = [self._score_task(runner, meta) for runner in self._runners_on(devices)]
        return float(np.mean(scores))

    def _runners_on(self, devices: Sequence[Any]) -> list[MultiSeedRunner]:
        """A runner for each task on `devices`. They are kept, so the data is copied only once."""
        devices = tuple(devices)
        if devices not in self._runners:
            splits = ["valid"] if self.measure == "valid" else []
            self._runners[devices] = [
                MultiSeedRunner(task, self.num_steps, self.num_seeds, None, splits, devices)
                for task in self.tasks.values()
            ]
        return self._runners[devices]

    def _key(self) -> PRNGKeyArray:
        return jr.fold_in(jr.key(self.seed), _VALIDATION_SALT)

    def _score_task(self, runner: MultiSeedRunner, meta: AnyOptimizer) -> float:
        key = self._key()
        curves = runner.run(meta, key)
        scored = curves.final["valid"]["loss"][:, None] if self.measure == "valid" else curves.loss
        loss = np.asarray(runner.normalise(scored, key), np.float64)
        if has_diverged(np.asarray(curves.loss, np.float64)).any() or not np.isfinite(loss).all():
            return math.inf
        return measure_loss(loss, self.measure)


def trace_validation(validation: Validation, meta: PyTree, devices: Sequence[Any]) -> list[Traced]:
    """Traces the runs of its tasks, and so raises if they could not be made."""
    runners = validation._runners_on(devices) if validation.tasks else []
    return [runner.trace(as_optimizer, meta, validation._key()) for runner in runners]
