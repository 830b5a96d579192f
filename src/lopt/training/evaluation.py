"""Trains tasks with a finished optimizer."""

from collections.abc import Sequence

from jaxtyping import PRNGKeyArray

from lopt.optimizers.optax_bridge import AnyOptimizer
from lopt.tasks.base import AbstractTaskFamily
from lopt.training.seeds import Curves, Record, Seeds


def evaluate(
    optimizer: AnyOptimizer,
    task: AbstractTaskFamily,
    *,
    num_steps: int,
    num_seeds: int = 8,
    key: PRNGKeyArray,
    record: Record | None = None,
    splits: Sequence[str] = (),
) -> Curves:
    """Trains a task from several seeds, spread over this process's devices.

    One `key` gives every optimizer the same tasks, initial models and batches.

    **Arguments:**

    - `optimizer`: An `AbstractOptimizer`, or one of optax's.
    - `task`: A task, or a family from which each seed draws one.
    - `num_steps`, `num_seeds`: The length and the number of the runs.
    - `record`: `record(params, grads, state)` is kept from every step. It is given the parameters
        and the optimizer's state before the update, and the gradient at those parameters.
    - `splits`: The splits to score the final models on: in inference mode, over 32 batches.
    """
    return Seeds(task, num_steps, num_seeds, record, splits).run(optimizer, key)
