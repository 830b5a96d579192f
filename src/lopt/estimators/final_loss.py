"""Lets an estimator that sees one window at a time lower the final loss of whole episodes.

Vicol, Metz and Sohl-Dickstein 2021 score each step by its change in the loss, since an episode's
changes add up to its last loss. Here they are added up before they are credited: an episode's last
step scores the final loss, and the others score nothing. That has the same mean. But the changes of
successive windows mostly cancel, and an outer optimizer that was handed them one at a time would
take that for overshooting, and stall.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from lopt._internal.checks import check_choice
from lopt._internal.trees import side_key
from lopt.estimators.bound_unroll import BoundUnroll
from lopt.estimators.windows import WindowSteps
from lopt.unrolls.unroll import AbstractUnroll

# How many lengths are drawn to estimate their mean.
_NUM_LENGTHS = 64


class _LossMemory(NamedTuple):
    """A pair's losses at the end of its last episode, if one has ended."""

    final: Float[Array, "2"]
    has_final: Bool[Array, ""]


def check_meta_loss(meta_loss: str, unroll: object) -> None:
    """Refuses a `meta_loss` that cannot be written as a sum over the steps of `unroll`."""
    check_choice("meta_loss", meta_loss, ["mean", "final"])
    is_endless = isinstance(unroll, AbstractUnroll) and unroll.schedule.max_length is None
    if meta_loss == "final" and is_endless:
        raise ValueError("`meta_loss` is 'final', but an endless episode has no final loss.")


class StepScorer:
    """Scores the steps of a window, so that their mean has the gradient of `meta_loss`.

    For the mean loss it changes nothing, and adds nothing to a problem's state.
    """

    def __init__(self, meta_loss: str, bound: BoundUnroll):
        self._is_final, self._bound = meta_loss == "final", bound

    def start(self, state: PyTree) -> PyTree:
        """A problem's first state, with what the scorer has to remember."""
        zeros = jnp.zeros(2, self._bound.weights.dtype)
        return self.join(state, _LossMemory(zeros, jnp.asarray(False)))

    def join(self, state: PyTree, memory: _LossMemory | None) -> PyTree:
        return (state, memory) if self._is_final else state

    def split(self, state: PyTree) -> tuple[PyTree, _LossMemory | None]:
        return state if self._is_final else (state, None)

    def score(
        self, steps: WindowSteps, memory: _LossMemory | None, key: PRNGKeyArray
    ) -> tuple[WindowSteps, _LossMemory | None]:
        """`steps` with scores in place of its losses, and the memory for the next window."""
        if memory is None:
            return steps, None
        losses, outcome = steps.losses, steps.outcome
        assert outcome.trace is not None
        # An episode that diverges ends with the window, whatever its length was to be.
        is_sound = jnp.cumsum(jnp.sum(~jnp.isfinite(outcome.trace.losses), axis=1)) == 0
        ends = (outcome.trace.ends & is_sound).at[-1].max(outcome.diverged) & outcome.usable
        # A mean over steps is then the mean final loss, over the mean length of an episode.
        keys = jr.split(side_key(key, "lengths"), _NUM_LENGTHS)
        mean_length = jnp.mean(jax.vmap(self._bound.draw_length)(keys).astype(losses.dtype))
        scores = jnp.where(ends[:, None], mean_length * losses, 0)

        last_end = len(ends) - 1 - jnp.argmax(ends[::-1])
        final = jnp.where(jnp.any(ends), losses[last_end], memory.final)
        has_final = memory.has_final | jnp.any(ends)
        outcome = outcome._replace(loss=jnp.where(has_final, final, losses[-1]))
        return steps._replace(losses=scores, outcome=outcome), _LossMemory(final, has_final)
