"""Keeps padding, which is whatever has a weight of zero in the loss, out of the input factors.

The cotangents of padding are zero, so it adds nothing to G, to a diagonal block or to the quadratic
model. But A is a mean over a layer's input rows, and must be taken over those that are *present*:

- In an example with no weight of zero, every row is present.
- In any other example, a row is present if it can influence an output whose weight is not zero.

`present_rows` finds those rows, `drop_absent_rows` removes the others from the mean, and
`keep_where_no_rows` deals with a matrix that has no row left.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from lopt._internal.trees import replace_if
from lopt.kfac.curvature.blocks import Tokens
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.finder.parts import Part
from lopt.kfac.finder.products import NoBlockError, ProductSite
from lopt.kfac.finder.uses import ParameterUse
from lopt.kfac.shards import vary, varying_axes

_Inputs = Float[Array, "stack rows n"] | Tokens


def has_weight(model: TracedModel) -> Bool[Array, ""]:
    """Whether any output, on any shard, has a weight other than zero."""
    if not model.may_have_padding:
        return jnp.array(True)
    return _any_on_any_shard(model, [weight != 0 for weight in model.weights()])


def present_rows(
    model: TracedModel, weights: Sequence[Part]
) -> dict[ParameterUse, Bool[Array, "stack ..."]]:
    """Finds which rows are present, for each use of the `weights`.

    A row can influence a weighted output if a cotangent on those outputs reaches it. The
    activations are made to leak for this test, so that a dead unit is not taken for padding. The
    test takes one more pass forwards and backwards, which runs only if some weight is zero.
    """
    sites = [s for part in weights for s in model.roles[part].sites if isinstance(s, ProductSite)]
    uses = [site.use for site in sites]
    masks = [weight != 0 for weight in model.weights()]

    def find_present() -> list[Array]:
        # A layer that starts at zero would hide all those before it.
        nonzero = [jnp.where(jnp.any(x != 0), x, _irregular_like(x) / 64) for x in model.leaves]
        outputs, pullback = model.leaky_vjp(lax.stop_gradient(nonzero), uses)
        pairs = zip(masks, outputs, strict=True)
        cotangents = pullback([jnp.where(mask, _irregular_like(z), 0) for mask, z in pairs])
        unpadded = [rows for part in weights for rows in _in_unpadded_examples(model, part, masks)]
        return [
            jnp.any(site.outputs(cotangent) != 0, -1) | rows
            for site, cotangent, rows in zip(sites, cotangents, unpadded, strict=True)
        ]

    def all_rows(site: ProductSite) -> Array:
        axes = varying_axes(site.use.node.outputs[0].aval, *map(jax.typeof, masks))
        return vary(jnp.ones((site.weight.shape[0], *site.rows), bool), axes)

    has_padding = _any_on_any_shard(model, [~mask for mask in masks])
    rows = replace_if(has_padding, find_present, [all_rows(site) for site in sites])
    return dict(zip(uses, rows, strict=True))


def drop_absent_rows(
    model: TracedModel, inputs: _Inputs, present: Bool[Array, "stack rows"]
) -> tuple[_Inputs, Float[Array, " stack"]]:
    """Zeroes the absent rows, and rescales so that they do not count in the mean of a aᵀ.

    The mean over all rows and shards then equals the mean over the rows that are present. The
    second result is their number on an average shard, for each matrix of the stack.
    """
    count = model.shards.mean(jnp.sum(present, 1).astype(model.dtype))
    num_rows = jnp.where(count > 0, count, 1)
    if isinstance(inputs, Tokens):
        indices = jnp.where(present, inputs.indices, inputs.size)
        return Tokens(indices, inputs.size, inputs.dtype, num_rows), count
    scale = jnp.sqrt(present.shape[1] / num_rows)
    return jnp.where(present[..., None], scale[:, None, None] * inputs, 0), count


def keep_where_no_rows(has_rows: Bool[Array, " stack"], new: PyTree, old: PyTree) -> PyTree:
    """The `new` statistics of the inputs, but the `old` for a matrix with no row to average."""

    def choose(new: Array, old: Array) -> Array:
        # The statistics of a user's block need not be stacked.
        flags = has_rows if new.shape[:1] == has_rows.shape else jnp.any(has_rows)
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, new.ndim)), new, old)

    return jax.tree.map(choose, new, old)


def _in_unpadded_examples(model: TracedModel, part: Part, masks: list[Array]) -> list[Array]:
    """For each use of a weight, flags the rows of the examples that have no weight of zero.

    If the rows cannot be matched to examples, it flags none, and the test of influence decides.
    """
    sites = model.roles[part].sites
    unknown = [jnp.array(False)] * len(sites)
    try:
        axes = [found.axis for found in model.find_batch(part)]
    except NoBlockError:
        return unknown
    size = sites[0].rows[axes[0]]
    if model.batch_size is not None or any(len(mask) != size for mask in masks):
        return unknown
    unpadded = jnp.all(jnp.stack([jnp.all(mask.reshape(size, -1), 1) for mask in masks]), 0)
    return [
        lax.broadcast_in_dim(unpadded, (1, *site.rows), (1 + axis,))
        for site, axis in zip(sites, axes, strict=True)
    ]


def _any_on_any_shard(model: TracedModel, flags: list[Array]) -> Bool[Array, ""]:
    on_this_shard = jnp.any(jnp.stack([jnp.any(array) for array in flags]))
    return model.shards.mean(on_this_shard.astype(model.dtype)) > 0


def _irregular_like(like: Array) -> Array:
    """Numbers from 1 to 3 that no sum is likely to cancel. Random ones would cost more."""
    values = 2 + jnp.cos(jnp.arange(like.size, dtype=jnp.float32))
    return vary(values.reshape(like.shape).astype(like.dtype), varying_axes(jax.typeof(like)))
