"""The exact output factor of a wide last layer, in time that grows as the factor's size does.

An exact mode makes a backward pass for each of C classes. To add up a C by C product from every one
would take C³ operations an example. But the factor is G = Σ M Mᵀ over the examples, where M takes
noise on the outputs to the layer's cotangent. So column j of G is M (Mᵀ eⱼ): one pass forwards from
the layer and one back, which for a last layer take about C operations each.

That sum has no terms between examples only if they do not depend on each other.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from lopt.kfac.curvature.blocks import PRECISION, Kronecker, Symmetric
from lopt.kfac.curvature.estimation import output_curvature_root
from lopt.kfac.curvature.layers import Layer, parts_of
from lopt.kfac.curvature.signals import tapped_uses, weight_rows
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.finder.products import NoBlockError

# Below this many outputs, the ordinary backward passes are no slower.
_WIDE = 64


def find_heads(model: TracedModel, layers: Sequence[Layer]) -> list[int]:
    """The indices of the wide layers that give the outputs, and whose G is a full matrix."""
    widths = [weight.shape[-1] for weight in model.weights()]
    recency = {leaf: rank for rank, leaf in enumerate(model.last_leaves(math.inf))}
    matrices = [i for i, x in enumerate(layers) if x.kind == "dense" and x.leaves[0] in recency]
    last = sorted(matrices, key=lambda index: recency[layers[index].leaves[0]])[: len(widths)]

    def is_head(layer: Layer) -> bool:
        stack, width, _ = layer.shape
        part = parts_of(layer)[0]
        block = layer.block
        has_full_factor = isinstance(block, Kronecker) and _WIDE <= width <= block.max_factor_size
        is_real = not any(site.use.is_complex for site in model.roles[part].sites)
        with contextlib.suppress(NoBlockError):
            fits = has_full_factor and is_real and stack == 1 and width in widths
            return fits and bool(model.find_batch(part))
        return False

    return [index for index in last if is_head(layers[index])]


class Head:
    """A last layer's M, which takes noise to cotangents of shape (batch, positions, width)."""

    def __init__(self, model: TracedModel, layer: Layer, mode: str):
        uses = tapped_uses(model, [layer])
        [self._rows] = weight_rows(model, layer)
        outputs, likelihoods, records, pullback = model.tap(uses)
        self._records = dict(zip(uses, records, strict=True))
        self._reduces = isinstance(layer.block, Kronecker) and layer.block.sharing == "reduce"

        def from_noise(noise: list[PyTree]) -> Float[Array, "batch positions width"]:
            def cotangent(likelihood: PyTree, noise: PyTree) -> PyTree:
                root = output_curvature_root(mode, likelihood)
                size = model.batch_size_of(noise)
                return jax.tree.map(lambda v: v / math.sqrt(size), root(noise))

            _, tapped = pullback(list(map(cotangent, likelihoods, noise)))
            cotangents = {use: g.astype(model.dtype) for use, g in zip(uses, tapped, strict=True)}
            return self._rows.by_example(self._rows.raw_outputs(cotangents))[:, 0]

        self._from_noise: Callable[[list[PyTree]], Array] = from_noise
        # The pullback is Mᵀ. Only the shape and dtype of the template are used.
        self._template, self._to_noise = jax.vjp(from_noise, outputs)

    @property
    def has_one_position(self) -> bool:
        """Whether the layer is applied once to each example."""
        return self._template.shape[1] == 1

    def output_factor(self) -> Symmetric:
        """G, as the backward passes of an exact mode would add it up."""
        _, positions, width = self._template.shape
        # Each row of `masks` picks one position. KFAC-reduce first adds up the positions'
        # cotangents, so it has a single row that picks them all.
        masks = jnp.eye(positions, dtype=self._template.dtype)
        if self._reduces:
            masks = masks.sum(0, keepdims=True)

        def column(unit: Array) -> Array:
            return lax.map(lambda mask: self._multiply(mask, unit).sum(0), masks).sum(0)

        matrix = lax.map(column, jnp.eye(width, dtype=self._template.dtype))
        return Symmetric.of(((matrix + matrix.T) / 2)[None])

    def eigenvalues(self, left: Array, right: Array | None) -> Float[Array, "1 width inputs"]:
        """EKFAC's eigenvalues in these bases, if the layer `has_one_position`."""
        inputs = self._rows.by_example(self._rows.raw_inputs(self._records))[:, 0, 0]
        if right is not None:
            inputs = jnp.matmul(inputs, right[0], precision=PRECISION)

        def variances(vector: Array) -> Float[Array, " batch"]:
            products = self._multiply(jnp.ones(1, vector.dtype), vector)
            return jnp.maximum(jnp.sum(products * vector[None], 1), 0)

        return jnp.matmul(lax.map(variances, left[0].T), inputs**2, precision=PRECISION)[None]

    def _multiply(self, mask: Array, vector: Array) -> Float[Array, "batch width"]:
        """Each example's M Mᵀ times a vector, at the positions that `mask` marks with ones."""
        placed = jnp.broadcast_to(jnp.outer(mask, vector)[None], self._template.shape)
        [noise] = self._to_noise(placed)
        return jnp.sum(self._from_noise(noise) * mask[None, :, None], 1)
