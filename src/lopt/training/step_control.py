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

# The number of steps that the moving averages here span, and the number of bad steps in a row that
# make a collapse. Both are larger if an episode lasts several outer steps.
_AVERAGING_STEPS = 10
_PATIENCE = 3
# A step is bad if its loss exceeds the average by `_NUM_CHANGES` times its average change from step
# to step, plus `_LOSS_MARGIN` of the average. The same test is applied to the fraction of problems
# that diverge, with `_DIVERGED_MARGIN` as an absolute margin.
_NUM_CHANGES = 5
_LOSS_MARGIN = 0.1
_DIVERGED_MARGIN = 0.01
# How fast the logarithms of the gains follow the progress, and that of the caution rises with it.
_ADAPTATION_RATE = 0.1
# How fast the logarithm of the caution falls when the weights overshoot.
_CAUTION_FALL_RATE = 0.3
# Progress below the negative of this is an overshoot that noise does not explain.
_CLEAR_OVERSHOOT = 0.3
# An estimator that repeats its noise through an episode shows less progress than this by chance.
_CLEAR_PROGRESS = 0.7
_MAX_LOG_GAIN = 5.0
_MIN_LOG_CAUTION = -15.0
# How much `log_caution_limit` rises at each step, after a collapse has lowered it.
_LIMIT_RECOVERY_RATE = 0.001
# A logarithm's size says nothing of how far it should move, so its scale is bounded.
_MAX_SCALE = 2.0
# Noise makes weights grow too. If their scale followed them in full, the two would feed each other.
_GROWN_SHARE = 0.7


class LossWatch(NamedTuple):
    """Detects a collapse of training. Each pair is of the loss, then the fraction that diverged.

    - `num_good`: The number of good steps, over which the averages are taken.
    - `num_bad`: The number of bad steps since the last good one.
    - `levels`: The moving averages of the two values.
    - `changes`: The moving averages of how far they moved from one good step to the next.
    - `last`: Their values at the last good step.
    """

    num_good: Int[Array, ""]
    num_bad: Int[Array, ""]
    levels: Float[Array, "2"]
    changes: Float[Array, "2"]
    last: Float[Array, "2"]

    def observe(
        self, observed: Float[Array, "2"], calls_per_episode: int
    ) -> tuple[Bool[Array, ""], "LossWatch"]:
        """Takes in one step's values. Returns whether training has collapsed, and the next state.

        The loss is high at the start of an episode, so a collapse must outlast one.
        """
        patience = _PATIENCE + calls_per_episode - 1
        margins = jnp.stack([_LOSS_MARGIN * jnp.abs(self.levels[0]), _DIVERGED_MARGIN])
        thresholds = self.levels + _NUM_CHANGES * self.changes + margins
        is_high = jnp.any(observed > thresholds)
        # The thresholds apply only once the averages have taken in `patience` steps.
        is_bad = ~jnp.isfinite(observed[0]) | (is_high & (self.num_good >= patience))

        # The averages are plain means at first, and exponential ones later.
        plain_rate = 1 / (self.num_good + 1).astype(observed.dtype)
        rate = jnp.maximum(plain_rate, 1 / _averaging_steps(calls_per_episode))
        change = jnp.where(self.num_good > 0, jnp.abs(observed - self.last), 0)
        levels = self.levels + rate * (observed - self.levels)
        changes = self.changes + rate * (change - self.changes)
        after_good = LossWatch(
            self.num_good + 1, jnp.zeros_like(self.num_bad), levels, changes, observed
        )

        num_bad = self.num_bad + 1
        # If going back has twice not helped, the loss rose for another reason. The averages then
        # start again, from the new level.
        num_good = jnp.where(num_bad >= 3 * patience, 0, self.num_good)
        after_bad = self._replace(num_good=num_good, num_bad=num_bad)

        has_collapsed = is_bad & (num_bad % patience == 0)
        return has_collapsed, select(is_bad, after_bad, after_good)


class StepControl(NamedTuple):
    """The state that sets the steps' lengths. It starts as zeros.

    - `scales`, `log_gains`: One for each leaf. A scale is 0 until the first step sets it.
    - `log_caution`, `log_caution_limit`: The caution, and the most that it may be for now.
    - `travelled`: The weights, less their average over the last good steps.
    - `progress`: For each leaf, how steeply the loss has been falling along `travelled`. It is
        about 1 on a steady slope, 0 in noise, and below 0 if the leaf overshoots.
    - `peak_norm`: The largest that the gradients' usual norm has been.
    - `watch`: The detector of collapses.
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
        vector, _ = ravel_weights(weights)
        num_leaves = len(jax.tree.leaves(weights))

        def zeros(*shape: int) -> Array:
            return jnp.zeros(shape, vector.dtype)

        num_good, num_bad = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return StepControl(
            scales=zeros(num_leaves),
            log_gains=zeros(num_leaves),
            log_caution=zeros(),
            log_caution_limit=zeros(),
            travelled=zeros(len(vector)),
            progress=zeros(num_leaves),
            peak_norm=zeros(),
            watch=LossWatch(num_good, num_bad, levels=zeros(2), changes=zeros(2), last=zeros(2)),
        )

    def log_factors(self) -> Float[Array, " leaves"]:
        """The logarithm of what multiplies each leaf's scale."""
        return self.log_gains + self.log_caution

    def adapt(
        self, leaves: "LeafSegments", grad: Float[Array, " size"], usual_norm: Scalar, t: Scalar
    ) -> "StepControl":
        """Updates the scales, the gains and the caution, ahead of step `t`.

        `grad` must already be divided by Adam's denominator, so that its entries are of order 1.
        """
        scales = jnp.where(self.scales > 0, self.scales, leaves.first_scales())
        scales = jnp.maximum(scales, _GROWN_SHARE * leaves.grown_scales())

        # A leaf's slope is the fall of the loss per unit of distance along `travelled`.
        distances = jnp.sqrt(leaves.mean(self.travelled**2))
        slopes = -leaves.mean(grad * self.travelled) / (distances + 1e-30)
        progress = self.progress + (jnp.clip(slopes, -2, 2) - self.progress) / _AVERAGING_STEPS
        overall = jnp.sum(progress * leaves.shares.astype(progress.dtype))

        # The caution falls when the weights overshoot. Shorter steps shrink the gradient if it
        # comes from swinging, but not if it is noise. So the caution may not fall much further than
        # the gradient has from its peak, and noise cannot bring the weights to a halt.
        peak_norm = jnp.maximum(self.peak_norm, usual_norm)
        log_shrinkage = jnp.log(usual_norm / (peak_norm + 1e-30) + 1e-30)
        # Noise in a narrow valley always looks like a slight overshoot, although the weights still
        # have far to go along it. So a slight one counts only once the gradient has all but gone.
        log_floor = log_shrinkage + jnp.where(overall < -_CLEAR_OVERSHOOT, -1, 3)
        may_fall = self.log_caution > log_floor
        fall = jnp.where(may_fall, _CAUTION_FALL_RATE * jnp.maximum(-overall, 0), 0)
        # Each half of a slow swing looks like progress, so progress counts for less as `t` grows.
        rise = _ADAPTATION_RATE * jnp.maximum(overall, 0) / (1 + t / 100)
        limit = self.log_caution_limit
        log_caution = jnp.clip(self.log_caution + rise - fall, _MIN_LOG_CAUTION, limit)

        # A gain grows with clear progress while the caution is near 1, and falls with overshoot.
        may_grow = self.log_caution > -0.5
        growth = jnp.where(may_grow, jnp.clip(progress - _CLEAR_PROGRESS, 0, 0.5), 0)
        log_gains = self.log_gains + _ADAPTATION_RATE * (growth + jnp.minimum(progress, 0))
        return self._replace(
            scales=scales,
            log_gains=jnp.clip(log_gains, 0, _MAX_LOG_GAIN),
            log_caution=log_caution,
            log_caution_limit=jnp.minimum(limit + _LIMIT_RECOVERY_RATE, 0),
            progress=progress,
            peak_norm=peak_norm,
        )

    def after_step(self, step: Float[Array, " size"], calls_per_episode: int) -> "StepControl":
        """Adds a step to `travelled`. The weights' average follows them only on good steps."""
        decay = jnp.where(self.watch.num_bad > 0, 1, 1 - 1 / _averaging_steps(calls_per_episode))
        return self._replace(travelled=decay * self.travelled + step)

    def after_going_back(self) -> "StepControl":
        """The control once the weights have moved by `-travelled`."""
        log_caution = jnp.maximum(self.log_caution - math.log(2), _MIN_LOG_CAUTION)
        return self._replace(
            log_gains=jnp.zeros_like(self.log_gains),
            log_caution=log_caution,
            log_caution_limit=log_caution,
            travelled=jnp.zeros_like(self.travelled),
            progress=jnp.zeros_like(self.progress),
        )


class LeafSegments:
    """The weights as one vector, in which each leaf is a segment.

    It converts between a number for each leaf and a number for each entry of the vector. `shares`
    is the fraction of the entries that each leaf has.
    """

    def __init__(self, weights: PyTree):
        self.vector, _ = ravel_weights(weights)
        leaves = jax.tree.leaves(weights)
        # A complex weight takes two entries.
        self._sizes = np.array([2 * x.size if jnp.iscomplexobj(x) else x.size for x in leaves])
        self.shares = self._sizes / self._sizes.sum()
        self._indices = self.spread(jnp.arange(len(leaves)))

    def spread(self, values: Array) -> Array:
        """Repeats each leaf's value for all of that leaf's entries."""
        return jnp.repeat(values, self._sizes, total_repeat_length=len(self.vector))

    def mean(self, vector: Array) -> Float[Array, " leaves"]:
        """The mean of `vector` over each leaf's entries."""
        totals = jax.ops.segment_sum(
            vector, self._indices, num_segments=len(self._sizes), indices_are_sorted=True
        )
        return totals / np.maximum(self._sizes, 1).astype(vector.dtype)

    def first_scales(self) -> Float[Array, " leaves"]:
        """Each leaf's scale at the start: its `_scale`, under a bound that depends on its signs.

        A leaf of positive numbers may be a plain rate, so its steps start well below its own size.
        Any other may hold logarithms. If either bound is too low, the gain makes up for it.
        """
        rms = jnp.sqrt(self.mean(self.vector**2))
        is_positive = self.mean((self.vector <= 0).astype(rms.dtype)) == 0
        return jnp.minimum(_scale(rms), jnp.where(is_positive, 10 * rms, _MAX_SCALE))

    def grown_scales(self) -> Float[Array, " leaves"]:
        """Each leaf's scale later on: its `_scale`, under both of the bounds of `first_scales`.

        A network's weights need longer steps as they grow. By then a rate may have gone below zero
        or a logarithm above it, so the signs no longer tell them apart.
        """
        rms = jnp.sqrt(self.mean(self.vector**2))
        return jnp.minimum(_scale(rms), jnp.minimum(10 * rms, _MAX_SCALE))


def _scale(rms: Array) -> Array:
    """The scale for weights of this size: about √rms if small, rms if large, and 0.1 if zero."""
    return jnp.sqrt(rms**2 + rms + 0.01)


def _averaging_steps(calls_per_episode: int) -> int:
    """The number of steps that an average spans, which is at least two episodes."""
    return max(_AVERAGING_STEPS, 2 * calls_per_episode)
