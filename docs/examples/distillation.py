"""Distils the digits into ten images and a rate (Wang et al. 2018, "Dataset distillation").

An episode trains a classifier on those ten images alone, and is scored on the real data. Validation
keeps the images that train the most accurate classifier.
"""

import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import lopt


class TrainOnDistilled(lopt.AbstractUnroll):
    schedule: lopt.AbstractTruncationSchedule
    data: lopt.datasets.Dataset

    def init(self, meta, problem, length, key):
        return 0.01 * jr.normal(key, (64, 10))

    def step(self, meta, problem, weights, key):
        def loss(weights, x, y):
            logits = x.reshape(-1, 64) @ weights
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        grads = jax.grad(loss)(weights, meta["images"], jnp.arange(10))
        weights -= jnp.exp(meta["log_rate"]) * grads
        return weights, loss(weights, *self.data.sample(key, 64))


digits = lopt.datasets.load("digits")
unroll = TrainOnDistilled(lopt.ConstantSchedule(5), digits)


def error_rate(meta, key, split="valid"):
    weights = unroll.init(meta, None, 5, key)
    for _ in range(5):
        weights, _ = unroll.step(meta, None, weights, key)
    x, y = digits.split(split)
    return jnp.mean(jnp.argmax(x.reshape(-1, 64) @ weights, 1) != y)


meta = {"images": 0.1 * jr.normal(jr.key(0), (10, 64)), "log_rate": jnp.zeros(())}
trainer = lopt.Trainer(lopt.FullBackprop(unroll, num_tasks=2, meta_loss="final"))
validation = lopt.Validation(score=error_rate, every=50)
best = lopt.run(trainer, meta, steps=500, validation=validation).best
assert error_rate(best, jr.key(1), "test") < 0.06
