"""Estimates the blocks from a batch, averages them, inverts them and applies the inverses.

The cotangents v on a model's outputs whose outer products estimate the loss's curvature.

Turns what the taps record into what a block reads.

Blocks are real. A real weight acts on the real and imaginary parts of a complex input alike, so
each complex row is two real ones. In JAX's convention the weight's cotangent is Re(g aᵀ), which
pairs Re a with Re g, and Im a with -Im g.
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
from lopt.curvature.jaxprs.products import Product
from lopt.curvature.jaxprs.roles import Elementwise
from lopt.curvature.jaxprs.uses import Use
from lopt.curvature.layers import Layer
from lopt.curvature.likelihoods import AbstractLikelihood
from lopt.curvature.shards import Shards, vary, varying_axes
from lopt.curvature.traced_model import TracedModel

MODES = (
    "fisher_gradients",
    "fisher_empirical",
    "fisher_exact",
    "fisher_curvature_prop",
    "ggn_exact",
    "ggn_curvature_prop",
)


def output_curvature_root(mode: str, likelihood: AbstractLikelihood) -> Callable[[PyTree], PyTree]:
    """Multiplication by S, where S Sᵀ is the curvature in the outputs that `mode` stands for."""
    return likelihood.ggn_root if mode.startswith("ggn") else likelihood.fisher_root


def count_passes(mode: str, outputs: list[PyTree]) -> int:
    """The exact modes make a pass for each number that the model outputs for one example."""
    return sum(math.prod(z.shape[1:]) for z in jax.tree.leaves(outputs)) if "exact" in mode else 1


def output_cotangents(
    mode: str,
    likelihoods: tuple[AbstractLikelihood, ...],
    index: Int[Array, ""],
    key: PRNGKeyArray,
    shards: Shards,
) -> list[PyTree]:
    """Each likelihood's v in pass number `index`."""
    outputs = [likelihood.outputs() for likelihood in likelihoods]
    if mode == "fisher_gradients":
        keys = jr.split(shards.own_key(key), len(likelihoods))
        return [each.sample_gradient(key) for each, key in zip(likelihoods, keys, strict=True)]
    if mode.endswith("curvature_prop"):
        signs = cast(list, optax.tree.random_like(shards.own_key(key), outputs, jr.rademacher))
        return [
            output_curvature_root(mode, each)(noise)
            for each, noise in zip(likelihoods, signs, strict=True)
        ]
    if mode == "fisher_empirical":
        v = [_gradient(likelihood) for likelihood in likelihoods]
    else:
        basis = _basis_vector(outputs, index)
        v = [
            output_curvature_root(mode, each)(noise)
            for each, noise in zip(likelihoods, basis, strict=True)
        ]
    # Without a sign of its own for each example, the square of their sum would be biased.
    return jax.tree.map(lambda v: v * shards.signs(jr.fold_in(key, index), v), v)


def _gradient(likelihood: AbstractLikelihood) -> PyTree:
    return jax.grad(lambda outputs: likelihood.losses(outputs).sum())(likelihood.outputs())


def _basis_vector(outputs: list[PyTree], index: Int[Array, ""]) -> list[PyTree]:
    """For every example, a one at place `index` among all its outputs."""
    arrays, structure = jax.tree.flatten(outputs)
    basis = []
    for z in arrays:
        size = math.prod(z.shape[1:])
        one_hot = jax.nn.one_hot(index, size, dtype=z.dtype).reshape(z.shape[1:])
        basis.append(jnp.broadcast_to(one_hot, z.shape))
        index -= size
    return jax.tree.unflatten(structure, basis)


PerUse = dict[Use, Array]


class LayerSignals:
    """One layer's share of the records, and of each pass's cotangents."""

    def __init__(self, model: TracedModel, layer: Layer):
        self._model, self._layer = model, layer
        sites = [] if layer.block.reads == "gradient" else model.roles[layer.leaves[0]].sites
        self._products = [site for site in sites if isinstance(site, Product)]
        self._elementwise = [site for site in sites if isinstance(site, Elementwise)]
        self.uses = [site.use for site in sites]
        self._gains = {use: model.gain(use, model.dtype_of(use)) for use in self.uses}
        self._biases = [model.roles[leaf].sites[0].use for leaf in layer.leaves[1:]]

    def inputs(self, records: PerUse) -> Array | Tokens:
        """The rows a of all uses."""
        rows = _pool(self._inputs(records))
        if self._layer.kind == "embedding":
            return Tokens(rows[..., 0], self._layer.shape[2], self._model.dtype)
        return rows

    def present(self, flags: PerUse) -> Array:
        """Arranges a flag for each row of each use as `inputs` does the rows: (stack, rows)."""
        doubled = self._layer.kind != "embedding"
        columns = [
            jnp.stack([flags[use]] * (2 if doubled and use.is_complex else 1), -1)[..., None]
            for use in self.uses
        ]
        return _pool(columns)[..., 0]

    def of_pass(self, records: PerUse, cotangents: PerUse, gradients: list[Array]) -> Array:
        """The signal that the layer's block reads."""
        if self._layer.block.reads == "gradient":
            return self._model.shards.pool(self._layer.join(gradients))
        if self._layer.block.reads == "rows":
            return _pool(self._outputs(cotangents))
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

    def _inputs(self, records: PerUse) -> list[Array]:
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

    def _outputs(self, cotangents: PerUse) -> list[Array]:
        pairs = [(site.use, site.outputs(cotangents[site.use])) for site in self._products]
        if self._layer.kind == "embedding":
            # Row numbers cannot carry an embedding's gain, so its cotangents do.
            return [jnp.real(self._gains[use] * g) for use, g in pairs]
        return [_as_real_rows(jnp.conj(g)) for _, g in pairs]

    def _product_squares(self, records: PerUse, cotangents: PerUse, axes: list[int]) -> Array:
        def by_example(arrays: list[Array]) -> Array:
            moved = [jnp.moveaxis(x, 1 + axis, 0) for x, axis in zip(arrays, axes, strict=True)]
            return jax.vmap(_pool)(moved)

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


def _pool(arrays: list[Array]) -> Array:
    """Joins arrays of shape (stack, *rows, n) into one of shape (stack, rows, n)."""
    return jnp.concatenate([x.reshape(len(x), -1, x.shape[-1]) for x in arrays], axis=1)


def _example_gradients(site: Elementwise, record: Array, cotangent: Array, axis: int) -> Array:
    if site.use.kind == "scale":
        # The other operand may be a scalar, which inside a scan has only the loops' axes.
        record = lax.broadcast_in_dim(record, cotangent.shape, tuple(range(record.ndim)))
        cotangent = cotangent * record.astype(cotangent.dtype)
    others = site.weight.transpose(i for i in range(cotangent.ndim) if i != axis)
    return jax.vmap(others.write, in_axes=axis)(cotangent)


# For each layer, the statistics of its inputs and of its passes: A and G for a Kronecker block.
Statistics = list[tuple[PyTree, PyTree]]


@final
class Average(eqx.Module):
    """A moving average without a bias to its start: w ← βw + 1, M ← M + (M_batch - M)/w."""

    statistics: Statistics
    weight: Float[Array, "*lanes"]

    def add(self, batch: Statistics, decay: Float[Array, ""], counts: Bool[Array, ""]) -> "Average":
        """Takes in one batch, if it `counts` and is finite."""
        weight = decay * self.weight + 1
        moved = jax.tree.map(lambda old, new: old + (new - old) / weight, self.statistics, batch)
        return select(counts & all_finite(batch), Average(moved, weight), self)


def empty_curvature(layers: Sequence[Layer], dtype: jnp.dtype) -> tuple[Average, list[PyTree]]:
    """An average of no batches, and inverses that make no step."""

    def examples() -> tuple[Statistics, list[PyTree]]:
        statistics = [_example_statistics(layer, dtype) for layer in layers]
        pairs = zip(layers, statistics, strict=True)
        return statistics, [layer.block.invert(*s, jnp.ones((), dtype)) for layer, s in pairs]

    statistics, inverses = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(examples)
    )
    return Average(statistics, jnp.zeros((), dtype)), inverses


def check_state_fits(layers: Sequence[Layer], average: Average, dtype: jnp.dtype) -> None:
    """Refuses a state that was made for other layers."""
    expected = jax.eval_shape(lambda: [_example_statistics(layer, dtype) for layer in layers])
    if jax.tree.map(jnp.shape, expected) != jax.tree.map(jnp.shape, average.statistics):
        raise ValueError(
            "This state was made for other layers than `predict` now has. Call `init` with the "
            "same model, `predict` and `blocks` as `update`."
        )


def estimate_curvature(
    model: TracedModel, layers: Sequence[Layer], mode: str, key: PRNGKeyArray, previous: Statistics
) -> Statistics:
    """The statistics of one batch. Inputs that are all padding keep their `previous` ones."""
    signals = [LayerSignals(model, layer) for layer in layers]
    uses = [use for each in signals for use in each.uses]
    outputs, likelihoods, recorded, pullback = model.tap(uses)
    records = dict(zip(uses, recorded, strict=True))

    def normalise(v: PyTree, z: PyTree) -> PyTree:
        scale = 1 / math.sqrt(model.size_of(z))
        return jax.tree.map(lambda v, z: vary(scale * v, varying_axes(jax.typeof(z))), v, z)

    def one_pass(index: Int[Array, ""]) -> list[PyTree]:
        v = output_cotangents(mode, likelihoods, index, key, model.shards)
        gradients, tapped = pullback(list(map(normalise, v, outputs)))
        gradients = [x.astype(model.dtype) for x in gradients]
        cotangents = {
            use: x.astype(model.dtype_of(use)) for use, x in zip(uses, tapped, strict=True)
        }
        return [
            layer.block.pass_statistics(each.of_pass(records, cotangents, gradients))
            for layer, each in zip(layers, signals, strict=True)
        ]

    indices = jnp.arange(count_passes(mode, outputs), dtype=jnp.int32)
    if len(indices) == 1:
        passes = one_pass(indices[0])
    else:
        axes = varying_axes(*map(jax.typeof, jax.tree.leaves(outputs)))
        zeros = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(one_pass, indices[0])
        )
        passes, _ = lax.scan(
            lambda total, i: (jax.tree.map(jnp.add, total, one_pass(i)), None),
            vary(zeros, axes),
            indices,
        )
    matrices = [layer.leaves[0] for layer in layers if layer.block.reads == "rows"]
    present = padding.present_rows(model, matrices) if model.may_have_padding and matrices else {}

    def of_inputs(layer: Layer, each: LayerSignals, old: PyTree) -> PyTree:
        if layer.block.reads != "rows":
            return None
        if not present:
            return model.shards.mean(layer.block.input_statistics(each.inputs(records)))
        rows, seen = padding.drop_absent(model, each.inputs(records), each.present(present))
        return padding.keep_unseen(seen, model.shards.mean(layer.block.input_statistics(rows)), old)

    inputs = map(of_inputs, layers, signals, [old for old, _ in previous])
    return list(zip(inputs, model.shards.mean(passes), strict=True))


def invert_blocks(
    layers: Sequence[Layer], average: Average, damping: Float[Array, ""], old: list[PyTree]
) -> list[PyTree]:
    """New inverses. A block keeps its old one if the new is not finite, or rests on no batch."""
    inverses = []
    for layer, statistics, previous in zip(layers, average.statistics, old, strict=True):
        inverse = layer.block.invert(*statistics, damping)
        inverses.append(select(all_finite(inverse) & (average.weight > 0), inverse, previous))
    return inverses


def precondition(
    layers: Sequence[Layer], inverses: list[PyTree], gradients: list[Array]
) -> list[Array]:
    """The direction d, leaf by leaf."""
    flat = {}
    for layer, inverse in zip(layers, inverses, strict=True):
        flat |= layer.split(layer.block.precondition(inverse, layer.join(gradients)))
    return [flat.get(leaf, x).reshape(x.shape) for leaf, x in enumerate(gradients)]


def _example_statistics(layer: Layer, dtype: jnp.dtype) -> tuple[PyTree, PyTree]:
    if layer.block.reads != "rows":
        return None, layer.block.pass_statistics(jnp.zeros(layer.shape, dtype))
    stack, outs, ins = layer.shape
    inputs = jnp.zeros((stack, 1, ins), dtype)
    if layer.kind == "embedding":
        inputs = Tokens(jnp.zeros((stack, 1), jnp.int32), ins, dtype)
    passes = layer.block.pass_statistics(jnp.zeros((stack, 1, outs), dtype))
    return layer.block.input_statistics(inputs), passes
