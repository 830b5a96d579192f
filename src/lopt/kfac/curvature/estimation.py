"""Estimates the curvature's blocks from a batch, averages them, and applies their inverses.

The curvature in the parameters is the mean over the examples of Jᵀ H J, where J is the Jacobian of
an example's outputs z, and H is the curvature of its loss in z. If a cotangent v on z has E[v vᵀ] =
H, then a backward pass from v gives a gradient whose outer product estimates Jᵀ H J. The `MODES`
differ only in how they choose v. With S a matrix for which S Sᵀ = H:

- `fisher_gradients` takes the loss's gradient at a sampled target.
- `fisher_empirical` takes it at the true target, which gives the empirical Fisher instead.
- The `curvature_prop` modes multiply S by random signs.
- The `exact` modes make one pass for each column of S, and sum the results.

`sum_over_passes` makes those passes, and in `estimate_curvature` each block summarises them.
`Average` carries the statistics from batch to batch, `inversion.py` inverts them, and
`precondition` applies the inverses to a gradient.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from lopt._internal.trees import all_finite, select
from lopt.kfac.curvature import padding
from lopt.kfac.curvature.blocks import Symmetric, Tokens, factor_diagonal, gram_factor, merge_tied
from lopt.kfac.curvature.layers import Layer, parts_of, to_leaves
from lopt.kfac.curvature.signals import (
    PerUse,
    WeightRows,
    squared_gradients,
    tapped_uses,
    weight_rows,
)
from lopt.kfac.curvature.traced_model import Likelihoods, TracedModel
from lopt.kfac.finder.uses import ParameterUse
from lopt.kfac.shards import BatchShards, vary, varying_axes
from lopt.likelihoods import AbstractLikelihood

MODES = (
    "fisher_gradients",
    "fisher_empirical",
    "fisher_exact",
    "fisher_curvature_prop",
    "ggn_exact",
    "ggn_curvature_prop",
)

# How many times the size of its average one batch's factor may be.
_MAX_GROWTH = 20

# For each layer, the statistics of its inputs and of its passes: A and G for a Kronecker block.
_Statistics = list[tuple[PyTree, PyTree]]


@final
class Average(eqx.Module):
    """A moving average of the layers' statistics: w ← βw + 1, M ← M + (M_batch - M)/w.

    The total weight w starts at zero, so the first batch replaces the initial M entirely, and the
    average has no bias towards it.
    """

    statistics: _Statistics
    weight: Float[Array, "*lanes"]

    def add(
        self,
        batch: _Statistics,
        decay: Float[Array, ""],
        include: Bool[Array, ""],
        negligible: Float[Array, ""] | None = None,
    ) -> "Average":
        """Takes in one batch, with β = `decay`, if `include` is true and the batch is finite.

        If `negligible` is given, a factor that is far larger than both that and its average is
        scaled down first. The first batch has no average to be compared with, so it is compared
        with the second batch, and scaled down then.

        NaN in the average marks a layer that has no estimate yet, as in a state that was migrated.
        """
        weight = decay * self.weight + 1

        def move(old: PyTree, new: PyTree) -> PyTree:
            old_scale = new_scale = 1.0
            if negligible is not None and jax.tree.leaves(new):
                old_size, new_size = _size(old), _size(new)
                new_scale = _outlier_scale(
                    new_size, jnp.maximum(old_size, negligible), self.weight > 0
                )
                old_scale = _outlier_scale(
                    old_size, jnp.maximum(new_size, negligible), self.weight == 1
                )

            def blend(old: Array, new: Array) -> Array:
                old = jnp.where(jnp.isnan(old), new, old_scale * old)
                return old + (new_scale * new - old) / weight

            return jax.tree.map(blend, old, new)

        pairs = zip(self.statistics, batch, strict=True)
        moved = [(move(old[0], new[0]), move(old[1], new[1])) for old, new in pairs]
        # No entry of a factor is larger than its trace, so the trace is a cheap test of them all.
        parts = jax.tree.leaves(batch, is_leaf=lambda node: isinstance(node, Symmetric))
        is_finite = all_finite([_size(x) if isinstance(x, Symmetric) else x for x in parts])
        return select(include & is_finite, Average(moved, weight), self)


class Measurement(NamedTuple):
    """One batch's statistics for a layer, or for one of the two uses of a tied embedding.

    `inputs` are a mean over `num_rows` rows, for each matrix of the stack. `passes` are a mean over
    the examples.
    """

    inputs: PyTree
    passes: PyTree
    num_rows: Float[Array, " stack"] | None = None


def estimate_curvature(
    model: TracedModel, layers: Sequence[Layer], mode: str, key: PRNGKeyArray, previous: _Statistics
) -> _Statistics:
    """Computes every layer's statistics on one batch, averaged over its shards.

    A matrix whose inputs are all padding has no mean to take, so it reports its `previous` input
    statistics, which leaves their moving average as it was.
    """
    statistics = []
    measured = measure(model, layers, mode, key)
    for measurements, (old_inputs, _) in zip(measured, previous, strict=True):
        inputs, passes = combine(measurements)
        num_rows = measurements[0].num_rows
        if model.may_have_padding and num_rows is not None and len(measurements) == 1:
            inputs = padding.keep_where_no_rows(num_rows > 0, inputs, old_inputs)
        statistics.append((inputs, passes))
    return statistics


def measure(
    model: TracedModel,
    layers: Sequence[Layer],
    mode: str,
    key: PRNGKeyArray,
    *,
    keep_rows: bool = False,
    skip_passes: Collection[int] = (),
) -> list[list[Measurement]]:
    """Computes what each layer's block keeps of one batch.

    Each layer has one `Measurement`, but a tied embedding has a second, for its output head.

    With `keep_rows`, the `inputs` are the rows themselves, for the caller to summarise. The layers
    at the indices in `skip_passes` have `None` for their `passes`.
    """
    rows = [weight_rows(model, layer) if layer.block.reads == "rows" else [] for layer in layers]

    def summarise(records: PerUse, cotangents: PerUse, gradients: list[Array]) -> list[PyTree]:
        def of_layer(layer: Layer, rows: list[WeightRows]) -> list[PyTree]:
            if layer.block.reads == "gradient":
                signal = model.shards.pool(layer.join(gradients))
            elif layer.block.reads == "squares":
                signal = squared_gradients(model, layer, records, cotangents)
            else:
                signal = rows[0].outputs(cotangents)
            heads = [gram_factor(head.outputs(cotangents), 0) for head in rows[1:]]
            return [layer.block.pass_statistics(signal), *heads]

        return [
            [None] if index in skip_passes else of_layer(layer, rows[index])
            for index, layer in enumerate(layers)
        ]

    records, passes = sum_over_passes(model, tapped_uses(model, layers), mode, key, summarise)
    matrices = [parts_of(layer)[0] for layer in layers if layer.block.reads == "rows"]
    flags = padding.present_rows(model, matrices) if model.may_have_padding and matrices else None

    def with_inputs(layer: Layer, rows: WeightRows, passes: PyTree) -> Measurement:
        inputs, present = rows.inputs(records, flags)
        if present is None:
            stack, count = (inputs.indices if isinstance(inputs, Tokens) else inputs).shape[:2]
            num_rows = jnp.full(stack, count, model.dtype)
        else:
            inputs, num_rows = padding.drop_absent_rows(model, inputs, present)
        if not keep_rows:
            inputs = model.shards.mean(layer.block.input_statistics(inputs))
        return Measurement(inputs, passes, num_rows)

    measured = []
    for layer, layer_rows, layer_passes in zip(layers, rows, passes, strict=True):
        if layer_rows:
            pairs = zip(layer_rows, layer_passes, strict=True)
            measured.append([with_inputs(layer, *pair) for pair in pairs])
        else:
            measured.append([Measurement(None, layer_passes[0])])
    return measured


def combine(measurements: Sequence[Measurement]) -> tuple[PyTree, PyTree]:
    """A layer's statistics of its inputs and of its passes, from its one or two measurements.

    A tied output head uses the embedding's transpose, so its inputs and passes are swapped.
    """
    own, *heads = measurements
    if not heads:
        return own.inputs, own.passes
    return merge_tied((own.inputs, own.passes), (heads[0].passes, heads[0].inputs))


def sum_over_passes(
    model: TracedModel,
    uses: Sequence[ParameterUse],
    mode: str,
    key: PRNGKeyArray,
    summarise: Callable[[PerUse, PerUse, list[Array]], PyTree],
) -> tuple[PerUse, PyTree]:
    """Makes the mode's backward passes, which one forward pass and its pullback all serve.

    `summarise` gets the records and the cotangents of `uses`, and the leaves' gradients. The result
    is the records, and the summaries summed over the passes and averaged over the shards.
    """
    outputs, likelihoods, recorded, pullback = model.tap(uses)
    records = dict(zip(uses, recorded, strict=True))

    def normalise(v: PyTree, z: PyTree) -> PyTree:
        scale = 1 / math.sqrt(model.batch_size_of(z))
        return jax.tree.map(lambda v, z: vary(scale * v, varying_axes(jax.typeof(z))), v, z)

    def one_pass(index: Int[Array, ""]) -> PyTree:
        v = _output_cotangents(mode, likelihoods, index, key, model.shards)
        gradients, tapped = pullback(list(map(normalise, v, outputs)))
        widened = [g.astype(model.dtype_of(use)) for use, g in zip(uses, tapped, strict=True)]
        cotangents = dict(zip(uses, widened, strict=True))
        return summarise(records, cotangents, [x.astype(model.dtype) for x in gradients])

    indices = jnp.arange(_count_passes(mode, outputs), dtype=jnp.int32)
    if len(indices) == 1:
        return records, model.shards.mean(one_pass(indices[0]))
    axes = varying_axes(*map(jax.typeof, jax.tree.leaves(outputs)))
    zeros = vary(_zeros_like_result(one_pass, indices[0]), axes)

    def add_pass(total: PyTree, index: Int[Array, ""]) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, one_pass(index)), None

    total, _ = lax.scan(add_pass, zeros, indices)
    return records, model.shards.mean(total)


def exact_diagonals(
    model: TracedModel, layers: Sequence[Layer], mode: str, key: PRNGKeyArray
) -> list[Array]:
    """The diagonals that `Generic` blocks estimate, from backward passes of one example at a time.

    `Generic` squares the sum of a batch's gradients, which is one random draw however large the
    batch is. This needs to know no more of the model, but costs a pass for each example.
    """
    outputs, likelihoods, _, pullback = model.tap([])
    size = max(len(z) for z in jax.tree.leaves(outputs))

    def add_example(index: Array, totals: list[Array]) -> list[Array]:
        def keep_one_example(v: Array) -> Array:
            is_chosen = jnp.arange(len(v)) == index % size
            return jnp.where(jnp.expand_dims(is_chosen, range(1, v.ndim)), v, 0) / len(v) ** 0.5

        v = _output_cotangents(mode, likelihoods, index // size, key, model.shards)
        gradients, _ = pullback(jax.tree.map(keep_one_example, v))
        gradients = [x.astype(model.dtype) for x in gradients]
        return [total + x.join(gradients) ** 2 for total, x in zip(totals, layers, strict=True)]

    zeros = [jnp.zeros(layer.shape, model.dtype) for layer in layers]
    count = jnp.int32(size * _count_passes(mode, outputs))
    return lax.fori_loop(jnp.int32(0), count, add_example, zeros)


def precondition(
    layers: Sequence[Layer], inverses: list[PyTree], gradients: list[Array]
) -> list[Array]:
    """Multiplies the gradient by the blocks' inverses, which gives the direction d, leaf by leaf.

    An empty leaf belongs to no layer, and is returned as it came.
    """
    pairs = zip(layers, inverses, strict=True)
    products = (
        layer.block.precondition(inverse, layer.join(gradients)) for layer, inverse in pairs
    )
    return to_leaves(layers, products, gradients)


def empty_curvature(layers: Sequence[Layer], dtype: jnp.dtype) -> tuple[Average, list[PyTree]]:
    """An average of no batches, and inverses of zero, which make no step."""

    def dummies() -> tuple[_Statistics, list[PyTree]]:
        statistics = [_dummy_statistics(layer, dtype) for layer in layers]
        pairs = zip(layers, statistics, strict=True)
        return statistics, [layer.block.invert(*pair, jnp.ones((), dtype)) for layer, pair in pairs]

    statistics, inverses = _zeros_like_result(dummies)
    return Average(statistics, jnp.zeros((), dtype)), inverses


def check_state_fits(layers: Sequence[Layer], average: Average, dtype: jnp.dtype) -> None:
    """Raises a `ValueError` if `average` was made for other layers or other blocks."""
    expected = jax.eval_shape(lambda: [_dummy_statistics(layer, dtype) for layer in layers])
    if jax.tree.map(jnp.shape, expected) != jax.tree.map(jnp.shape, average.statistics):
        raise ValueError(
            "This state was made for other layers than those of `predict`. Call `init` with "
            "the same model, `predict` and `blocks` as `update`. If the model slices a weight "
            "differently from batch to batch, give that weight the generic block."
        )


def output_curvature_root(mode: str, likelihood: AbstractLikelihood) -> Callable[[PyTree], PyTree]:
    """The function that multiplies by S, where S Sᵀ is the Fisher or GGN matrix in the outputs."""
    return likelihood.ggn_root if mode.startswith("ggn") else likelihood.fisher_root


def _size(statistics: PyTree) -> Float[Array, ""]:
    """The trace of a factor. Any other statistics count by the sum of their magnitudes."""
    if isinstance(statistics, Symmetric):
        return factor_diagonal(statistics).sum()
    return jnp.stack([jnp.abs(x).sum() for x in jax.tree.leaves(statistics)]).sum()


def _outlier_scale(size: Array, usual: Array, applies: Array) -> Float[Array, ""]:
    """The multiplier that brings `size` down to `_MAX_GROWTH` times the `usual` one, if over it."""
    too_large = applies & (size > _MAX_GROWTH * usual)
    return jnp.where(too_large, _MAX_GROWTH * usual / jnp.where(too_large, size, 1), 1)


def _count_passes(mode: str, outputs: list[PyTree]) -> int:
    """The exact modes make a pass for each number that the model outputs for one example."""
    return sum(math.prod(z.shape[1:]) for z in jax.tree.leaves(outputs)) if "exact" in mode else 1


def _output_cotangents(
    mode: str,
    likelihoods: Likelihoods,
    index: Int[Array, ""],
    key: PRNGKeyArray,
    shards: BatchShards,
) -> list[PyTree]:
    """Each likelihood's cotangent v in backward pass number `index`, before it is divided by √B."""
    outputs = [likelihood.outputs() for likelihood in likelihoods]
    if mode == "fisher_gradients":
        keys = jr.split(shards.shard_key(key), len(likelihoods))
        return [term.sample_gradient(key) for term, key in zip(likelihoods, keys, strict=True)]

    def times_roots(noises: list[PyTree]) -> list[PyTree]:
        pairs = zip(likelihoods, noises, strict=True)
        return [output_curvature_root(mode, likelihood)(noise) for likelihood, noise in pairs]

    if mode.endswith("curvature_prop"):
        signs = optax.tree.random_like(shards.shard_key(key), outputs, jr.rademacher)
        return times_roots(cast(list, signs))
    if mode == "fisher_empirical":
        v = [_loss_gradient(likelihood) for likelihood in likelihoods]
    else:
        v = times_roots(_basis_vector(outputs, index))
    # Without a sign of its own for each example, the square of their sum would be biased.
    return jax.tree.map(lambda v: v * shards.signs(jr.fold_in(key, index), v), v)


def _loss_gradient(likelihood: AbstractLikelihood) -> PyTree:
    """The gradient of each example's own loss in its outputs, at the true targets.

    It is divided by the root of the weight, so that its square counts by the weight, as the loss
    and every other mode's curvature do.
    """
    grads = jax.grad(lambda outputs: likelihood.losses(outputs).sum())(likelihood.outputs())

    def divide_by_root_weight(grad: Array, weight: Array) -> Array:
        return grad * lax.rsqrt(jnp.where(weight > 0, weight, 1).astype(grad.dtype))

    return jax.tree.map(divide_by_root_weight, grads, likelihood.weights_of_outputs())


def _basis_vector(outputs: list[PyTree], index: Int[Array, ""]) -> list[PyTree]:
    """For every example, a one at place `index` among all its outputs, and zeros elsewhere."""
    arrays, structure = jax.tree.flatten(outputs)
    basis = []
    for z in arrays:
        size = math.prod(z.shape[1:])
        one_hot = jax.nn.one_hot(index, size, dtype=z.dtype).reshape(z.shape[1:])
        basis.append(jnp.broadcast_to(one_hot, z.shape))
        index -= size
    return jax.tree.unflatten(structure, basis)


def _dummy_statistics(layer: Layer, dtype: jnp.dtype) -> tuple[PyTree, PyTree]:
    """The layer's statistics on a row of zeros. Only their shapes and dtypes are of use."""
    if layer.block.reads != "rows":
        return None, layer.block.pass_statistics(jnp.zeros(layer.shape, dtype))
    stack, outs, ins = layer.shape
    inputs = jnp.zeros((stack, 1, ins), dtype)
    if layer.kind == "embedding":
        inputs = Tokens(jnp.zeros((stack, 1), jnp.int32), ins, dtype)
    passes = layer.block.pass_statistics(jnp.zeros((stack, 1, outs), dtype))
    return layer.block.input_statistics(inputs), passes


def _zeros_like_result(function: Callable[..., PyTree], *arguments: Array) -> PyTree:
    """Zeros shaped like the function's result, which is traced but not computed."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *arguments))
