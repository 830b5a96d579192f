"""Puts error bars on a regression, with a prior that is chosen by its marginal likelihood.

The training points leave a gap, in which the error bars widen. The plot goes to laplace.png.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import matplotlib.pyplot as plt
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


def regress(model, batch, key):
    return lopt.Normal(jax.vmap(model)(batch[0]), batch[1], variance=0.1**2)


x = jnp.concatenate([jnp.linspace(-3, -1, 60), jnp.linspace(1, 3, 60)])
y = jnp.sin(2 * x) + 0.1 * jr.normal(jr.key(0), x.shape)
model = eqx.nn.MLP("scalar", "scalar", 32, 1, jnp.tanh, key=jr.key(1))
model = train(model, regress, (x, y), 1000, l2=1 / len(x))

# The posterior's precision is the curvature summed over the examples, plus the prior's precision.
batches = [(x[:70], y[:70]), (x[70:], y[70:])]
curvature = lopt.kfac.estimate(model, predict=regress, batches=batches, correct_eigenvalues=True)
summed = curvature.scale(len(x))
size = optax.tree.size(eqx.filter(model, eqx.is_inexact_array))


def log_evidence(precision):  # Without the data's log-likelihood, which does not depend on it.
    prior = size * jnp.log(precision) - precision * squared_norm(model)
    return (prior - summed.log_det(precision)) / 2


candidates = jnp.logspace(-3, 3, 61)
precision = candidates[jnp.argmax(jax.vmap(log_evidence)(candidates))]


def deviation(point):
    slope = eqx.filter_grad(lambda model: model(point))(model)
    return jnp.sqrt(optax.tree.vdot(slope, summed.solve(slope, precision)))


grid = jnp.linspace(-5, 5, 201)
mean, error = jax.vmap(model)(grid), 2 * jax.vmap(deviation)(grid)
plt.figure(figsize=(6, 3), layout="constrained")
plt.fill_between(grid, mean - error, mean + error, alpha=0.3, label="two standard deviations")
plt.plot(grid, mean, label="prediction")
plt.plot(x, y, "k.", markersize=3, label="data")
plt.legend(title=f"prior precision {precision:.2g}", fontsize="small")
plt.savefig("laplace.png", dpi=110)
assert candidates[0] < precision < candidates[-1]
assert deviation(5.0) > 3 * deviation(2.0)
