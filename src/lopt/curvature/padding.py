"""Keeps what has weight zero out of the layers' inputs.

The cotangents of padding are zero, so it adds nothing to G, to a diagonal block or to the quadratic
model. But A is a mean over a layer's rows, and must be taken over those that are present:

- In an example with no weight of zero, every row is.
- In any other, a row is present if it can influence an output whose weight is not zero.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from lopt._internal.trees import replace_if
from lopt.curvature.blocks import Tokens
from lopt.curvature.jaxprs.products import NoBlockError, Product
from lopt.curvature.jaxprs.uses import Use
from lopt.curvature.shards import vary, varying_axes
from lopt.curvature.traced_model import TracedModel


def has_weight(model: TracedModel) -> Bool[Array, ""]:
    """Whether any output, on any shard, has a weight other than zero."""
    if not model.may_have_padding:
        return jnp.array(True)
    return _any(model, [weight != 0 for weight in model.weights()])


def present_rows(model: TracedModel, leaves: Sequence[int]) -> dict[Use, Bool[Array, "stack ..."]]:
    """For each use of these weight matrices, which of its rows are present.

    It takes one more pass forwards and backwards, which runs only if some weight is zero.
    """
    sites = [s for leaf in leaves for s in model.roles[leaf].sites if isinstance(s, Product)]
    weighted = [weight != 0 for weight in model.weights()]

    def find() -> list[Array]:
        # A layer that starts at zero would hide all those before it.
        awake = [jnp.where(jnp.any(x != 0), x, _irregular(x) / 64) for x in model.leaves]
        outputs, pullback = model.leaky_vjp(lax.stop_gradient(awake), [s.use for s in sites])
        cotangents = pullback(
            [jnp.where(on, _irregular(z), 0) for on, z in zip(weighted, outputs, strict=True)]
        )
        unpadded = [
            rows for leaf in leaves for rows in _in_unpadded_examples(model, leaf, weighted)
        ]
        return [
            jnp.any(site.outputs(cotangent) != 0, -1) | rows
            for site, cotangent, rows in zip(sites, cotangents, unpadded, strict=True)
        ]

    def everything(site: Product) -> Array:
        axes = varying_axes(site.use.node.outputs[0].aval, *map(jax.typeof, weighted))
        return vary(jnp.ones((site.weight.shape[0], *site.rows), bool), axes)

    rows = replace_if(_any(model, [~on for on in weighted]), find, list(map(everything, sites)))
    return {site.use: present for site, present in zip(sites, rows, strict=True)}


def drop_absent(
    model: TracedModel,
    inputs: Float[Array, "stack rows n"] | Tokens,
    present: Bool[Array, "stack rows"],
) -> tuple[Float[Array, "stack rows n"] | Tokens, Bool[Array, " stack"]]:
    """Makes a mean of a aᵀ over all rows and shards equal that over the rows that are present.

    Also returns whether there are any, for each matrix of the stack.
    """
    count = model.shards.mean(jnp.sum(present, 1).astype(model.dtype))
    num_rows = jnp.where(count > 0, count, 1)
    if isinstance(inputs, Tokens):
        indices = jnp.where(present, inputs.indices, inputs.size)
        return Tokens(indices, inputs.size, inputs.dtype, num_rows), count > 0
    scale = jnp.sqrt(present.shape[1] / num_rows)
    return jnp.where(present[..., None], scale[:, None, None] * inputs, 0), count > 0


def keep_unseen(seen: Bool[Array, " stack"], new: PyTree, old: PyTree) -> PyTree:
    """The `new` statistics of the inputs, but the `old` for a matrix with no row to average."""

    def choose(new: Array, old: Array) -> Array:
        # The statistics of a user's block need not be stacked.
        flags = seen if new.shape[:1] == seen.shape else jnp.any(seen)
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, new.ndim)), new, old)

    return jax.tree.map(choose, new, old)


def _in_unpadded_examples(model: TracedModel, leaf: int, weighted: list[Array]) -> list[Array]:
    """For each use, the rows of the examples that have no weight of zero, if they can be found."""
    sites = model.roles[leaf].sites
    unknown = [jnp.array(False)] * len(sites)
    try:
        axes = model.batch_axes(leaf)
    except NoBlockError:
        return unknown
    size = sites[0].rows[axes[0]]
    if model.batch_size is not None or any(len(on) != size for on in weighted):
        return unknown
    unpadded = jnp.all(jnp.stack([jnp.all(on.reshape(size, -1), 1) for on in weighted]), 0)
    return [
        lax.broadcast_in_dim(unpadded, (1, *site.rows), (1 + axis,))
        for site, axis in zip(sites, axes, strict=True)
    ]


def _any(model: TracedModel, flags: list[Array]) -> Bool[Array, ""]:
    here = jnp.any(jnp.stack([jnp.any(x) for x in flags]))
    return model.shards.mean(here.astype(model.dtype)) > 0


def _irregular(like: Array) -> Array:
    """Numbers from 1 to 3 that no sum is likely to cancel. Random ones would cost more."""
    values = 2 + jnp.cos(jnp.arange(like.size, dtype=jnp.float32))
    return vary(values.reshape(like.shape).astype(like.dtype), varying_axes(jax.typeof(like)))
