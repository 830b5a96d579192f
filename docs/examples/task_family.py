"""A family of your own, which adds a randomly drawn weight decay to any task.

What is drawn goes in the task's array fields. A `Dataset` that is passed along stays shared.
"""

import equinox as eqx
import jax
import jax.random as jr
import optax

import lopt


class Decayed(lopt.AbstractTask):
    task: lopt.AbstractTask
    strength: jax.Array

    def init(self, key):
        return self.task.init(key)

    def batch(self, key, split):
        return self.task.batch(key, split)

    def loss(self, model, batch, key):
        size = optax.tree.norm(eqx.filter(model, eqx.is_inexact_array), squared=True)
        return self.task.loss(model, batch, key) + self.strength * size


class SampledDecay(lopt.AbstractTaskFamily):
    task: lopt.AbstractTask

    def sample(self, key):
        return Decayed(self.task, 10 ** jr.uniform(key, minval=-5, maxval=-2))


family = SampledDecay(lopt.tasks.RegressionMLP(lopt.datasets.load("diabetes")))
curves = lopt.evaluate(optax.adam(1e-2), family, num_steps=100, num_seeds=1, key=jr.key(0))
assert curves.loss[0, -10:].mean() < 0.6
