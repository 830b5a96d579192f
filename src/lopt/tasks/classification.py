"""Classifiers."""

import itertools
import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lopt.datasets.dataset import Dataset
from lopt.tasks.base import AbstractTask


class MLP(eqx.Module):
    layers: tuple[eqx.nn.Linear, ...]

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, " out"]:
        x = x.ravel()
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer(x))
        return self.layers[-1](x)


@final
class ImageMLP(AbstractTask):
    """A ReLU network that classifies flattened inputs."""

    data: Dataset
    hidden: tuple[int, ...] = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    def __init__(self, data: Dataset, hidden: Sequence[int] = (32,), batch_size: int = 128):
        self.data, self.hidden, self.batch_size = data, tuple(hidden), batch_size

    def init(self, key: PRNGKeyArray) -> MLP:
        sizes = (math.prod(self.data.input_shape), *self.hidden, self.data.num_classes)
        shapes = zip(itertools.pairwise(sizes), jr.split(key, len(sizes) - 1), strict=True)
        return MLP(tuple(eqx.nn.Linear(*shape, key=k) for shape, k in shapes))

    def batch(self, key: PRNGKeyArray, split: str) -> PyTree:
        return self.data.sample(key, self.batch_size, split)

    def loss(self, model: MLP, batch: PyTree, key: PRNGKeyArray) -> Float[Array, ""]:
        return self.forward(model, None, batch, key, step=jnp.int32(0), inference=False)[0]

    def forward(
        self,
        model: MLP,
        state: None,
        batch: PyTree,
        key: PRNGKeyArray,
        *,
        step: Int[Array, ""],
        inference: bool,
    ) -> tuple[Float[Array, ""], None, dict[str, Array]]:
        x, y = batch
        logits = jax.vmap(model)(x)
        own = jnp.sum(jax.nn.one_hot(y, logits.shape[-1], dtype=logits.dtype) * logits, -1)
        correct = jnp.sum(logits >= own[:, None], -1) == 1
        loss = jnp.mean(jax.nn.logsumexp(logits, -1) - own)
        return loss, state, {"accuracy": jnp.mean(correct.astype(loss.dtype))}

    def normalise(self, loss: Float[Array, ""]) -> Float[Array, ""]:
        ceiling = 1.5 * math.log(self.data.num_classes)
        return jnp.where(jnp.isfinite(loss), jnp.minimum(loss, ceiling), loss)
