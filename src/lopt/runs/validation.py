"""Scores an optimizer during meta-training, so that the best so far can be kept."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, final

import jax.random as jr
import numpy as np

from lopt.checks import check_choice, check_count
from lopt.optimizers.optax_bridge import AnyOptimizer
from lopt.runs.suite import has_split, name_tasks
from lopt.tasks.base import AbstractTaskFamily
from lopt.training.losses import diverged, final_loss
from lopt.training.seeds import Seeds

# Sets these seeds apart from those of meta-training and of a comparison with the same `seed`.
_VALIDATION = 0x76616C69


@final
class Validation:
    """Tasks on which the optimizer is scored at intervals, always from the same seeds.

    **Arguments:**

    - `tasks`: A list of tasks or families, or a dictionary that names them.
    - `every`: The outer steps between scores.
    - `num_steps`, `num_seeds`: The length and the number of each task's runs.
    - `measure`: The training loss over the whole run (`"mean"`) or its last tenth (`"final"`), or
        the final model's loss on the validation split (`"valid"`).
    - `seed`: Chooses the seeds.
    """

    def __init__(
        self,
        tasks: Sequence[AbstractTaskFamily] | Mapping[str, AbstractTaskFamily],
        every: int,
        num_steps: int,
        *,
        num_seeds: int = 4,
        measure: Literal["mean", "final", "valid"] = "mean",
        seed: int = 0,
    ):
        check_count("every", every)
        check_count("seed", seed, 0)
        check_choice("measure", measure, ["mean", "final", "valid"])
        self.tasks, self.every, self.measure, self.seed = name_tasks(tasks), every, measure, seed
        self.num_steps, self.num_seeds = num_steps, num_seeds
        splits = ["valid"] if measure == "valid" else []
        self._seeds = [Seeds(t, num_steps, num_seeds, None, splits) for t in self.tasks.values()]
        for name, task in self.tasks.items():
            if splits and not has_split(task, "valid"):
                raise ValueError(f"`measure` is 'valid', but the task {name!r} has no such split.")

    def score(self, meta: AnyOptimizer) -> float:
        """The mean over tasks and seeds of the normalised loss; infinite if any run diverged."""
        return float(np.mean([self._score_task(seeds, meta) for seeds in self._seeds]))

    def _score_task(self, seeds: Seeds, meta: AnyOptimizer) -> float:
        key = jr.fold_in(jr.key(self.seed), _VALIDATION)
        curves = seeds.run(meta, key)
        scored = curves.final["valid"]["loss"][:, None] if self.measure == "valid" else curves.loss
        loss = np.asarray(seeds.normalise(scored, key), np.float64)
        if diverged(np.asarray(curves.loss, np.float64)).any() or not np.isfinite(loss).all():
            return math.inf
        return float((final_loss(loss) if self.measure == "final" else loss).mean())
