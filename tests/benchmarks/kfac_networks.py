"""One side of `kfac_speed`: trains a network, a round of steps for each line of its input.

It runs as a script, under whichever Python has the side's library.
"""

import functools
import itertools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax


class Network(NamedTuple):
    sizes: tuple[int, ...]
    batch_size: int
    steps_per_round: int  # a multiple of both periods, so that every round does the same work
    l2: float


NETWORKS = {
    "mlp": Network((784, 128, 128, 10), 256, 20, 0.0),
    "autoencoder": Network((784, 1000, 500, 250, 30, 250, 500, 1000, 784), 1000, 5, 1e-5),
}
FIXED = {"rate": 0.003, "momentum": 0.9, "damping": 0.03}
FIRST_DAMPING = 10.0


def init(network):
    rng = np.random.default_rng(0)
    return [
        (jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32), jnp.zeros(shape[1]))
        for shape in itertools.pairwise(network.sizes)
    ]


def forward(params, x):
    for w, b in params[:-1]:
        x = x @ w + b
        x = x if len(b) == 30 else jnp.tanh(x)  # The autoencoder's code is linear.
    return x @ params[-1][0] + params[-1][1]


def loss(name, params, batch, register=lambda logits, targets: None):
    x, y = batch
    logits = forward(params, x)
    register(logits, y if name == "mlp" else x)
    if name == "mlp":
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    penalty = NETWORKS[name].l2 / 2 * sum(jnp.sum(p**2) for p in jax.tree.leaves(params))
    return optax.sigmoid_binary_cross_entropy(logits, x).sum(1).mean() + penalty


def with_lopt(name, params, batch):
    import lopt

    def predict(params, batch, key):
        logits = forward(params, batch[0])
        if name == "mlp":
            return lopt.Categorical(logits, batch[1])
        return lopt.Bernoulli(logits, batch[0])

    adaptive = {"rate": "adaptive", "momentum": "adaptive", "adapt_damping": True}
    settings = FIXED if name == "mlp" else adaptive | {"damping": FIRST_DAMPING}
    kfac = lopt.KFAC(**settings, l2=NETWORKS[name].l2, burn_in=0)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch, key):
        value, grads = jax.value_and_grad(functools.partial(loss, name))(params, batch)
        updates, state = kfac.update(
            grads, state, params, loss=value, predict=predict, batch=batch, key=key
        )
        return optax.apply_updates(params, updates), state, value

    state = kfac.init(params, predict=predict, batch=batch)
    return state, lambda params, state, batch, key, t: step(params, state, batch, key)


def with_kfac_jax(name, params, batch):
    import kfac_jax

    fixed = name == "mlp"
    register = (
        kfac_jax.register_softmax_cross_entropy_loss
        if fixed
        else kfac_jax.register_sigmoid_cross_entropy_loss
    )
    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(lambda params, batch: loss(name, params, batch, register)),
        l2_reg=NETWORKS[name].l2,
        use_adaptive_learning_rate=not fixed,
        use_adaptive_momentum=not fixed,
        use_adaptive_damping=not fixed,
        initial_damping=None if fixed else FIRST_DAMPING,
        estimation_mode="fisher_gradients",
        curvature_ema=0.95,
        inverse_update_period=5,
        damping_adaptation_interval=5,
        num_burnin_steps=0,
    )
    names = ("learning_rate", "momentum", "damping")
    per_call = dict(zip(names, map(jnp.float32, FIXED.values()), strict=True)) if fixed else {}

    def step(params, state, batch, key, t):
        params, state, stats = optimizer.step(
            params, state, key, batch=batch, global_step_int=t, **per_call
        )
        return params, state, stats["loss"]

    return optimizer.init(params, jr.key(0), batch), step


def with_adam(name, params, batch):
    adam = optax.adam(1e-3)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        value, grads = jax.value_and_grad(functools.partial(loss, name))(params, batch)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    return adam.init(params), lambda params, state, batch, key, t: step(params, state, batch)


SIDES = {"lopt": with_lopt, "kfac-jax": with_kfac_jax, "adam": with_adam}


def serve(side, name, file):
    """Answers each line with JAX's version and the last loss of one more round."""
    network, data = NETWORKS[name], np.load(file)
    x, y = data["x"].reshape(-1, network.batch_size, 784), data["y"].reshape(-1, network.batch_size)
    batches = [(jnp.asarray(x), jnp.asarray(y)) for x, y in zip(x, y, strict=True)]
    keys, params = list(jr.split(jr.key(0), 101)), init(network)
    state, step = SIDES[side](name, params, batches[0])
    counter = itertools.count()
    for _ in sys.stdin:
        for t in itertools.islice(counter, network.steps_per_round):
            batch, key = batches[t % len(batches)], keys[t % len(keys)]
            params, state, value = step(params, state, batch, key, t)
        jax.block_until_ready((params, state))
        print(jax.__version__, f"{value:.4g}", flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
