"""Estimates the blocks from a batch, averages them, inverts them and applies the inverses."""

import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from lopt.optimizers.kfac import modes, padding
from lopt.optimizers.kfac.blocks import Tokens
from lopt.optimizers.kfac.devices import vary, varying_axes
from lopt.optimizers.kfac.layout import Layer
from lopt.optimizers.kfac.model import Model
from lopt.optimizers.kfac.signals import Signals
from lopt.trees import all_finite, select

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


def empty(layers: Sequence[Layer], dtype: jnp.dtype) -> tuple[Average, list[PyTree]]:
    """An average of no batches, and inverses that make no step."""

    def examples() -> tuple[Statistics, list[PyTree]]:
        statistics = [_example_statistics(layer, dtype) for layer in layers]
        pairs = zip(layers, statistics, strict=True)
        return statistics, [layer.block.invert(*s, jnp.ones((), dtype)) for layer, s in pairs]

    statistics, inverses = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(examples)
    )
    return Average(statistics, jnp.zeros((), dtype)), inverses


def check_fits(layers: Sequence[Layer], average: Average, dtype: jnp.dtype) -> None:
    """Refuses a state that was made for other layers."""
    expected = jax.eval_shape(lambda: [_example_statistics(layer, dtype) for layer in layers])
    if jax.tree.map(jnp.shape, expected) != jax.tree.map(jnp.shape, average.statistics):
        raise ValueError(
            "This state was made for other layers than `predict` now has. Call `init` with the "
            "same model, `predict` and `blocks` as `update`."
        )


def estimate(
    model: Model, layers: Sequence[Layer], mode: str, key: PRNGKeyArray, previous: Statistics
) -> Statistics:
    """The statistics of one batch. Inputs that are all padding keep their `previous` ones."""
    signals = [Signals(model, layer) for layer in layers]
    uses = [use for each in signals for use in each.uses]
    outputs, likelihoods, recorded, pullback = model.tap(uses)
    records = dict(zip(uses, recorded, strict=True))

    def normalise(v: PyTree, z: PyTree) -> PyTree:
        scale = 1 / math.sqrt(model.size_of(z))
        return jax.tree.map(lambda v, z: vary(scale * v, varying_axes(jax.typeof(z))), v, z)

    def one_pass(index: Int[Array, ""]) -> list[PyTree]:
        v = modes.cotangents(mode, likelihoods, index, key, model.shards)
        gradients, tapped = pullback(list(map(normalise, v, outputs)))
        gradients = [x.astype(model.dtype) for x in gradients]
        cotangents = {
            use: x.astype(model.dtype_of(use)) for use, x in zip(uses, tapped, strict=True)
        }
        return [
            layer.block.pass_statistics(each.of_pass(records, cotangents, gradients))
            for layer, each in zip(layers, signals, strict=True)
        ]

    indices = jnp.arange(modes.count_passes(mode, outputs), dtype=jnp.int32)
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

    def of_inputs(layer: Layer, each: Signals, old: PyTree) -> PyTree:
        if layer.block.reads != "rows":
            return None
        if not present:
            return model.shards.mean(layer.block.input_statistics(each.inputs(records)))
        rows, seen = padding.drop_absent(model, each.inputs(records), each.present(present))
        return padding.keep_unseen(seen, model.shards.mean(layer.block.input_statistics(rows)), old)

    inputs = map(of_inputs, layers, signals, [old for old, _ in previous])
    return list(zip(inputs, model.shards.mean(passes), strict=True))


def invert(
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
