"""The default outer optimizer, against a plain form of its rule and on a problem that is solved."""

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


def plainly(params, grads):
    """The rule in float64, with each mean as a weighted sum, and both sequences of iterates."""

    def mean(values, decay):
        return np.average(values, 0, decay ** np.arange(len(values))[::-1])

    sizes = np.cumsum([np.size(x) for x in params])[:-1]
    weights = iterate = average = np.concatenate([np.ravel(x) for x in params]).astype(float)
    usual, seen, squares = None, [], []
    for t, grad in enumerate(np.concatenate([np.reshape(x, (len(x), -1)) for x in grads], 1), 1):
        norm = np.linalg.norm(grad)
        cut = norm if t == 1 else min(norm, 2 * usual)
        usual = cut if t == 1 else usual + max(0.1, 1 / t) * (cut - usual)
        seen.append(grad * cut / norm / usual)
        squares.append(mean(seen, 0.5) ** 2)
        r = np.concatenate(
            [np.full(len(x), np.mean(x**2) ** 0.5) for x in np.split(weights, sizes)]
        )
        rate = 0.5 * 0.033 * min(t / 20, 1) * np.sqrt((r**2 + r + 0.01) / (1 + t / 100))
        iterate = iterate - rate * mean(seen, 0.5) / np.sqrt(mean(squares, 0.99))
        average = average + 6 / (t + 5) * (iterate - average)
        weights = 0.3 * iterate + 0.7 * average
    return [x.reshape(shape) for x, shape in zip(np.split(weights, sizes), SHAPES, strict=True)]


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_it_follows_its_rule_through_a_spike_whatever_the_scale_of_the_loss(scale):
    params, grads = draw(SHAPES, 0), [np.array(x) for x in draw(SHAPES, 1, 40)]
    grads[1][25] *= 1e4
    found = follow(params, [array(scale * x) for x in grads])
    moved = [after[-1] - before for after, before in zip(found, params, strict=True)]
    expected = [x - np.asarray(p) for x, p in zip(plainly(params, grads), params, strict=True)]
    assert_close(moved, expected, 1e-3)


def test_it_rests_until_there_is_a_gradient_and_then_moves():
    path = follow([array([1.0, 0.0])], [array([[0, 0]] * 3 + [[1, -1]] * 3)])[0]
    assert (path[:3] == array([1, 0])[None]).all() and path[-1, 0] < 1 and path[-1, 1] > 0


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


def test_the_layout_of_its_state_is_the_one_that_checkpoints_hold():
    state = lopt.Learner().init({"a": jnp.zeros(3)}).outer_state
    vectors = dict.fromkeys(["mean", "square", "lead"], "float32(3,)")
    expected = {"num_updates": "int32()", "usual_norm": "float32()", **vectors}
    assert list(signature(state)._asdict().items()) == list(expected.items())
