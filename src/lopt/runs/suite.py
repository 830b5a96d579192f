"""The named tasks that a comparison or a validation runs on."""

from collections import Counter
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax.random as jr

from lopt.tasks.base import AbstractTaskFamily

Tasks = AbstractTaskFamily | Sequence[AbstractTaskFamily] | Mapping[str, AbstractTaskFamily]


def name_tasks(tasks: Tasks) -> dict[str, AbstractTaskFamily]:
    """Keeps the names of a mapping. Other tasks are named by class, and numbered if they clash."""
    if not isinstance(tasks, Mapping):
        listed = tasks if isinstance(tasks, Sequence) else [tasks]
        kinds = [type(task).__name__ for task in listed]
        counts, seen, tasks = Counter(kinds), Counter[str](), {}
        for kind, task in zip(kinds, listed, strict=True):
            seen[kind] += 1
            tasks[kind if counts[kind] == 1 else f"{kind} {seen[kind]}"] = task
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


def has_predict(tasks: AbstractTaskFamily) -> bool:
    """Whether the family's tasks define `predict`."""
    return eqx.filter_eval_shape(lambda tasks: tasks.sample(jr.key(0)).has_predict(), tasks)
