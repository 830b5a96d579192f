"""Finds wrong labels with influence functions, and then averages a classifier over its posterior.

An example's influence on its own loss is gᵀ (F + damping I)⁻¹ g, where g is its gradient. It is
large if the model fits that example only by going against the others. Here 50 of the digits get a
wrong label, and the 50 most influential examples are nearly the same ones.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import lopt


def train(model, predict, batch, num_steps, l2):
    kfac = lopt.pretrained("kfac", l2=l2)

    def loss(model):
        return predict(model, batch, None).loss() + l2 / 2 * squared_norm(model)

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(loss)(model)
        updates, state = kfac.update(grads, state, model, predict=predict, batch=batch)
        return eqx.apply_updates(model, updates), state

    state = kfac.init(model, predict=predict, batch=batch, num_steps=num_steps)
    for _ in range(num_steps):
        model, state = step(model, state)
    return model


def squared_norm(model):
    return optax.tree.norm(eqx.filter(model, eqx.is_inexact_array), squared=True)


images, labels = lopt.datasets.load("digits").split("train")
images = images.reshape(len(images), -1)
flipped = jr.choice(jr.key(2), len(labels), (50,), replace=False)
labels = labels.at[flipped].set((labels[flipped] + jr.randint(jr.key(3), (50,), 1, 10)) % 10)


def classify(model, batch, key):
    return lopt.Categorical(jax.vmap(model)(batch[0]), batch[1])


model = train(eqx.nn.MLP(64, 10, 32, 1, key=jr.key(4)), classify, (images, labels), 200, l2=3e-3)
batches = [(images[i : i + 500], labels[i : i + 500]) for i in range(0, len(labels), 500)]
curvature = lopt.kfac.estimate(model, predict=classify, batches=batches, correct_eigenvalues=True)


def self_influence(image, label):
    grads = eqx.filter_grad(lambda m: classify(m, (image[None], label[None]), None).loss())(model)
    return optax.tree.vdot(grads, curvature.solve(grads, 3e-3))


suspects = jnp.argsort(-jax.jit(jax.vmap(self_influence))(images, labels))[:50]
found = jnp.isin(suspects, flipped).sum()
print(f"{found} of the 50 suspects have a wrong label.")
assert found >= 40

# The prior is the `l2` that the model was trained with. Each draw changes the logits to first
# order. Adding it to the weights themselves would make the predictions far too uncertain.
posterior, precision = curvature.scale(len(labels)), 3e-3 * len(labels)


@eqx.filter_jit
def probabilities(inputs):
    def draw(key):
        change = posterior.sample(key, precision)
        logits, shift = eqx.filter_jvp(lambda m: jax.vmap(m)(inputs), (model,), (change,))
        return jax.nn.softmax(logits + shift)

    return jax.vmap(draw)(jr.split(jr.key(5), 100)).mean(0)


noise = jr.uniform(jr.key(6), (200, 64))
on_digits, on_noise = (probabilities(inputs).max(1).mean() for inputs in (images[:200], noise))
assert on_noise < 0.6 * on_digits  # It is far less sure about images that are not digits.
