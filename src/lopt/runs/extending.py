"""Extends a run beyond its original length, on which its optimizer's schedule may depend.

An optimizer that was given the length is given the new one. If the optimizer's schedule has run
out, further steps would change nothing, so the run is refused.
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
from lopt.runs.identity import perturb
from lopt.storage.leaves import encode_leaves
from lopt.training.abstract_trainer import AbstractTrainer

# An optimizer that accumulates gradients may leave the weights alone for nearly this many steps.
_MAX_IDLE_STEPS = 100


def weights_still_change(compiled: CompiledTrainer, state: PyTree, step: int, end: int) -> bool:
    """Whether any of the next steps from `state` changes the weights.

    The weights are perturbed first, so that a run that has converged is not mistaken for one whose
    schedule has ended. This overwrites the state of `compiled`, which the caller must restore.
    """
    state = hosts.fetch_to_host(state)  # A step deletes the arrays that it is given.
    perturbed = perturb(state.weights, 1e-3)
    state = eqx.tree_at(lambda x: jax.tree.leaves(x.weights), state, jax.tree.leaves(perturbed))
    compiled.restore(state, step)
    for _ in range(min(end - step, _MAX_IDLE_STEPS)):
        compiled.advance(1)
        weights = hosts.fetch_to_host(compiled.state.weights)
        if encode_leaves(weights) != encode_leaves(perturbed):
            return True
    return False


def replan(
    trainer: AbstractTrainer, state: PyTree, seed: int, planned: int, warn: Callable[[str], None]
) -> tuple[PyTree, int | None]:
    """Changes the length that a state plans for from `planned` to `trainer.planned_steps`.

    An optimizer is given the length in `init` and keeps it in its state. So the leaves that depend
    on the length are those that `init` makes differently for the two lengths, and they take their
    new values. If the run has since changed one of them, as it would a countdown, its new value is
    unknown. The state then keeps the old plan, with a warning.

    **Returns:**

    The state, and the length that it plans for.
    """
    old = jax.tree.leaves(trainer.with_planned_steps(planned).init(state.meta, jr.key(seed)))
    new = jax.tree.leaves(trainer.init(state.meta, jr.key(seed)))
    leaves, structure = jax.tree.flatten(state)
    length_dependent = [
        index for index in range(len(leaves)) if _arrays_differ(old[index], new[index])
    ]
    name = type(state.meta).__name__
    if any(_arrays_differ(leaves[index], old[index]) for index in length_dependent):
        warn(
            f"{name} goes on planning for {planned} steps, since its state cannot be told of "
            f"{trainer.planned_steps}. For that plan, start a new run in another folder."
        )
        return state, planned
    for index in length_dependent:
        leaves[index] = new[index]
    if length_dependent:
        warn(
            f"{name} planned for {planned} steps until here, and plans for {trainer.planned_steps} "
            "from here on. The result will differ from that of a run that had this length "
            "throughout."
        )
    return structure.unflatten(leaves), trainer.planned_steps


def _arrays_differ(first: Any, second: Any) -> bool:
    return eqx.is_array(first) and np.asarray(first).tobytes() != np.asarray(second).tobytes()
