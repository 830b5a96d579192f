"""Decides how long the default outer optimizer's steps are, and when it must go back.

No one length suits a network's weights, a logarithm and a rate of 0.001. So a leaf's step is the
product of three things.

- Its *scale*, which is read off its first values, and grows with them up to a bound.
- Its *gain*, which grows while the loss keeps falling along the way that the leaf has been moving.
- A *caution* of at most 1, which all leaves share. It falls while the weights swing to and fro
  about a minimum, which is how they settle to high precision.

If the loss collapses, the weights return to their average over the last good steps, and the caution
is halved. It then takes several hundred steps to rise past that again.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from lopt._internal.trees import select
from lopt.estimators.bound_unroll import ravel_weights

Scalar = Float[Array, ""]

# The steps that the averages here remember, and the bad steps in a row that make a collapse. Both
# are longer if an episode lasts several steps.
_MEMORY, _PATIENCE = 10, 3
# A step is bad if its loss is above the usual one by this many of its usual changes, plus a share.
_NUM_CHANGES, _LOSS_MARGIN, _DIVERGED_MARGIN = 5, 0.1, 0.01
# How fast the logarithms of the gains and of the caution follow the progress.
_GROWTH, _SETTLING, _CLEAR_OVERSHOOT = 0.1, 0.3, 0.3
# An estimator that repeats its noise through an episode shows less progress than this by chance.
_CLEAR_PROGRESS = 0.7
_LARGEST_LOG_GAIN, _LEAST_LOG_CAUTION, _FORGIVENESS = 5.0, -15.0, 0.001
# A logarithm's size says nothing of how far it should move, so its scale is bounded.
_LARGEST_LOG_SCALE = 2.0
# Noise makes weights grow too. If their scale followed them in full, the two would feed each other.
_GROWN_SHARE = 0.7


class LossWatch(NamedTuple):
    """What is usual for the loss and for the share of problems that diverge, in that order.

    `levels` and `changes` are averages over the `num_good` steps that were not bad: of the values,
    and of how far each was from the `last`. `num_bad` counts the bad steps since the last good one.
    """

    num_good: Int[Array, ""]
    num_bad: Int[Array, ""]
    levels: Float[Array, "2"]
    changes: Float[Array, "2"]
    last: Float[Array, "2"]

    def observe(self, seen: Float[Array, "2"], episode: int) -> tuple[Bool[Array, ""], "LossWatch"]:
        """Whether the loss has now collapsed, and the watch after this step.

        The loss is high at the start of an episode, so a collapse must outlast one.
        """
        patience = _PATIENCE + episode - 1
        margins = jnp.stack([_LOSS_MARGIN * jnp.abs(self.levels[0]), _DIVERGED_MARGIN])
        is_high = jnp.any(seen > self.levels + _NUM_CHANGES * self.changes + margins)
        is_bad = ~jnp.isfinite(seen[0]) | (is_high & (self.num_good >= patience))

        share = jnp.maximum(1 / (self.num_good + 1).astype(seen.dtype), 1 / _memory(episode))
        change = jnp.where(self.num_good > 0, jnp.abs(seen - self.last), 0)
        levels = self.levels + share * (seen - self.levels)
        changes = self.changes + share * (change - self.changes)
        after_good = LossWatch(
            self.num_good + 1, jnp.zeros_like(self.num_bad), levels, changes, seen
        )

        num_bad = self.num_bad + 1
        # If going back has twice not helped, the loss rose for another reason, and that is now
        # usual.
        num_good = jnp.where(num_bad >= 3 * patience, 0, self.num_good)
        after_bad = self._replace(num_good=num_good, num_bad=num_bad)
        return is_bad & (num_bad % patience == 0), select(is_bad, after_bad, after_good)


class StepControl(NamedTuple):
    """The state that sets the steps' lengths. It starts as zeros.

    - `scales`, `log_gains`: One for each leaf. A scale of 0 has yet to be read.
    - `log_caution`, `log_caution_limit`: The caution, and the most that it may be for now.
    - `travelled`: The weights, less their average over the last good steps.
    - `progress`: For each leaf, how steeply the loss has been falling along `travelled`. It is
        about 1 on a steady slope, 0 in noise, and below 0 if the leaf overshoots.
    - `peak_norm`: The largest that the gradients' usual norm has been.
    """

    scales: Float[Array, " leaves"]
    log_gains: Float[Array, " leaves"]
    log_caution: Scalar
    log_caution_limit: Scalar
    travelled: Float[Array, " size"]
    progress: Float[Array, " leaves"]
    peak_norm: Scalar
    watch: LossWatch

    @staticmethod
    def start(weights: PyTree) -> "StepControl":
        vector, num_leaves = ravel_weights(weights)[0], len(jax.tree.leaves(weights))

        def zeros(*shape: int) -> Array:
            return jnp.zeros(shape, vector.dtype)

        counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return StepControl(
            scales=zeros(num_leaves),
            log_gains=zeros(num_leaves),
            log_caution=zeros(),
            log_caution_limit=zeros(),
            travelled=zeros(len(vector)),
            progress=zeros(num_leaves),
            peak_norm=zeros(),
            watch=LossWatch(*counts, zeros(2), zeros(2), zeros(2)),
        )

    def log_factors(self) -> Float[Array, " leaves"]:
        """The logarithm of what multiplies each leaf's scale."""
        return self.log_gains + self.log_caution

    def adapt(
        self, leaves: "Leaves", grad: Float[Array, " size"], usual_norm: Scalar, t: Scalar
    ) -> "StepControl":
        """The control for step `t`, whose gradient is in units of each weight's usual one."""
        scales = jnp.where(self.scales > 0, self.scales, leaves.first_scales())
        scales = jnp.maximum(scales, _GROWN_SHARE * leaves.grown_scales())
        distances = jnp.sqrt(leaves.mean(self.travelled**2))
        slopes = -leaves.mean(grad * self.travelled) / (distances + 1e-30)
        progress = self.progress + (jnp.clip(slopes, -2, 2) - self.progress) / _MEMORY
        overall = jnp.sum(progress * leaves.shares.astype(progress.dtype))

        # Shorter steps shrink the gradient if it comes from swinging, but not if it is noise. So
        # the caution may not fall far below the gradient, and noise cannot bring the weights to a
        # halt. Noise in a narrow valley always looks like a slight overshoot, although the weights
        # still have far to go along it. So that counts only once the gradient has all but gone.
        peak_norm = jnp.maximum(self.peak_norm, usual_norm)
        log_shrinkage = jnp.log(usual_norm / (peak_norm + 1e-30) + 1e-30)
        may_fall = self.log_caution > log_shrinkage + jnp.where(overall < -_CLEAR_OVERSHOOT, -1, 3)
        fall = jnp.where(may_fall, _SETTLING * jnp.maximum(-overall, 0), 0)
        # Each half of a slow swing looks like progress, so progress counts for ever less.
        rise = _GROWTH * jnp.maximum(overall, 0) / (1 + t / 100)
        limit = self.log_caution_limit
        log_caution = jnp.clip(self.log_caution + rise - fall, _LEAST_LOG_CAUTION, limit)

        growth = jnp.where(self.log_caution > -0.5, jnp.clip(progress - _CLEAR_PROGRESS, 0, 0.5), 0)
        log_gains = self.log_gains + _GROWTH * (growth + jnp.minimum(progress, 0))
        return self._replace(
            scales=scales,
            log_gains=jnp.clip(log_gains, 0, _LARGEST_LOG_GAIN),
            log_caution=log_caution,
            log_caution_limit=jnp.minimum(limit + _FORGIVENESS, 0),
            progress=progress,
            peak_norm=peak_norm,
        )

    def after_step(self, step: Float[Array, " size"], episode: int) -> "StepControl":
        """Takes in a step. The weights' average follows them only while the loss is good."""
        keep = jnp.where(self.watch.num_bad > 0, 1, 1 - 1 / _memory(episode))
        return self._replace(travelled=keep * self.travelled + step)

    def after_going_back(self) -> "StepControl":
        """The control once the weights have moved by `-travelled`."""
        log_caution = jnp.maximum(self.log_caution - math.log(2), _LEAST_LOG_CAUTION)
        return self._replace(
            log_gains=jnp.zeros_like(self.log_gains),
            log_caution=log_caution,
            log_caution_limit=log_caution,
            travelled=jnp.zeros_like(self.travelled),
            progress=jnp.zeros_like(self.progress),
        )


class Leaves:
    """Converts between a number for each leaf of some weights, and one for each entry."""

    def __init__(self, weights: PyTree):
        self.vector = ravel_weights(weights)[0]
        leaves = jax.tree.leaves(weights)
        self._sizes = np.array([leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in leaves])
        self.shares = self._sizes / self._sizes.sum()
        self._indices = self.spread(jnp.arange(len(leaves)))

    def spread(self, values: Array) -> Array:
        return jnp.repeat(values, self._sizes, total_repeat_length=len(self.vector))

    def mean(self, vector: Array) -> Float[Array, " leaves"]:
        totals = jax.ops.segment_sum(vector, self._indices, len(self._sizes), True)
        return totals / np.maximum(self._sizes, 1).astype(vector.dtype)

    def first_scales(self) -> Float[Array, " leaves"]:
        """Each leaf's `_scale`, within one of two bounds.

        A leaf of positive numbers may be a plain rate, so its steps start well below its own size.
        Any other may hold logarithms. If either bound is too low, the gain makes up for it.
        """
        rms = jnp.sqrt(self.mean(self.vector**2))
        is_positive = self.mean((self.vector <= 0).astype(rms.dtype)) == 0
        return jnp.minimum(_scale(rms), jnp.where(is_positive, 10 * rms, _LARGEST_LOG_SCALE))

    def grown_scales(self) -> Float[Array, " leaves"]:
        """Each leaf's `_scale`, within both bounds.

        A network's weights need longer steps as they grow. By then a rate may have gone below zero
        or a logarithm above it, so the signs no longer tell them apart.
        """
        rms = jnp.sqrt(self.mean(self.vector**2))
        return jnp.minimum(_scale(rms), jnp.minimum(10 * rms, _LARGEST_LOG_SCALE))


def _scale(rms: Array) -> Array:
    """It is about √rms for small weights and rms for large ones, and 0.1 for zeros."""
    return jnp.sqrt(rms**2 + rms + 0.01)


def _memory(episode: int) -> int:
    return max(_MEMORY, 2 * episode)
