"""Kinds of task that `pretrain-v2.toml` adds to the built-in ones, each small enough to repeat."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.datasets import Dataset


def _cross_entropy(logits, labels):
    return jnp.mean(optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])))


class FullBatchSoftmax(lopt.AbstractTask):
    """A convex problem: softmax regression with an L2 penalty, on one fixed batch, from zero."""

    data: Dataset
    examples: int
    penalty: float = 1e-4

    def init(self, key):
        shape = int(np.prod(self.data.input_shape)), self.data.num_classes
        return {"kernel": jnp.zeros(shape), "bias": jnp.zeros(shape[1])}

    def batch(self, key, split):
        return tuple(column[: self.examples] for column in self.data.split(split))

    def loss(self, model, batch, key):
        logits = batch[0].reshape(self.examples, -1) @ model["kernel"] + model["bias"]
        return _cross_entropy(logits, batch[1]) + self.penalty / 2 * jnp.sum(model["kernel"] ** 2)


class RareFeatures(lopt.AbstractTask):
    """Sparse embeddings: a class depends on a few ids, whose frequencies follow Zipf's law.

    With `pairs`, the two halves of the ids interact, as users and items do, and the table is a bare
    array, which no name marks as an embedding.
    """

    rows: int
    width: int
    batch_size: int
    ids: int = 4
    pairs: bool = False

    def init(self, key):
        table_key, head_key = jr.split(key)
        table = 0.2 * jr.normal(table_key, (self.rows, self.width))
        table = table if self.pairs else eqx.nn.Embedding(weight=table)
        return table, eqx.nn.Linear(self.width, 6, key=head_key)

    def batch(self, key, split):
        ids_key, label_key = jr.split(key)
        draws = jr.uniform(ids_key, (self.batch_size, self.ids))
        ids = (10 * (1 + self.rows / 10) ** draws - 10).astype(int)
        truth = jnp.asarray(np.random.RandomState(0).normal(size=(self.rows, 6)), jnp.float32)
        return ids, jr.categorical(label_key, 4 * self._pool(truth[ids]))

    def loss(self, model, batch, key):
        (table,), head = jax.tree.leaves(model[0]), model[1]
        return _cross_entropy(jax.vmap(head)(self._pool(table[batch[0]])), batch[1])

    def _pool(self, vectors):
        first, second = (half.mean(1) for half in jnp.split(vectors, 2, 1))
        return first * (1 + second) if self.pairs else first + second


class RoutedExperts(lopt.AbstractTask):
    """A classifier whose hidden layer is the one of its experts that a router likes best."""

    data: Dataset
    experts: int
    width: int
    batch_size: int

    def init(self, key):
        first, router, experts, last = jr.split(key, 4)
        make_expert = eqx.filter_vmap(lambda key: eqx.nn.Linear(self.width, self.width, key=key))
        return (
            eqx.nn.Linear(int(np.prod(self.data.input_shape)), self.width, key=first),
            eqx.nn.Linear(self.width, self.experts, key=router),
            make_expert(jr.split(experts, self.experts)),
            eqx.nn.Linear(self.width, self.data.num_classes, key=last),
        )

    def batch(self, key, split):
        return self.data.sample(key, self.batch_size, split)

    def loss(self, model, batch, key):
        first, router, experts, last = model
        x = jax.vmap(first)(batch[0].reshape(self.batch_size, -1))
        chances = jax.nn.softmax(jax.vmap(router)(x))
        is_chosen = chances == chances.max(1, keepdims=True)
        outputs = jax.nn.relu(jnp.einsum("eoi,bi->beo", experts.weight, x) + experts.bias[None])
        x = x + jnp.einsum("be,beo->bo", jnp.where(is_chosen, chances, 0), outputs)
        imbalance = self.experts * jnp.vdot(chances.mean(0), is_chosen.mean(0))
        return _cross_entropy(jax.vmap(last)(x), batch[1]) + 0.01 * imbalance


class Oscillator(lopt.AbstractTask):
    """A physics-informed network for u'' + 2u' + 100u = 0, from u = 1 at rest."""

    width: int
    batch_size: int

    def init(self, key):
        return eqx.nn.MLP("scalar", "scalar", self.width, 2, jnp.tanh, key=key)

    def batch(self, key, split):
        return jr.uniform(key, (self.batch_size,))

    def loss(self, model, batch, key):
        def position_and_speed(t):
            return jax.jvp(lambda t: model(4 * t - 2), (t,), (jnp.ones_like(t),))

        def residual(t):
            (u, speed), (_, change) = jax.jvp(position_and_speed, (t,), (jnp.ones_like(t),))
            return (change + 2 * speed) / 100 + u

        u, speed = position_and_speed(jnp.zeros(()))
        return 10 * jnp.mean(jax.vmap(residual)(batch) ** 2) + (u - 1) ** 2 + (speed / 10) ** 2


class SineField(lopt.AbstractTask):
    """An implicit field: a network of sines, with SIREN's small weights, fits a smooth function."""

    data: Dataset
    width: int
    batch_size: int

    def init(self, key):
        sizes = self.data.input_shape[0], self.width, self.width, self.data.y.shape[1]
        limits = 0.1 / sizes[0], *2 * [(6 / self.width) ** 0.5 / 30]
        return [
            (jr.uniform(key, (inputs, outputs), minval=-limit, maxval=limit), jnp.zeros(outputs))
            for key, limit, inputs, outputs in zip(
                jr.split(key, 3), limits, sizes, sizes[1:], strict=False
            )
        ]

    def batch(self, key, split):
        return self.data.sample(key, self.batch_size, split)

    def loss(self, model, batch, key):
        x, y = batch
        for kernel, bias in model[:-1]:
            x = jnp.sin(30 * (x @ kernel + bias[None]))
        return jnp.mean((x @ model[-1][0] + model[-1][1][None] - y) ** 2)
