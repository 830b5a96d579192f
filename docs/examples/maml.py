"""MAML (Finn, Abbeel and Levine 2017): meta-learns a network's first weights.

From those weights, a few steps of gradient descent fit any sine wave. The unroll says what the
steps are, and `FullBackprop` differentiates through them.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import lopt


class FitASine(lopt.AbstractUnroll):
    schedule: lopt.AbstractTruncationSchedule

    def sample(self, key):
        wave_key, points_key = jr.split(key)
        amplitude, phase = jr.uniform(wave_key, (2,)) * jnp.array([5.0, jnp.pi])
        x = jr.uniform(points_key, (2, 10), minval=-5, maxval=5)  # Ten to fit, and ten to test.
        return x, amplitude * jnp.sin(x + phase)

    def init(self, meta, problem, length, key):
        return meta

    def step(self, meta, problem, network, key):
        def error(network, part):
            return jnp.mean((jax.vmap(network)(problem[0][part]) - problem[1][part]) ** 2)

        grads = eqx.filter_grad(error)(network, 0)
        network = eqx.apply_updates(network, jax.tree.map(lambda grad: -0.01 * grad, grads))
        return network, error(network, 1)


estimator = lopt.FullBackprop(FitASine(lopt.ConstantSchedule(3)), num_tasks=16, meta_loss="final")
network = eqx.nn.MLP("scalar", "scalar", 40, 2, key=jr.key(0))
result = lopt.run(lopt.Trainer(estimator, optax.adam(3e-3)), network, steps=2000)
assert result.metrics["loss"][-100:].mean() < 1  # The best fixed curve has a loss of about 3.
