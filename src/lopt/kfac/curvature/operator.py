"""The curvature of a whole data set as a matrix to compute with, for Laplace and influence methods.

`Curvature` keeps each layer's block as its eigenvectors and eigenvalues. Those of a Kronecker block
come from its two factors', so any function of the matrix costs two rotations and a product, and the
damping is added exactly. EKFAC (George et al. 2018) keeps the same eigenvectors, and measures the
eigenvalues: the diagonal of the true block in that basis, which is the closest that it can come.
"""

from collections.abc import Callable, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from lopt._internal.checks import check_positive
from lopt._internal.trees import replace_if
from lopt.kfac.curvature.blocks import PRECISION
from lopt.kfac.curvature.layers import Layer, to_leaves
from lopt.kfac.curvature.parameters import ParameterLayout

# A coordinate must be this many times its rounding error, for an error bar to be right to a few %.
_MARGIN = 16


@final
class Spectrum(eqx.Module):
    """One block: its `values`, shaped as the layer is, and the eigenvectors of either side.

    A side that is diagonal has `None`.
    """

    values: Float[Array, "..."]
    left: Float[Array, "stack out out"] | None = None
    right: Float[Array, "stack in in"] | None = None

    def rotate(self, array: Array, *, back: bool = False) -> Array:
        """Takes an array that is shaped as the layer is into the eigenbasis, or back out of it."""
        if self.left is not None:
            array = jnp.matmul(self.left if back else self.left.mT, array, precision=PRECISION)
        if self.right is not None:
            array = jnp.matmul(array, self.right.mT if back else self.right, precision=PRECISION)
        return array

    def rounding(self) -> Float[Array, "..."]:
        """How small each eigenvalue can be before rounding spoils a product with its vector.

        A gradient's entries are as large as the roots of the block's diagonal. Rotating it rounds
        each of their terms, and a small eigenvalue's coordinate is what is left of their sum.
        """
        squared = Spectrum(self.values, *jax.tree.map(jnp.square, (self.left, self.right)))
        noise = squared.rotate(squared.rotate(self.values, back=True))
        # The eigenvalues themselves were found from a root, in float64.
        return (_MARGIN * jnp.finfo(self.values.dtype).eps) ** 2 * noise + 1e-28 * self.values.max()


class Arrangement:
    """The model's leaves and its layers. It is opaque, so a saved file describes none of it."""

    def __init__(self, layout: ParameterLayout, layers: Sequence[Layer]):
        self.layout, self.layers = layout, tuple(layers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arrangement) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.layout, self.layers))


@final
class Curvature(eqx.Module):
    """A block-diagonal approximation F to a model's curvature. `lopt.kfac.estimate` makes one.

    A vector is shaped like the model, as a gradient is. If the curvature is of a part of the model,
    a vector may leave out the rest, and results hold `None` there.

    It passes through `jit`, and its methods can be differentiated and vectorised. To load a saved
    one, give `lopt.load` a template that was estimated in the same way from any one batch.

    ```python
    posterior = curvature.scale(curvature.num_examples)
    variance = optax.tree.vdot(slope, posterior.solve(slope, prior_precision))  # Of one output.
    ```

    **Attributes:**

    - `num_examples`: The number of examples that it is the mean over. Padding does not count.
    - `paths`: The leaves that it covers.
    """

    num_examples: Int[Array, ""]
    paths: tuple[str, ...] = eqx.field(static=True)
    _spectra: list[Spectrum]
    _arrangement: Arrangement = eqx.field(static=True, repr=False)

    def multiply(self, v: PyTree) -> PyTree:
        """F v."""
        return self._apply(v, lambda values: values)

    def solve(self, v: PyTree, damping: ArrayLike) -> PyTree:
        """(F + damping I)⁻¹ v, exactly. The damping must be positive."""
        shift = self._checked_damping(damping)
        return self._apply(v, lambda values: 1 / (values + shift))

    def log_det(self, damping: ArrayLike) -> Float[Array, ""]:
        """The logarithm of the determinant of F + damping I. The damping must be positive."""
        shift = self._checked_damping(damping)
        return jnp.stack([jnp.log(x.values + shift).sum() for x in self._spectra]).sum()

    def trace(self) -> Float[Array, ""]:
        """The sum of F's diagonal."""
        return jnp.stack([x.values.sum() for x in self._spectra]).sum()

    def sample(self, key: PRNGKeyArray, damping: ArrayLike) -> PyTree:
        """A vector from N(0, (F + damping I)⁻¹). The damping must be positive."""
        shift = self._checked_damping(damping)
        layout = self._arrangement.layout

        def draw(block: Spectrum, key: PRNGKeyArray) -> Array:
            noise = jr.normal(key, block.values.shape, block.values.dtype)
            return block.rotate(noise * jax.lax.rsqrt(block.values + shift), back=True)

        arrays = map(draw, self._spectra, jr.split(key, len(self._spectra)))
        return layout.unflatten(to_leaves(self._arrangement.layers, arrays, layout.zeros()))

    def scale(self, factor: ArrayLike) -> "Curvature":
        """The `Curvature` that is `factor` times this one, such as the sum over the examples."""
        factor = self._checked("factor", factor, or_zero=True)
        spectra = [Spectrum(factor * x.values, x.left, x.right) for x in self._spectra]
        return Curvature(self.num_examples, self.paths, spectra, self._arrangement)

    def _apply(self, v: PyTree, function: Callable[[Array], Array]) -> PyTree:
        """Multiplies by the matrix that has F's eigenvectors, and `function` of its eigenvalues."""
        layout, layers = self._arrangement.layout, self._arrangement.layers
        leaves = [leaf.astype(self._dtype()) for leaf in layout.flatten(v)]
        arrays = (
            block.rotate(function(block.values) * block.rotate(layer.join(leaves)), back=True)
            for block, layer in zip(self._spectra, layers, strict=True)
        )
        return layout.unflatten(to_leaves(layers, arrays, leaves), like=v)

    def _checked_damping(self, damping: ArrayLike) -> Float[Array, ""]:
        """The damping as an array. It is an error if rounding would spoil the damped inverse."""
        shift = self._checked("damping", damping)
        is_lost = _is_lost_in_rounding(self._spectra, shift)
        message = (
            f"{self._dtype()} cannot hold the inverse of this curvature at so small a `damping`. "
            "Some of a layer's inputs are nearly constant, or nearly follow from the others. "
            "Centre and scale them, raise `damping`, or work in float64 with `jax_enable_x64`."
        )
        if isinstance(is_lost, Tracer):
            return eqx.error_if(shift, is_lost, message)
        if is_lost:
            raise ValueError(message)
        return shift

    def _checked(self, name: str, value: Any, *, or_zero: bool = False) -> Float[Array, ""]:
        """Checks for one positive number. A traced one is checked when the program runs."""
        if jnp.shape(value) != ():
            raise ValueError(f"`{name}` must be one number, got shape {jnp.shape(value)}.")
        if not isinstance(value, Tracer):
            check_positive(name, value.item() if eqx.is_array(value) else value, or_zero=or_zero)
            return jnp.asarray(value, self._dtype())
        array = jnp.asarray(value).astype(self._dtype())
        is_valid = jnp.isfinite(array) & ((array >= 0) if or_zero else (array > 0))
        least = "zero or more" if or_zero else "above zero"
        return eqx.error_if(array, ~is_valid, f"`{name}` must be a finite number, {least}.")

    def _dtype(self) -> jnp.dtype:
        return self._spectra[0].values.dtype


@jax.jit
def _is_lost_in_rounding(spectra: list[Spectrum], shift: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether any damped eigenvalue is below its `rounding`. Only a tiny damping needs the test."""
    spectra, shift = jax.lax.stop_gradient((spectra, shift))
    rotated = [x for x in spectra if x.left is not None or x.right is not None]

    def is_lost(block: Spectrum) -> Array:
        # This bounds all of `block.rounding()`, and is much cheaper to compute.
        bound = 2 * ((_MARGIN * jnp.finfo(shift.dtype).eps) ** 2 + 1e-28) * block.values.max()
        return replace_if(
            shift < bound,
            lambda: jnp.any(block.values + shift < block.rounding()),
            jnp.array(False),
        )

    return jnp.any(jnp.array(list(map(is_lost, rotated)), bool))
