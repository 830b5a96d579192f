"""One side of `kfac_speed`: trains a network, a round of steps for each line of its input.

It runs as a script, under whichever Python has the side's library. Each batch is split among the
devices, so their number does not change the work.
"""

import functools
import itertools
import os
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Network(NamedTuple):
    shapes: list[tuple[int, int]]  # the inputs and outputs of each dense layer
    batch_size: int
    steps_per_round: int  # a multiple of every period
    l2: float


def chain(*sizes):
    return list(itertools.pairwise(sizes))


_BLOCK = [(128, 384), (128, 128), (128, 512), (512, 128)]
NETWORKS = {
    "mlp": Network(chain(784, 128, 128, 10), 256, 60, 0.0),
    "autoencoder": Network(chain(784, 1000, 500, 250, 30, 250, 500, 1000, 784), 1000, 20, 1e-5),
    "transformer": Network([(49, 128), *_BLOCK * 2, (128, 10)], 64, 40, 0.0),
}
FIXED = {"rate": 0.003, "momentum": 0.9, "damping": 0.03}
FIRST_DAMPING = 10.0

# The settings that change a side's speed and not its method. `split` makes a device of each core.
# With `alone`, LAPACK gets one thread: its others go on spinning after a call, and slow XLA's.
# kfac-jax compiles its own step, and donates the parameters and the state, whatever its settings.
# It inverts by Cholesky, as lopt does, and not by its default LU.
_LAYOUTS = {"one device": {}, "a device for each core": {"split": True}}
SETTINGS = {
    "lopt": _LAYOUTS,
    "adam": {"one device": {}},
    "kfac-jax": {
        "one device": {},
        "one device, one BLAS thread": {"alone": True},
        "multi_device, one BLAS thread": {"split": True, "alone": True},
    },
}
# kfac-jax's periods of estimates and of inversions. The first are its defaults.
PERIODS = ["1,5", "5,10", "10,20"]


def init(network):
    rng = np.random.default_rng(0)
    return [
        (jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32), jnp.zeros(shape[1]))
        for shape in network.shapes
    ]


def transformer(params, x):
    """A vision transformer on 16 patches. Only its dense layers have parameters."""

    def dense(x, layer):
        return x @ layer[0] + layer[1]

    def norm(x):
        return jax.nn.standardize(x, -1)

    patches = x.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)
    x = dense(patches, params[0]) + np.sin(np.outer(range(16), 0.96 ** np.arange(128)))
    for first in range(1, len(params) - 1, 4):
        mix, merge, up, down = params[first : first + 4]
        q, k, v = jnp.unstack(dense(norm(x), mix).reshape(-1, 16, 3, 4, 32), axis=2)
        x += dense(jax.nn.dot_product_attention(q, k, v).reshape(x.shape), merge)
        x += dense(jax.nn.relu(dense(norm(x), up)), down)
    return dense(norm(x.mean(1)), params[-1])


def forward(name, params, x):
    if name == "transformer":
        return transformer(params, x)
    for w, b in params[:-1]:
        x = x @ w + b
        x = x if len(b) == 30 else jnp.tanh(x)  # The autoencoder's code is linear.
    return x @ params[-1][0] + params[-1][1]


def loss(name, params, batch, register=lambda logits, targets: None):
    x, y = batch
    logits = forward(name, params, x)
    register(logits, y if name != "autoencoder" else x)
    if name != "autoencoder":
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    penalty = NETWORKS[name].l2 / 2 * sum(jnp.sum(p**2) for p in jax.tree.leaves(params))
    return optax.sigmoid_binary_cross_entropy(logits, x).sum(1).mean() + penalty


def place(tree, *axes):
    """Copies `tree` to every device, or with the axis `"batch"` splits its rows among them."""
    return jax.device_put(tree, NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec(*axes)))


def under_jit(step, params, state, batches, keys):
    """What every side returns: parameters, state, batches, keys, and a step that takes them."""
    step = jax.jit(step, donate_argnums=(0, 1))
    placed = place(params), place(state), place(batches, "batch"), place(keys)
    return *placed, lambda params, state, batch, key, t: step(params, state, batch, key)


def with_lopt(name, params, batches, keys, mode):
    import lopt

    def predict(params, batch, key):
        logits = forward(name, params, batch[0])
        if name != "autoencoder":
            return lopt.Categorical(logits, batch[1])
        return lopt.Bernoulli(logits, batch[0])

    adaptive = {"rate": "adaptive", "momentum": "adaptive", "adapt_damping": True}
    settings = FIXED if name != "autoencoder" else adaptive | {"damping": FIRST_DAMPING}
    kfac = lopt.KFAC(**settings, l2=NETWORKS[name].l2, burn_in=0, mode=mode)

    def step(params, state, batch, key):
        value, grads = jax.value_and_grad(functools.partial(loss, name))(params, batch)
        updates, state = kfac.update(
            grads, state, params, loss=value, predict=predict, batch=batch, key=key
        )
        return optax.apply_updates(params, updates), state, value

    state = kfac.init(params, predict=predict, batch=batches[0])
    return under_jit(step, params, state, batches, keys)


def with_kfac_jax(name, params, batches, keys, mode, periods):
    import kfac_jax

    kfac_jax.utils.set_use_cholesky_inversion(True)
    fixed, devices = name != "autoencoder", jax.device_count()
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
        estimation_mode=mode,
        curvature_ema=0.95,
        curvature_update_period=periods[0],
        inverse_update_period=periods[1],
        damping_adaptation_interval=5,
        num_burnin_steps=0,
        multi_device=devices > 1,
    )
    names = ("learning_rate", "momentum", "damping")
    per_call = dict(zip(names, map(jnp.float32, FIXED.values()), strict=True)) if fixed else {}
    first_key = jr.key(0)
    if devices > 1:
        spread = jax.pmap(lambda x: x)
        params, per_call, first_key = jax.tree.map(
            lambda x: spread(jnp.stack([x] * devices)), (params, per_call, first_key)
        )
        batches = jax.tree.map(lambda x: spread(x.reshape(devices, -1, *x.shape[1:])), batches)
        keys = [spread(jr.split(key, devices)) for key in keys]

    def step(params, state, batch, key, t):
        params, state, stats = optimizer.step(
            params, state, key, batch=batch, global_step_int=t, **per_call
        )
        return params, state, stats["loss"]

    return params, optimizer.init(params, first_key, batches[0]), batches, keys, step


def with_adam(name, params, batches, keys, mode):
    adam = optax.adam(1e-3)

    def step(params, state, batch, key):
        value, grads = jax.value_and_grad(functools.partial(loss, name))(params, batch)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    return under_jit(step, params, adam.init(params), batches, keys)


SIDES = {"lopt": with_lopt, "kfac-jax": with_kfac_jax, "adam": with_adam}


def serve(side, setting, periods, mode, name, file, cores):
    """Answers each line with the seconds of one more round, and the loss on some fixed examples.

    The first round compiles, and the line "restart" goes back to the first weights.
    """
    network, data, options = NETWORKS[name], np.load(file), SETTINGS[side][setting]
    os.environ.pop("OPENBLAS_THREAD_TIMEOUT", None)  # Only the side that imports lopt has this.
    if options.get("alone"):  # SciPy's BLAS reads this when JAX first calls it.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    devices = max(n for n in range(1, int(cores) + 1) if network.batch_size % n == 0)
    jax.config.update("jax_num_cpu_devices", devices if options.get("split") else 1)
    x, y = data["x"].reshape(-1, network.batch_size, 784), data["y"].reshape(-1, network.batch_size)
    batches = [(jnp.asarray(x), jnp.asarray(y)) for x, y in zip(x, y, strict=True)]
    scored = x.reshape(-1, 784)[:2000], y.ravel()[:2000]
    extra = [tuple(map(int, periods.split(",")))] if side == "kfac-jax" else []
    keys, first = list(jr.split(jr.key(0), 1009)), init(network)
    *start, batches, keys, step = SIDES[side](name, init(network), batches, keys, mode, *extra)
    (params, state), counter = jax.tree.map(jnp.copy, start), itertools.count()
    score = jax.jit(functools.partial(loss, name))
    for line in sys.stdin:
        if line.strip() == "restart":
            (params, state), counter = jax.tree.map(jnp.copy, start), itertools.count()
        began = time.perf_counter()
        for t in itertools.islice(counter, network.steps_per_round):
            batch, key = batches[t % len(batches)], keys[t % len(keys)]
            params, state, value = step(params, state, batch, key, t)
            if t % 10 == 9:  # Several CPU devices deadlock if too many steps are queued.
                value.block_until_ready()
        jax.block_until_ready((params, state))
        seconds = time.perf_counter() - began
        whole = jax.tree.map(lambda x, y: np.asarray(x).reshape(-1, *y.shape)[0], params, first)
        print(seconds, float(score(whole, scored)), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
