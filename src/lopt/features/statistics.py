"""Features of a whole tensor."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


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
