"""Refuses a model that is in training mode, whose curvature is not that of its predictions."""

import contextlib

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from lopt.kfac.curvature.layers import Layer, parts_of
from lopt.kfac.curvature.signals import tapped_uses, weight_rows
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.finder.products import NoBlockError

ADVICE = (
    "Put the model in inference mode, with `eqx.nn.inference_mode(model)` or Flax's `model.eval()` "
    "or `train=False`. If you do want the curvature of the model as it is, pass `training=True`."
)


def couples_examples(model: TracedModel, layers: tuple[Layer, ...]) -> Bool[Array, ""]:
    """Whether one example's outputs depend on what a layer computes for another.

    They do under BatchNorm while it trains. The test is a backward pass from the first example's
    outputs alone, which must reach no other example's rows.
    """
    if len({len(weights) for weights in model.weights()}) > 1:
        return jnp.array(False)  # The likelihoods share no examples.
    batched_layers = []
    for layer in layers:
        with contextlib.suppress(NoBlockError):
            if layer.block.reads == "rows" and model.find_batch(parts_of(layer)[0]):
                batched_layers.append(layer)
    uses = tapped_uses(model, batched_layers)
    outputs, _, _, pullback = model.tap(uses)

    def on_first_example(z: Array) -> Array:
        return jnp.zeros_like(z).at[0].set(1)

    _, tapped = pullback(jax.tree.map(on_first_example, outputs))
    cotangents = dict(zip(uses, tapped, strict=True))
    reached = [jnp.array(False)]
    for layer in batched_layers:
        rows = weight_rows(model, layer)[0]
        by_example = rows.by_example(rows.raw_outputs(cotangents))
        reached.append(jnp.any(jnp.abs(by_example[1:]) > 0))
    return jnp.any(jnp.stack(reached))
