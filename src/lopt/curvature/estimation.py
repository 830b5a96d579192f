"""Estimates the curvature's blocks from a batch, averages them, inverts them and applies them.

The curvature in the parameters is the mean over the examples of Jᵀ H J, where J is the Jacobian of
an example's outputs z, and H is the curvature of its loss in z. If a cotangent v on z has E[v vᵀ] =
H, then a backward pass from v gives a gradient whose outer product estimates Jᵀ H J. The `MODES`
differ only in how they choose v. With S a matrix for which S Sᵀ = H:

- `fisher_gradients` takes the loss's gradient at a sampled target.
- `fisher_empirical` takes it at the true target, which gives the empirical Fisher instead.
- The `curvature_prop` modes multiply S by random signs.
- The `exact` modes make one pass for each column of S, and sum the results.

`estimate_curvature` makes those passes, and `LayerSignals` turns what they record into what each
layer's block reads. `Average` carries the statistics from batch to batch, `invert_blocks` inverts
them, and `precondition` applies the inverses to a gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from lopt._internal.trees import all_finite, select
from lopt.curvature import padding
from lopt.curvature.blocks import PRECISION, Tokens
from lopt.curvature.jaxprs.products import ProductSite
from lopt.curvature.jaxprs.roles import ElementwiseSite
from lopt.curvature.jaxprs.uses import ParameterUse
from lopt.curvature.layers import Layer
from lopt.curvature.likelihoods import AbstractLikelihood
from lopt.curvature.shards import BatchShards, vary, varying_axes
from lopt.curvature.traced_model import Likelihoods, TracedModel

MODES = (
    "fisher_gradients",
    "fisher_empirical",
    "fisher_exact",
    "fisher_curvature_prop",
    "ggn_exact",
    "ggn_curvature_prop",
)

_PerUse = dict[ParameterUse, Array]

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
        self, batch: _Statistics, decay: Float[Array, ""], include: Bool[Array, ""]
    ) -> "Average":
        """Takes in one batch, with β = `decay`, if `include` is true and the batch is finite."""
        weight = decay * self.weight + 1
        moved = jax.tree.map(lambda old, new: old + (new - old) / weight, self.statistics, batch)
        return select(include & all_finite(batch), Average(moved, weight), self)


def estimate_curvature(
    model: TracedModel, layers: Sequence[Layer], mode: str, key: PRNGKeyArray, previous: _Statistics
) -> _Statistics:
    """Computes every layer's statistics on one batch, averaged over its shards.

    One forward pass and its pullback serve all the layers and all the backward passes. A matrix
    whose inputs are all padding has no mean to take, so it reports its `previous` input statistics,
    which leaves their moving average as it was.
    """
    readers = [LayerSignals(model, layer) for layer in layers]
    uses = [use for reader in readers for use in reader.uses]
    outputs, likelihoods, recorded, pullback = model.tap(uses)
    records = dict(zip(uses, recorded, strict=True))

    def normalise(v: PyTree, z: PyTree) -> PyTree:
        scale = 1 / math.sqrt(model.batch_size_of(z))
        return jax.tree.map(lambda v, z: vary(scale * v, varying_axes(jax.typeof(z))), v, z)

    def one_pass(index: Int[Array, ""]) -> list[PyTree]:
        v = _output_cotangents(mode, likelihoods, index, key, model.shards)
        gradients, tapped = pullback(list(map(normalise, v, outputs)))
        gradients = [x.astype(model.dtype) for x in gradients]
        widened = [g.astype(model.dtype_of(use)) for use, g in zip(uses, tapped, strict=True)]
        cotangents = dict(zip(uses, widened, strict=True))
        return [
            layer.block.pass_statistics(reader.pass_signal(records, cotangents, gradients))
            for layer, reader in zip(layers, readers, strict=True)
        ]

    indices = jnp.arange(_count_passes(mode, outputs), dtype=jnp.int32)
    if len(indices) == 1:
        passes = one_pass(indices[0])
    else:
        axes = varying_axes(*map(jax.typeof, jax.tree.leaves(outputs)))
        zeros = vary(_zeros_like_result(one_pass, indices[0]), axes)
        passes, _ = lax.scan(
            lambda total, i: (jax.tree.map(jnp.add, total, one_pass(i)), None), zeros, indices
        )
    matrices = [layer.leaves[0] for layer in layers if layer.block.reads == "rows"]
    present = padding.present_rows(model, matrices) if model.may_have_padding and matrices else {}

    def input_statistics(layer: Layer, reader: LayerSignals, old: PyTree) -> PyTree:
        if layer.block.reads != "rows":
            return None
        rows = reader.inputs(records)
        if not present:
            return model.shards.mean(layer.block.input_statistics(rows))
        rows, has_rows = padding.drop_absent_rows(model, rows, reader.present(present))
        new = model.shards.mean(layer.block.input_statistics(rows))
        return padding.keep_where_no_rows(has_rows, new, old)

    inputs = map(input_statistics, layers, readers, [old for old, _ in previous])
    return list(zip(inputs, model.shards.mean(passes), strict=True))


def invert_blocks(
    layers: Sequence[Layer], average: Average, damping: Float[Array, ""], old: list[PyTree]
) -> list[PyTree]:
    """Inverts every block. A block keeps its `old` inverse if the new one is not finite.

    All the blocks keep theirs until the average has taken in a batch.
    """
    inverses = []
    for layer, statistics, previous in zip(layers, average.statistics, old, strict=True):
        inverse = layer.block.invert(*statistics, damping)
        inverses.append(select(all_finite(inverse) & (average.weight > 0), inverse, previous))
    return inverses


def precondition(
    layers: Sequence[Layer], inverses: list[PyTree], gradients: list[Array]
) -> list[Array]:
    """Multiplies the gradient by the blocks' inverses, which gives the direction d, leaf by leaf.

    An empty leaf belongs to no layer, and is returned as it came.
    """
    flat = {}
    for layer, inverse in zip(layers, inverses, strict=True):
        flat |= layer.split(layer.block.precondition(inverse, layer.join(gradients)))
    return [flat.get(leaf, x).reshape(x.shape) for leaf, x in enumerate(gradients)]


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
            "the same model, `predict` and `blocks` as `update`."
        )


def output_curvature_root(mode: str, likelihood: AbstractLikelihood) -> Callable[[PyTree], PyTree]:
    """The function that multiplies by S, where S Sᵀ is the Fisher or GGN matrix in the outputs."""
    return likelihood.ggn_root if mode.startswith("ggn") else likelihood.fisher_root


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
    """The gradient of each example's own loss in its outputs, at the true targets."""
    return jax.grad(lambda outputs: likelihood.losses(outputs).sum())(likelihood.outputs())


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


class LayerSignals:
    """Turns what `TracedModel.tap` gives for one layer's `uses` into what the layer's block reads.

    A *record* is the operand that a parameter was applied to, and a *cotangent* is that of the
    result. Both come as dictionaries by use, which may hold the uses of other layers too.

    Blocks are real. A real weight acts on the real and imaginary parts of a complex input alike, so
    each complex row counts as two real ones. In JAX's convention the weight's cotangent is Re(g
    aᵀ), which pairs Re a with Re g, and Im a with -Im g.
    """

    def __init__(self, model: TracedModel, layer: Layer):
        self._model, self._layer = model, layer
        sites = [] if layer.block.reads == "gradient" else model.roles[layer.leaves[0]].sites
        self._products = [site for site in sites if isinstance(site, ProductSite)]
        self._elementwise = [site for site in sites if isinstance(site, ElementwiseSite)]
        self.uses = [site.use for site in sites]
        self._gains = {use: model.gain(use, model.dtype_of(use)) for use in self.uses}
        self._biases = [model.roles[leaf].sites[0].use for leaf in layer.leaves[1:]]

    def inputs(self, records: _PerUse) -> Array | Tokens:
        """The input rows a of all the layer's uses, pooled to the shape (stack, rows, in)."""
        rows = _pool_rows(self._inputs(records))
        if self._layer.kind == "embedding":
            return Tokens(rows[..., 0], self._layer.shape[2], self._model.dtype)
        return rows

    def present(self, flags: _PerUse) -> Array:
        """Arranges a flag for each row of each use as `inputs` does the rows: (stack, rows)."""
        splits = self._layer.kind != "embedding"  # An embedding's row numbers are never complex.
        columns = [
            jnp.stack([flags[use]] * (2 if splits and use.is_complex else 1), -1)[..., None]
            for use in self.uses
        ]
        return _pool_rows(columns)[..., 0]

    def pass_signal(self, records: _PerUse, cotangents: _PerUse, gradients: list[Array]) -> Array:
        """The signal that the layer's block `reads`, for one backward pass."""
        if self._layer.block.reads == "gradient":
            return self._model.shards.pool(self._layer.join(gradients))
        if self._layer.block.reads == "rows":
            return _pool_rows(self._outputs(cotangents))
        axes = self._model.batch_axes(self._layer.leaves[0])
        if self._products:
            return self._product_squares(records, cotangents, axes)
        total = sum(
            jnp.real(
                self._gains[site.use]
                * _example_gradients(site, records[site.use], cotangents[site.use], axis)
            )
            for site, axis in zip(self._elementwise, axes, strict=True)
        )
        return jnp.sum(total**2, axis=0).reshape(self._layer.shape)

    def _inputs(self, records: _PerUse) -> list[Array]:
        if self._layer.kind == "embedding":
            return [site.inputs(records[site.use]) for site in self._products]
        rows = []
        for site in self._products:
            dtype = self._model.dtype_of(site.use)
            a = self._gains[site.use] * site.inputs(records[site.use]).astype(dtype)
            for bias in self._biases:
                # What a merged bias is multiplied by is the input of the matrix's last column.
                column = self._model.gain(bias, dtype) * jnp.ones_like(a[..., :1])
                a = jnp.concatenate([a, column], -1)
            rows.append(_as_real_rows(a))
        return rows

    def _outputs(self, cotangents: _PerUse) -> list[Array]:
        pairs = [(site.use, site.outputs(cotangents[site.use])) for site in self._products]
        if self._layer.kind == "embedding":
            # Row numbers cannot carry an embedding's gain, so its cotangents do.
            return [jnp.real(self._gains[use] * g) for use, g in pairs]
        return [_as_real_rows(jnp.conj(g)) for _, g in pairs]

    def _product_squares(self, records: _PerUse, cotangents: _PerUse, axes: list[int]) -> Array:
        """Sums the squares of the examples' gradients for a weight. `axes` locate the batch."""

        def by_example(arrays: list[Array]) -> Array:
            moved = [jnp.moveaxis(x, 1 + axis, 0) for x, axis in zip(arrays, axes, strict=True)]
            return jax.vmap(_pool_rows)(moved)

        def outer(g: Array, a: Array) -> Array:
            if self._layer.kind != "embedding":
                return jnp.einsum("sro,sri->soi", g, a, precision=PRECISION)
            table = jnp.zeros(self._layer.shape[:0:-1], g.dtype)
            return jax.vmap(lambda g, a: table.at[a[:, 0]].add(g, mode="drop").T)(g, a)

        g, a = by_example(self._outputs(cotangents)), by_example(self._inputs(records))
        if g.shape[2] == 1 and self._layer.kind != "embedding":
            return outer(g[:, :, 0].swapaxes(0, 1) ** 2, a[:, :, 0].swapaxes(0, 1) ** 2)
        # One example at a time: all their gradients at once would be B times the weight's size.
        first = outer(g[0], a[0]) ** 2
        return lax.scan(lambda total, ga: (total + outer(*ga) ** 2, None), first, (g[1:], a[1:]))[0]


def _as_real_rows(rows: Array) -> Array:
    """Gives complex rows one more axis, after those of the rows, for their two parts."""
    return jnp.stack([rows.real, rows.imag], -2) if jnp.iscomplexobj(rows) else rows


def _pool_rows(arrays: list[Array]) -> Array:
    """Joins arrays of shape (stack, *rows, n) into one of shape (stack, rows, n)."""
    return jnp.concatenate([x.reshape(len(x), -1, x.shape[-1]) for x in arrays], axis=1)


def _example_gradients(site: ElementwiseSite, record: Array, cotangent: Array, axis: int) -> Array:
    """Each example's gradient for a scale or a shift at one site, as (batch, size of the leaf)."""
    if site.use.kind == "scale":
        # The other operand may be a scalar, which inside a scan has only the loops' axes.
        record = lax.broadcast_in_dim(record, cotangent.shape, tuple(range(record.ndim)))
        cotangent = cotangent * record.astype(cotangent.dtype)
    others = site.weight.transpose(i for i in range(cotangent.ndim) if i != axis)
    return jax.vmap(others.write, in_axes=axis)(cotangent)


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
