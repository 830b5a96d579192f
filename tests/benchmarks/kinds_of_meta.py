"""Meta-training problems whose `meta` is of a kind that no bundled recipe has.

Each function takes a seed, and returns an estimator, the first `meta` and the number of steps.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import lopt


def digits(hidden=(32,)):
    return lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=hidden, batch_size=64)


class SteepBowl(lopt.AbstractUnroll):
    """Noisy gradient descent, which diverges above a rate of 0.004."""

    schedule: lopt.AbstractTruncationSchedule

    def init(self, meta, problem, length, key):
        return jr.normal(key, (8,))

    def step(self, meta, problem, point, key):
        curvatures = jnp.geomspace(5.0, 500.0, 8)
        point -= meta["rate"] * (curvatures * point + 5 * jr.normal(key, (8,)))
        return point, jnp.sum(curvatures * point**2) / 2


def plain_rate(seed):
    """A small rate that is kept as it is, and not as a logarithm."""
    unroll = SteepBowl(lopt.ConstantSchedule(50))
    return lopt.FullBackprop(unroll, num_tasks=8), {"rate": jnp.float32(3e-4)}, 200


class ScheduledAdam(lopt.AbstractOptimizer):
    log_rates: jax.Array

    def init(self, params, num_steps):
        return optax.scale_by_adam().init(params), jnp.float32(num_steps)

    def update(self, grads, state, params):
        knots = jnp.linspace(0, state[1], len(self.log_rates))
        rate = jnp.exp(jnp.interp(state[0].count.astype(jnp.float32), knots, self.log_rates))
        directions, moments = optax.scale_by_adam().update(grads, state[0])
        return jax.tree.map(lambda x: -rate * x, directions), (moments, state[1])


def log_schedule(seed):
    """The logarithms of Adam's rate at twelve knots, learned on validation loss."""
    unroll = lopt.InnerTraining(digits((16,)), lopt.ConstantSchedule(60), split="valid")
    estimator = lopt.PES(unroll, num_tasks=4, window=10, sigma=0.1)
    return estimator, ScheduledAdam(jnp.full(12, jnp.log(1e-3))), 800


def backprop(seed):
    """The quickstart's network, by exact gradients that have rare and enormous spikes."""
    unroll = lopt.InnerTraining(digits(), lopt.ConstantSchedule(100))
    meta = lopt.MLPOptimizer(width=16, step_scale=0.01, exp_scale=0.01, key=jr.key(seed))
    return lopt.FullBackprop(unroll, num_tasks=4), meta, 150


class FitASine(lopt.AbstractUnroll):
    schedule: lopt.AbstractTruncationSchedule

    def sample(self, key):
        wave_key, points_key = jr.split(key)
        amplitude, phase = jr.uniform(wave_key, (2,)) * jnp.array([5.0, jnp.pi])
        x = jr.uniform(points_key, (2, 10), minval=-5, maxval=5)
        return x, amplitude * jnp.sin(x + phase)

    def init(self, meta, problem, length, key):
        return meta

    def step(self, meta, problem, network, key):
        def error(network, part):
            return jnp.mean((jax.vmap(network)(problem[0][part]) - problem[1][part]) ** 2)

        grads = eqx.filter_grad(error)(network, 0)
        network = eqx.apply_updates(network, jax.tree.map(lambda grad: -0.01 * grad, grads))
        return network, error(network, 1)


def first_weights(seed):
    """MAML: a network's first weights, from which three steps fit a sine wave."""
    network = eqx.nn.MLP("scalar", "scalar", 40, 2, key=jr.key(seed))
    return lopt.FullBackprop(FitASine(lopt.ConstantSchedule(3)), num_tasks=16), network, 2000


class WeightedFit(lopt.AbstractUnroll):
    schedule: lopt.AbstractTruncationSchedule

    def init(self, meta, problem, length, key):
        return jr.normal(key, (5,))

    def step(self, logits, problem, model, key):
        def errors(model, x, signs):
            return (x @ model - signs * (x @ jnp.arange(1.0, 6.0))) ** 2

        x, signs = jr.normal(jr.key(0), (100, 5)), jnp.ones(100).at[:30].set(-1)
        weights = jax.nn.sigmoid(logits)
        model -= 0.3 * jax.grad(lambda model: jnp.mean(weights * errors(model, x, signs)))(model)
        return model, jnp.mean(errors(model, jr.normal(key, (16, 5)), 1))


def example_weights(seed):
    """A logit for each of a hundred examples, thirty of which have the wrong sign."""
    unroll = WeightedFit(lopt.ConstantSchedule(20))
    return lopt.FullBackprop(unroll, num_tasks=4), jnp.zeros(100), 300


class HoldAMass(lopt.AbstractUnroll):
    """A controller pulls a mass to a target against a steady force, with a noisy sensor."""

    schedule: lopt.AbstractTruncationSchedule

    def sample(self, key):
        return jr.normal(key, (2,))

    def init(self, meta, problem, length, key):
        return jnp.zeros(3)

    def step(self, gains, problem, state, key):
        (target, push), (place, speed, total) = problem, state
        error = target - place + 0.02 * jr.normal(key)
        force = gains["p"] * error + gains["i"] * total - gains["d"] * speed
        speed += 0.02 * (force + 20 * push)
        state = jnp.stack([place + 0.02 * speed, speed, total + 0.02 * error])
        return state, (target - place) ** 2 + 1e-4 * force**2


def controller_gains(seed):
    """Three plain numbers of different sizes, which must grow into the tens and hundreds."""
    gains = {"p": jnp.float32(20), "i": jnp.float32(1), "d": jnp.float32(2)}
    estimator = lopt.NRES(HoldAMass(lopt.ConstantSchedule(100)), num_tasks=32, window=25, sigma=0.3)
    return estimator, gains, 600


class FitDistilledDigits(lopt.AbstractUnroll):
    schedule: lopt.AbstractTruncationSchedule
    data: lopt.datasets.Dataset

    def init(self, meta, problem, length, key):
        return 0.01 * jr.normal(key, (64, 10))

    def step(self, images, problem, weights, key):
        def loss(weights, x, y):
            logits = x.reshape(-1, 64) @ weights
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        weights -= 0.5 * jax.grad(loss)(weights, images, jnp.arange(10))
        return weights, loss(weights, *self.data.sample(key, 64))


def distilled_images(seed):
    """Ten images that stand in for a whole training set."""
    unroll = FitDistilledDigits(lopt.ConstantSchedule(10), lopt.datasets.load("digits"))
    return lopt.FullBackprop(unroll, num_tasks=2), 0.1 * jr.normal(jr.key(seed), (10, 64)), 500


KINDS = {
    make.__name__.replace("_", "-"): make
    for make in (
        *(plain_rate, log_schedule, backprop),
        *(first_weights, example_weights, controller_gains, distilled_images),
    )
}
