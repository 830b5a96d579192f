"""What the rule needs of an array library.

The rule writes `x *= y` where it no longer needs the old `x`. PyTorch then works in place, which
avoids a copy, and JAX makes a new array.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Array = Any
"""A JAX array or a PyTorch tensor, in float32."""


class Backend(NamedTuple):
    """An array library, and the few operations that JAX and PyTorch spell differently.

    - `xp`: `jax.numpy` or `torch`.
    - `array`: Makes a float32 array of numbers on the host.
    - `identity`: Makes the identity matrix of a size.
    - `einsum`: Contracts two arrays, in full precision.
    - `add_product`: The first array plus the product of the other two. It may overwrite the first.
    - `mean_product`: The mean of the products of two arrays' entries, over their last two axes.
    - `stop_gradient`, `take_along_axis`: As in JAX.
    - `orthonormalise`: The Q of the QR decomposition of each of a batch of matrices.
    """

    xp: Any
    array: Callable[[Any], Array]
    identity: Callable[[int], Array]
    einsum: Callable[[str, Array, Array], Array]
    add_product: Callable[[Array, Array, Array], Array]
    mean_product: Callable[[Array, Array], Array]
    stop_gradient: Callable[[Array], Array]
    take_along_axis: Callable[[Array, Array, int], Array]
    orthonormalise: Callable[[Array], Array]


def average(values: Array, weights: Array) -> Array:
    """The weighted mean, or zero if there is no weight."""
    return (values * weights).sum() / (weights.sum() + 1e-9)


def round_updates(
    xp: Any, rounded: Callable[[Array], Array], params: Array, updates: Array, remainder: Array
) -> tuple[Array, Array]:
    """Rounds updates for half-precision parameters, and returns the remainder for later steps.

    `rounded` gives the nearest numbers of the parameters' precision. An entry whose update is zero
    does not move, whatever its remainder is.
    """
    wanted = updates + remainder
    taken = xp.where(updates == 0, 0, rounded(rounded(params + wanted) - params))
    return taken, wanted - (rounded(params + taken) - params)
