"""Short vectors that tell a learned optimizer about the run and about a whole tensor.

Steps, losses and gradients range over many orders of magnitude, and a small network can only use
inputs of order one. So each function here takes logarithms or ratios, or squashes with tanh.
`time_features` and `progress_features` say how far training has come, `tensor_statistics` sums up
one tensor, and `LossFeatures` describes the loss curve so far.
"""

import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from lopt._internal.trees import select
from lopt.features.averages import checked_decays

_TIME_SCALES = (1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5)
_MILESTONES = (0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)
# Keeps a ratio finite when the losses, or their spread, are zero.
_TINY = 1e-12


def time_features(step: Int[Array, ""]) -> Float[Array, "11"]:
    """Describes the step on many time scales, for an optimizer that does not know the run's length.

    **Arguments:**

    - `step`: The number of updates made so far.

    **Returns:**

    tanh(step / s - 1) for eleven scales s, from 1 to 100,000 steps.
    """
    return jnp.tanh(step.astype(jnp.float32) / jnp.asarray(_TIME_SCALES, jnp.float32) - 1)


def progress_features(step: Int[Array, ""], num_steps: int | Int[Array, ""]) -> Float[Array, "8"]:
    """Describes what fraction of the run has passed, so that an optimizer can learn a schedule.

    **Arguments:**

    - `step`: The number of updates made so far.
    - `num_steps`: The length of the run.

    **Returns:**

    tanh(10 (step / num_steps - f)) for eight fractions f, from 0.03 to 1.
    """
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
    mean_squares = jnp.stack([jnp.mean(jnp.square(tensor)) for tensor in (grad, *others)]) + 1e-16
    products = jnp.asarray([jnp.mean(grad * tensor) for tensor in others], grad.dtype)
    cosines = products * lax.rsqrt(mean_squares[0]) * lax.rsqrt(mean_squares[1:])
    size_and_rank = jnp.asarray([math.log(grad.size) / 10, float(grad.ndim >= 2)], grad.dtype)
    return jnp.concatenate([jnp.log(mean_squares) / 20, cosines, size_and_rank])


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

    ```python
    loss_features = lopt.features.LossFeatures()
    history = loss_features.init()
    for loss in 2.3, 1.9, 1.7:
        inputs, history = loss_features.update(history, loss)
    ```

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
        """Starts a run.

        **Returns:**

        The history that precedes the first loss.
        """
        means, spreads = jnp.zeros((2, len(self.decays)), jnp.float32)
        return LossHistory(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32), means, spreads)

    def update(
        self, history: LossHistory, loss: ArrayLike
    ) -> tuple[Float[Array, " size"], LossHistory]:
        """Takes one more loss into the history, and describes the curve up to it.

        **Arguments:**

        - `history`: What `init` or the last `update` returned.
        - `loss`: This step's loss, a scalar.

        **Returns:**

        The `size` features, and the next history.
        """
        loss = scalar_loss(loss)
        finite = jnp.isfinite(loss)
        features, next_history = self._observe(history, jnp.where(finite, loss, 0))
        return jnp.where(finite, features, 0), select(finite, next_history, history)

    def _observe(self, history: LossHistory, loss: Array) -> tuple[Array, LossHistory]:
        """What `update` returns for a finite loss."""
        count = history.count + 1
        is_first = history.count == 0
        first = jnp.where(is_first, loss, history.first)
        weights = 1 - jnp.asarray(self.decays, jnp.float32)
        weights = jnp.maximum(weights, 1 / count.astype(jnp.float32))
        deviations = jnp.where(is_first, 0, loss - history.means)
        means = jnp.where(is_first, loss, history.means + weights * deviations)
        spreads = history.spreads + weights * (jnp.abs(deviations) - history.spreads)
        features = jnp.concatenate(
            [
                jnp.tanh(deviations / (spreads + _TINY)),
                jnp.tanh((means[:-1] - means[1:]) / (spreads[1:] + _TINY)),
                ((loss - first) / (jnp.abs(loss) + jnp.abs(first) + _TINY))[None],
            ]
        )
        # The features are zero at the first loss, whatever it is. Setting them to zero explicitly
        # keeps a factor of 1 / _TINY out of their gradients.
        return jnp.where(is_first, 0, features), LossHistory(count, first, means, spreads)


def scalar_loss(loss: ArrayLike) -> Float[Array, ""]:
    """`loss` as a float32 scalar. A loss of any other shape, as for each example, is refused."""
    if jnp.shape(loss) != ():
        raise ValueError(f"`loss` must be a scalar, got an array of shape {jnp.shape(loss)}.")
    return jnp.asarray(loss, jnp.float32)
