"""Features of the loss curve.

Features of how far training has come.

Features of a whole tensor.
"""

import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from lopt.features.averages import checked_decays

_TIME_SCALES = (1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5)
_MILESTONES = (0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)


def time_features(step: Int[Array, ""]) -> Float[Array, "11"]:
    """The step on many scales: tanh(step / s - 1) for eleven s, from 1 to 100,000 steps."""
    return jnp.tanh(step.astype(jnp.float32) / jnp.asarray(_TIME_SCALES, jnp.float32) - 1)


def progress_features(step: Int[Array, ""], num_steps: int | Int[Array, ""]) -> Float[Array, "8"]:
    """The run's progress: tanh(10 (step / num_steps - f)) for eight f, from 0.03 to 1."""
    fraction = step.astype(jnp.float32) / jnp.asarray(num_steps, jnp.float32)
    return jnp.tanh(10 * (fraction - jnp.asarray(_MILESTONES, jnp.float32)))


def tensor_statistics(
    grad: Float[Array, "*shape"], others: Sequence[Float[Array, "*shape"]]
) -> Float[Array, " statistics"]:
    """Sums up one tensor in 3 + 2 `len(others)` numbers of order one.

    **Arguments:**

    - `grad`: The tensor's gradient.
    - `others`: Arrays of the same shape, such as the parameter and its momenta.

    **Returns:**

    In order: a tenth of the log root mean square of `grad` and of each of `others`; the cosine
    between `grad` and each of `others`; a tenth of the log of the tensor's size; and 1 if its rank
    is at least two, or else 0.
    """
    mean_squares = jnp.stack([jnp.mean(jnp.square(x)) for x in (grad, *others)]) + 1e-16
    products = jnp.asarray([jnp.mean(grad * x) for x in others], grad.dtype)
    cosines = products * lax.rsqrt(mean_squares[0]) * lax.rsqrt(mean_squares[1:])
    geometry = jnp.asarray([math.log(grad.size) / 10, float(grad.ndim >= 2)], grad.dtype)
    return jnp.concatenate([jnp.log(mean_squares) / 20, cosines, geometry])


_TINY = 1e-12


class LossHistory(eqx.Module):
    """What `LossFeatures` remembers of the losses so far."""

    count: Int[Array, ""]
    first: Float[Array, ""]
    means: Float[Array, " decays"]
    spreads: Float[Array, " decays"]


@final
class LossFeatures(eqx.Module):
    """Describes the loss curve by numbers in [-1, 1] that do not depend on the loss's scale.

    At each decay it keeps a moving mean of the loss, and a moving mean of the loss's distance from
    that mean: the spread. Both are plain means until the decay's window has filled. The features
    are, in order:

    - for each decay, tanh((loss - previous mean) / spread);
    - for each decay but the last, tanh((mean - next decay's mean) / next decay's spread);
    - (loss - first loss) / (|loss| + |first loss|).

    A non-finite loss gives zeros and is not remembered.

    **Arguments:**

    - `decays`: Each at least 0 and below 1, in rising order.
    """

    decays: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, decays: Sequence[float] = (0.5, 0.9, 0.99, 0.999)):
        self.decays = checked_decays(decays)

    @property
    def size(self) -> int:
        """The number of features."""
        return 2 * len(self.decays)

    def init(self) -> LossHistory:
        """The history before any loss."""
        means, spreads = jnp.zeros((2, len(self.decays)), jnp.float32)
        return LossHistory(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32), means, spreads)

    def update(
        self, history: LossHistory, loss: ArrayLike
    ) -> tuple[Float[Array, " size"], LossHistory]:
        """Returns the features after `loss`, and the next history."""
        loss = scalar_loss(loss)
        finite = jnp.isfinite(loss)
        features, after = self._observe(history, jnp.where(finite, loss, 0))
        after = jax.tree.map(lambda new, old: jnp.where(finite, new, old), after, history)
        return jnp.where(finite, features, 0), after

    def _observe(self, history: LossHistory, loss: Array) -> tuple[Array, LossHistory]:
        count, is_first = history.count + 1, history.count == 0
        first = jnp.where(is_first, loss, history.first)
        weights = 1 - jnp.asarray(self.decays, jnp.float32)
        weights = jnp.maximum(weights, 1 / count.astype(jnp.float32))
        surprises = jnp.where(is_first, 0, loss - history.means)
        means = jnp.where(is_first, loss, history.means + weights * surprises)
        spreads = history.spreads + weights * (jnp.abs(surprises) - history.spreads)
        features = jnp.concatenate(
            [
                jnp.tanh(surprises / (spreads + _TINY)),
                jnp.tanh((means[:-1] - means[1:]) / (spreads[1:] + _TINY)),
                ((loss - first) / (jnp.abs(loss) + jnp.abs(first) + _TINY))[None],
            ]
        )
        # These are zero whatever the first loss is. Saying so keeps 1 / _TINY out of gradients.
        return jnp.where(is_first, 0, features), LossHistory(count, first, means, spreads)


def scalar_loss(loss: ArrayLike) -> Float[Array, ""]:
    """`loss` as a float32 scalar."""
    if jnp.shape(loss) != ():
        raise ValueError(f"`loss` must be a scalar, got an array of shape {jnp.shape(loss)}.")
    return jnp.asarray(loss, jnp.float32)
