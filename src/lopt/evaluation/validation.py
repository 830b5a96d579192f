"""Scores an optimizer during meta-training, so that the best so far can be kept."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, final

import jax.random as jr
import numpy as np

from lopt._internal.checks import check_choice, check_count
from lopt.evaluation.comparison import has_split, name_tasks
from lopt.evaluation.seeds import MultiSeedRunner
from lopt.evaluation.summaries import has_diverged, measure_loss
from lopt.optimizers.optax_bridge import AnyOptimizer
from lopt.tasks.task import AbstractTaskFamily

# Folded into the key, so that meta-training and a comparison with the same `seed` use other seeds.
_VALIDATION_SALT = 0x76616C69


@final
class Validation:
    """Tasks on which the optimizer is scored at intervals, always from the same seeds.

    A run logs the score as `validation/loss`, and keeps the optimizer with the lowest.

    ```python
    validation = lopt.Validation([task], every=100, num_steps=300)
    best = lopt.run(trainer, meta, steps=2000, validation=validation).best
    ```

    **Arguments:**

    - `tasks`: A task or a family, a list of them, or a dictionary that names them.
    - `every`: The outer steps between scores.
    - `num_steps`, `num_seeds`: The length and the number of each task's runs.
    - `measure`: The training loss over the whole run (`"mean"`) or its last tenth (`"final"`), or
        the final model's loss on the validation split (`"valid"`).
    - `seed`: Chooses the seeds.
    """

    def __init__(
        self,
        tasks: Sequence[AbstractTaskFamily] | Mapping[str, AbstractTaskFamily] | AbstractTaskFamily,
        every: int,
        num_steps: int,
        *,
        num_seeds: int = 4,
        measure: Literal["mean", "final", "valid"] = "mean",
        seed: int = 0,
    ):
        check_count("every", every)
        check_count("num_steps", num_steps)
        check_count("num_seeds", num_seeds)
        check_count("seed", seed, 0)
        check_choice("measure", measure, ["mean", "final", "valid"])
        self.tasks, self.every, self.measure, self.seed = name_tasks(tasks), every, measure, seed
        self.num_steps, self.num_seeds = num_steps, num_seeds
        self._splits = ["valid"] if measure == "valid" else []
        self._runners: dict[tuple[Any, ...], list[MultiSeedRunner]] = {}
        for name, task in self.tasks.items():
            if self._splits and not has_split(task, "valid"):
                raise ValueError(f"`measure` is 'valid', but the task {name!r} has no such split.")

    def score(self, meta: AnyOptimizer, devices: Sequence[Any] = ()) -> float:
        """Trains every task with an optimizer.

        **Arguments:**

        - `meta`: The optimizer.
        - `devices`: The devices to spread the seeds over. By default, all of this process's.

        **Returns:**

        The mean over tasks and seeds of the normalised loss. It is infinite if any run diverged.
        """
        if (devices := tuple(devices)) not in self._runners:
            self._runners[devices] = [
                MultiSeedRunner(task, self.num_steps, self.num_seeds, None, self._splits, devices)
                for task in self.tasks.values()
            ]
        return float(np.mean([self._score_task(runner, meta) for runner in self._runners[devices]]))

    def _score_task(self, runner: MultiSeedRunner, meta: AnyOptimizer) -> float:
        key = jr.fold_in(jr.key(self.seed), _VALIDATION_SALT)
        curves = runner.run(meta, key)
        scored = curves.final["valid"]["loss"][:, None] if self.measure == "valid" else curves.loss
        loss = np.asarray(runner.normalise(scored, key), np.float64)
        if has_diverged(np.asarray(curves.loss, np.float64)).any() or not np.isfinite(loss).all():
            return math.inf
        return measure_loss(loss, self.measure)
