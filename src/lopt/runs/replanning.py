"""Tells the optimizer of a `[fit]` run that the run's length has changed."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.random as jr
import numpy as np

from lopt.training.fitter import Fitter, FitterState


def replan(
    fitter: Fitter, state: FitterState, seed: int, planned: int, warn: Callable[[str], None]
) -> tuple[FitterState, int]:
    """Makes a state that was begun for `planned` steps plan for `fitter.num_steps`, if it can.

    An optimizer learns the length in `init` and keeps it in its state. So the plan is in those
    leaves that `init` makes differently for the two lengths, and they take their new values. If the
    run has since changed one of them, as it would a countdown, its new value is unknown and the old
    plan stands.

    **Returns:**

    The state, and the length that it plans for.
    """
    fresh = [x.init(state.meta, jr.key(seed)) for x in (Fitter(fitter.task, planned), fitter)]
    old, new = map(jax.tree.leaves, fresh)
    leaves, structure = jax.tree.flatten(state)
    plan = [index for index in range(len(leaves)) if _differ(old[index], new[index])]
    name = type(state.meta).__name__
    if any(_differ(leaves[index], old[index]) for index in plan):
        warn(
            f"{name} goes on planning for {planned} steps, since its state cannot be told of "
            f"{fitter.num_steps}. For that plan, start a new run with another --out."
        )
        return state, planned
    for index in plan:
        leaves[index] = new[index]
    if plan:
        warn(
            f"{name} planned for {planned} steps until here, and plans for {fitter.num_steps} from "
            "here on. The result will differ from that of a run that had this length throughout."
        )
    return structure.unflatten(leaves), fitter.num_steps


def _differ(first: Any, second: Any) -> bool:
    return eqx.is_array(first) and np.asarray(first).tobytes() != np.asarray(second).tobytes()
