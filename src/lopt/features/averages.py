"""Moving averages of one tensor's gradient, at several decays at once.

A learned optimizer does not commit to one decay. It keeps an average for each, along an extra first
axis, and its network learns how to weigh them. `Momenta` keeps averages of the tensor's full size.
`FactoredMoments` keeps only averages over rows and over columns, which are far smaller. Both hold
the decays alone: the averages are state, which the caller passes in and gets back.
"""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_MomentPair = tuple[Float[Array, " decays *rows"], Float[Array, " decays *columns"]]


@final
class Momenta(eqx.Module):
    """Moving averages at several decays: m <- d m + (1 - d) x, from zero and not debiased.

    ```python
    momenta = lopt.features.Momenta((0.9, 0.99))
    grad = jnp.ones((3, 4))
    averages = momenta.update(momenta.init(grad), grad)  # of shape (2, 3, 4)
    ```

    **Arguments:**

    - `decays`: The decay d of each average, at least 0 and below 1.
    - `learned`: Whether the decays are meta-learned. Each is then 1 - (1 - initial) exp(10 x),
        clipped to [0, 1], for a meta-parameter x that starts at 0.
    """

    decays: tuple[float, ...] = eqx.field(static=True)
    offsets: Float[Array, " decays"] | None

    def __init__(self, decays: Sequence[float], *, learned: bool = False):
        self.decays = checked_decays(decays)
        self.offsets = jnp.zeros(len(self.decays), jnp.float32) if learned else None

    def init(self, param: Float[Array, "*shape"]) -> Float[Array, " decays *shape"]:
        """Makes the averages that precede the first value.

        **Arguments:**

        - `param`: The tensor. Only its shape is read.

        **Returns:**

        Float32 zeros of the tensor's shape, with an extra first axis for the decays.
        """
        return jnp.zeros((len(self.decays), *param.shape), jnp.float32)

    def update(
        self, averages: Float[Array, " decays *shape"], value: Float[Array, "*shape"]
    ) -> Float[Array, " decays *shape"]:
        """Takes one more value into the averages.

        **Arguments:**

        - `averages`: What `init` or the last `update` returned.
        - `value`: What is averaged, such as the gradient or its square.

        **Returns:**

        The next averages.
        """
        decays = self._current_decays().reshape((-1,) + (1,) * value.ndim)
        return decays * averages + (1 - decays) * value[None]

    def _current_decays(self) -> Float[Array, " decays"]:
        """The decays as meta-training has left them."""
        decays = jnp.asarray(self.decays, jnp.float32)
        if self.offsets is None:
            return decays
        return jnp.clip(1 - (1 - decays) * jnp.exp(10 * self.offsets), 0, 1)


@final
class FactoredMoments(eqx.Module):
    """Adafactor's estimate of the gradient's second moment, at several decays.

    Its state is a pair: the moving averages of g^2's mean over the tensor's longest axis, and over
    its second longest (of equals, the later is longer). Each keeps the averaged axis with length 1,
    so that it broadcasts. A vector or scalar is not factored, and both are the average of g^2. See
    Shazeer and Stern 2018, "Adafactor: adaptive learning rates with sublinear memory cost".

    **Arguments:**

    - `decays`: The decay of each pair of averages, at least 0 and below 1.
    - `learned`: Whether the decays are meta-learned, in the way that `Momenta` describes.
    """

    averages: Momenta

    def __init__(self, decays: Sequence[float], *, learned: bool = False):
        self.averages = Momenta(decays, learned=learned)

    def init(self, param: Float[Array, "*shape"]) -> _MomentPair:
        """Makes the pair of averages that precedes the first gradient.

        **Arguments:**

        - `param`: The tensor. Only its shape is used.

        **Returns:**

        Two arrays of zeros, each with an extra first axis for the decays.
        """
        rows, columns = _row_and_column_means(param)
        return self.averages.init(rows), self.averages.init(columns)

    def update(self, moments: _MomentPair, grad: Float[Array, "*shape"]) -> _MomentPair:
        """Takes the square of one more gradient into the pair of averages.

        **Arguments:**

        - `moments`: What `init` or the last `update` returned.
        - `grad`: The gradient itself, not its square.

        **Returns:**

        The next pair of averages.
        """
        rows, columns = _row_and_column_means(jnp.square(grad) + 1e-30)
        return self.averages.update(moments[0], rows), self.averages.update(moments[1], columns)

    def preconditioner(
        self, moments: _MomentPair
    ) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """Two factors whose product estimates (second moment)^(-1/2), for each decay.

        They are left apart because the product is as large as the tensor: multiply them inside the
        `features` of `per_parameter`, a tile at a time.

        **Arguments:**

        - `moments`: What `update` returned.

        **Returns:**

        The factors for the rows and for the columns, which broadcast against each other. For a
        vector or a scalar, the second is 1.
        """
        rows, columns = moments
        shape = jnp.broadcast_shapes(rows.shape, columns.shape)[1:]
        if len(shape) < 2:
            return _safe_rsqrt(rows + 1e-9), jnp.ones((1,) * rows.ndim, rows.dtype)
        _, second_longest = _longest_axes(shape)
        mean = jnp.mean(rows, axis=1 + second_longest, keepdims=True)  # Axis 0 holds the decays.
        return _safe_rsqrt(rows / (mean + 1e-9)), _safe_rsqrt(columns)


def checked_decays(decays: Sequence[float]) -> tuple[float, ...]:
    """`decays` as a tuple, if each is at least 0 and below 1."""
    if len(decays) == 0 or not all(0 <= decay < 1 for decay in decays):
        raise ValueError(
            f"`decays` must be one or more numbers, each at least 0 and below 1, got {decays!r}."
        )
    return tuple(float(decay) for decay in decays)


def _row_and_column_means(tensor: Array) -> tuple[Array, Array]:
    """The means over each of the two longest axes. A vector or a scalar is returned twice."""
    if tensor.ndim < 2:
        return tensor, tensor
    longest, second = _longest_axes(tensor.shape)
    return jnp.mean(tensor, longest, keepdims=True), jnp.mean(tensor, second, keepdims=True)


def _longest_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The longest axis and the second longest. Of two equal axes, the later counts as longer."""
    by_length = sorted(range(len(shape)), key=lambda axis: shape[axis])
    return by_length[-1], by_length[-2]


def _safe_rsqrt(x: Array) -> Array:
    return lax.rsqrt(jnp.maximum(x, 1e-9))
