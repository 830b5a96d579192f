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
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from lopt._internal.checks import check_choice
from lopt._internal.trees import side_key
from lopt.estimators.bound_unroll import BoundUnroll
from lopt.estimators.estimator import ProblemOutcome
from lopt.unrolls.unroll import AbstractUnroll

# How many lengths are drawn to estimate their mean.
_NUM_LENGTHS = 64


class FinalLosses(NamedTuple):
    """The particles' losses at the end of their last episode, if one has ended."""

    final: Float[Array, " particles"]
    has_final: Bool[Array, ""]


def check_meta_loss(meta_loss: str, unroll: object) -> None:
    """Refuses a `meta_loss` that cannot be written as a sum over the steps of `unroll`."""
    check_choice("meta_loss", meta_loss, ["mean", "final"])
    is_endless = isinstance(unroll, AbstractUnroll) and unroll.schedule.max_length is None
    if meta_loss == "final" and is_endless:
        raise ValueError("`meta_loss` is 'final', but an endless episode has no final loss.")


def score_final_losses(
    bound: BoundUnroll,
    losses: Float[Array, "steps particles"],
    outcome: ProblemOutcome,
    last: FinalLosses,
    key: PRNGKeyArray,
) -> tuple[Float[Array, "steps particles"], ProblemOutcome, FinalLosses]:
    """Scores the steps of a window, so that their mean has the gradient of the final loss.

    It returns the scores, an `outcome` that reports the latest final loss, and what to give the
    next window as `last`.
    """
    assert outcome.trace is not None
    num_not_finite = jnp.sum(~jnp.isfinite(outcome.trace.losses), axis=1)
    is_finite_so_far = jnp.cumsum(num_not_finite) == 0
    ends = outcome.trace.ends & is_finite_so_far
    # An episode that diverges ends with the window, whatever its length was to be.
    ends = ends.at[-1].max(outcome.diverged)
    ends &= outcome.usable

    # One step in `mean_length` ends an episode. So with this factor, the mean of the scores over
    # the steps is the mean of the final losses over the episodes.
    keys = jr.split(side_key(key, "lengths"), _NUM_LENGTHS)
    mean_length = jnp.mean(jax.vmap(bound.draw_length)(keys).astype(losses.dtype))
    scores = jnp.where(ends[:, None], mean_length * losses, 0)

    # Until the first episode has ended, the latest loss is reported in place of a final one.
    last_end = len(ends) - 1 - jnp.argmax(ends[::-1])
    final = jnp.where(jnp.any(ends), losses[last_end], last.final)
    has_final = last.has_final | jnp.any(ends)
    outcome = outcome._replace(loss=jnp.where(has_final, final, losses[-1]))
    return scores, outcome, FinalLosses(final, has_final)
