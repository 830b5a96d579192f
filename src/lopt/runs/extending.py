"""Takes a run past the length that it began with, which its optimizer may have paced itself by.

An optimizer that was told the length is told the new one. One whose schedule has run out would take
steps that change nothing, so such a run is refused.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jaxtyping import PyTree

from lopt.runs import hosts
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.identity import nudge
from lopt.storage.leaves import encode_leaves
from lopt.training.abstract_trainer import AbstractTrainer

# An optimizer that accumulates gradients may rest for nearly this many steps.
_LONGEST_REST = 100


def can_move(compiled: CompiledTrainer, state: PyTree, step: int, end: int) -> bool:
    """Whether steps from `state` change the weights. They are nudged, in case it has converged."""
    state = hosts.fetch_to_host(state)  # A step deletes the arrays that it is given.
    nudged = nudge(state.weights, 1e-3)
    state = eqx.tree_at(lambda x: jax.tree.leaves(x.weights), state, jax.tree.leaves(nudged))
    compiled.restore(state, step)
    for _ in range(min(end - step, _LONGEST_REST)):
        compiled.advance(1)
        if encode_leaves(hosts.fetch_to_host(compiled.state.weights)) != encode_leaves(nudged):
            return True
    return False


def replan(
    trainer: AbstractTrainer, state: PyTree, seed: int, planned: int, warn: Callable[[str], None]
) -> tuple[PyTree, int | None]:
    """Makes a state that was begun for `planned` steps plan for `trainer.planned_steps`, if it can.

    An optimizer learns the length in `init` and keeps it in its state. So the plan is in those
    leaves that `init` makes differently for the two lengths, and they take their new values. If the
    run has since changed one of them, as it would a countdown, its new value is unknown and the old
    plan stands.

    **Returns:**

    The state, and the length that it plans for.
    """
    old = jax.tree.leaves(trainer.with_planned_steps(planned).init(state.meta, jr.key(seed)))
    new = jax.tree.leaves(trainer.init(state.meta, jr.key(seed)))
    leaves, structure = jax.tree.flatten(state)
    planning = [index for index in range(len(leaves)) if _arrays_differ(old[index], new[index])]
    name = type(state.meta).__name__
    if any(_arrays_differ(leaves[index], old[index]) for index in planning):
        warn(
            f"{name} goes on planning for {planned} steps, since its state cannot be told of "
            f"{trainer.planned_steps}. For that plan, start a new run in another folder."
        )
        return state, planned
    for index in planning:
        leaves[index] = new[index]
    if planning:
        warn(
            f"{name} planned for {planned} steps until here, and plans for {trainer.planned_steps} "
            "from here on. The result will differ from that of a run that had this length "
            "throughout."
        )
    return structure.unflatten(leaves), trainer.planned_steps


def _arrays_differ(first: Any, second: Any) -> bool:
    return eqx.is_array(first) and np.asarray(first).tobytes() != np.asarray(second).tobytes()
