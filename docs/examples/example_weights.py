"""Learns a weight for each training example, so as to lower the error on clean data.

The first 30 targets have the wrong sign, and their weights fall to nearly nothing.
"""

import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import lopt

x = jr.normal(jr.key(0), (150, 5))
y = x @ jnp.arange(1.0, 6.0)


class WeightedFit(lopt.AbstractUnroll):
    schedule: lopt.AbstractTruncationSchedule
    noisy: tuple[jax.Array, jax.Array]
    clean: tuple[jax.Array, jax.Array]

    def init(self, meta, problem, length, key):
        return jnp.zeros(5)

    def step(self, logits, problem, model, key):
        def errors(model, data):
            return (data[0] @ model - data[1]) ** 2

        weights = jax.nn.sigmoid(logits)
        model -= 0.3 * jax.grad(lambda model: jnp.mean(weights * errors(model, self.noisy)))(model)
        return model, jnp.mean(errors(model, self.clean))


noisy = x[:100], y[:100].at[:30].multiply(-1)
unroll = WeightedFit(lopt.ConstantSchedule(20), noisy, clean=(x[100:], y[100:]))
trainer = lopt.Trainer(lopt.FullBackprop(unroll, num_tasks=1), optax.adam(0.1))
weights = jax.nn.sigmoid(lopt.run(trainer, jnp.zeros(100), steps=200).meta)
assert jnp.median(weights[:30]) < 0.05 and jnp.median(weights[30:]) > 0.9
