"""The default outer optimizer, on problems whose answers are known."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from tests.optimizers.support import all_finite, array, assert_close, draw, signature

SHAPES = [(), (3,), (2, 4)]


@jax.jit
def follow(params, grads):
    """The parameters after each of the gradients, whose steps are on the first axis."""
    optimizer = lopt.default_outer_optimizer(0.5)

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.lax.scan(step, (params, optimizer.init(params)), grads)[1]


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_neither_the_scale_of_the_loss_nor_the_height_of_a_spike_matters(scale):
    params, grads = draw(SHAPES, 0), [np.array(x) for x in draw(SHAPES, 1, 40)]
    for x in grads:
        x[25] *= 10
    expected = follow(params, list(map(array, grads)))
    for x in grads:
        x[25] *= 1e3
    assert_close(follow(params, [array(scale * x) for x in grads]), expected, 1e-3)


def minimise(loss, first, num_steps, calls_per_episode=1):
    """`meta` after each step of a `Learner` on `loss(meta, step)`, and the last state."""
    learner = lopt.Learner()

    def step(state, _):
        value, grad = jax.value_and_grad(loss)(state.meta, state.step.astype(jnp.float32))
        estimate = lopt.Estimate(grad, value, 1.0, calls_per_episode=calls_per_episode)
        state = learner.update(state, [estimate])
        return state, state.meta

    last, path = jax.lax.scan(step, learner.init(first), length=num_steps)
    return jax.tree.map(np.asarray, path), last.outer_state


@pytest.mark.parametrize(
    ("first", "best"), [(0.5, -1 / 6), (1e-4, 3e-4), (300.0, 2000.0), (-7.0, -3.0), (0.0, 20.0)]
)
def test_a_plain_number_of_any_size_settles_to_high_precision(first, best):
    path, _ = minimise(lambda x, _: (x / best - 1) ** 2, jnp.float32(first), 1000)
    assert path[-1] == pytest.approx(best, rel=1e-5)


def test_a_logarithm_that_falls_for_ever_does_not_lengthen_the_steps_of_its_leaf():
    """The last entry is best at minus infinity, and the others' gradients are noisy."""

    def loss(logs, step):
        noise = jr.normal(jr.fold_in(jr.key(0), step.astype(jnp.int32)), (7,))
        return jnp.sum((logs[:-1] + 4) ** 2 + 4 * noise * (logs[:-1] + 4)) + 0.5 * logs[-1]

    path, _ = minimise(loss, jnp.full(8, -7.0, jnp.float32), 2000)
    assert np.abs(path[-500:, :-1] + 4).max() < 1


def test_the_steps_of_a_leaf_grow_with_its_weights():
    """In pure noise the gain stays at 1, so only the leaf's size can lengthen its steps."""
    optimizer, grads = lopt.default_outer_optimizer(), draw([(400,)], 0, 3)[0]
    update, small = jax.jit(optimizer.update), array(np.tile([0.01, -0.01], 200))
    state = update(grads[0], optimizer.init(small), small)[1]
    steps = [update(grads[1], state._replace(lead=0 * small), x)[0] for x in (small, 100 * small)]
    np.testing.assert_allclose(steps[1], 0.7 * steps[0] * (2.01 / 0.0201) ** 0.5, rtol=1e-3)


@pytest.mark.heavy
def test_noise_in_a_narrow_valley_does_not_shorten_the_steps():
    def loss(x, step):
        noise = jr.normal(jr.fold_in(jr.key(0), step.astype(jnp.int32)), x.shape)
        return jnp.sum(4 * x**2 + noise * x)

    assert minimise(loss, jnp.full(200, -0.03, jnp.float32), 400)[1].control.log_caution > -0.2


@pytest.mark.parametrize("beyond", [100.0, np.nan], ids=["a plateau", "divergence"])
def test_it_comes_back_from_over_a_cliff_and_ends_near_its_edge(beyond):
    """Past the cliff there is no gradient, so only the loss can tell that something is wrong."""
    path, _ = minimise(lambda x, _: jnp.where(x < 2, 3 - x, beyond), jnp.float32(1), 600)
    assert path.max() > 2 and 1.9 < np.median(path[-50:]) < 2


@pytest.mark.heavy
def test_a_loss_that_rises_and_falls_with_the_episodes_is_no_collapse():
    def loss(x, step):
        return (x - 50) ** 2 * 1e-6 + jnp.exp(-(step % 40) / 10)

    assert minimise(loss, jnp.float32(1), 200, 40)[1].control.log_caution_limit == 0
    assert minimise(loss, jnp.float32(1), 200, 1)[1].control.log_caution_limit < 0


def test_a_loss_that_rises_for_good_does_not_stop_it():
    path, _ = minimise(
        lambda x, step: (x - 3) ** 2 + jnp.where(step > 15, 99.0, 0.0), jnp.float32(1), 600
    )
    assert path[-1] == pytest.approx(3, abs=1e-3)


@pytest.mark.heavy
def test_it_rests_until_there_is_a_gradient_and_then_moves():
    path = follow([array([1.0, 0.0])], [array([[0, 0]] * 3 + [[1, -1]] * 3)])[0]
    assert (path[:3] == array([1, 0])[None]).all() and path[-1, 0] < 1 and path[-1, 1] > 0


@pytest.mark.heavy
def test_it_takes_every_kind_of_leaf_that_can_be_trained():
    params = [array([1j], np.complex64), array([]), array([0.0], jnp.bfloat16), None]
    grads = jax.tree.map(lambda x: jnp.full((30, *x.shape), 1, x.dtype), params)
    grads[0] *= 1 + 1j
    last = jax.tree.map(lambda x: x[-1], follow(params, grads))
    assert signature(last) == signature(params) and all_finite(last[2])
    assert last[0].real < -0.01 and last[0].imag < 0.99 and last[2] < -0.001


def test_a_trainer_with_no_outer_optimizer_finds_the_best_rate():
    unroll = lopt.InnerTraining(lopt.tasks.Quadratics(4), lopt.ConstantSchedule(5))
    trainer = lopt.Trainer(lopt.FullES(unroll, num_tasks=4, sigma=0.05))
    state = trainer.init(lopt.LearnableSGD(0.01), jr.key(0))
    for _ in range(400):
        state = jax.block_until_ready(trainer.step(state)[0])
    assert state.meta.rate == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_it_keeps_a_rate_below_the_one_at_which_the_problems_diverge():
    """The problems that diverge are left out, so the others' gradient leads on over the edge."""
    unroll = lopt.InnerTraining(lopt.tasks.Rosenbrock(), lopt.ConstantSchedule(100))
    trainer = lopt.Trainer(lopt.FullBackprop(unroll, num_tasks=16))
    metrics = lopt.run(trainer, lopt.LearnableMomentum(1e-4), steps=300, progress=False).metrics
    assert metrics["diverged"][-30:].mean() < 0.5 and metrics["loss"][-30:].mean() < 0.9
