"""What the pretrained architectures promise by their form, and so for any weights."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from tests.marks import slow_except
from tests.optimizers.support import array, assert_close, draw, perturb_weights, replay

STEPS = 1000


def many_weights():
    """The shipped weights, zeros, and random ones, up to a size at which every knob saturates."""
    scales = [0.1, 0.3, 1, 3, 30]
    drawn = [perturb_weights(lopt.AutoSoap(), x, seed) for seed, x in enumerate(scales)]
    return [lopt.pretrained(), lopt.AutoSoap(), *drawn]


def least_squares(columns, seed=0):
    """Inputs whose Hessian has a condition of 1,000, a solution, and a start."""
    generator = np.random.default_rng(seed)
    samples, axes = (np.linalg.qr(generator.normal(size=(n, 16))).Q for n in (64, 16))
    x = 8 * samples * np.logspace(0, -1.5, 16) @ axes
    solution, start = (scale * generator.normal(size=(16, *columns)) for scale in (0.3, 0.2))
    return array(x), array(solution), array(start)


@eqx.filter_jit
def descend(optimizer, problem, factors, noise):
    """The share of the loss that is left, and the updates. A factor multiplies each gradient."""
    x, solution, start = problem

    def loss(param, key, noise):
        error = x @ (param - solution)
        return jnp.mean((error + noise * jr.normal(key, error.shape)) ** 2)

    def step(carry, inputs):
        (param, state), (key, factor) = carry, inputs
        update, state = optimizer.update(factor * jax.grad(loss)(param, key, noise), state, param)
        return (param + update, state), update

    keys = jr.split(jr.key(0), STEPS)
    carry = start, optimizer.init(start, num_steps=STEPS)
    (param, _), updates = jax.lax.scan(step, carry, (keys, factors))
    return loss(param, keys[0], 0.0) / loss(start, keys[0], 0.0), updates


def run(optimizer, problem, changed=None, noise=0.0):
    factors = np.ones(STEPS)
    if changed:
        factors[changed[0]] = changed[1]
    return jax.device_get(descend(optimizer, problem, array(factors), array(noise)))


matrix_and_vector = pytest.mark.parametrize("columns", [(24,), ()], ids=["matrix", "vector"])
matrix_when_slow = pytest.mark.parametrize(
    "columns", slow_except([()], [(24,), ()]), ids=["matrix", "vector"]
)


@pytest.mark.heavy
@matrix_when_slow
def test_noiseless_least_squares_is_solved(columns):
    for seed, optimizer in enumerate([*many_weights(), *map(lopt.pretrained, ["v1", "v2"] * 2)]):
        assert run(optimizer, least_squares(columns, seed))[0] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_it_is_solved_if_the_solution_is_far_off_and_of_rank_one(seed):
    x, solution, start = map(np.asarray, least_squares((24,), seed))
    problem = array(x), array(np.outer(10 * solution[:, 0], 3 * solution[0])), array(0 * start)
    for optimizer in many_weights():
        assert run(optimizer, problem)[0] < 1e-4


@pytest.mark.slow
@matrix_and_vector
def test_it_is_solved_with_the_knobs_at_any_of_their_bounds(columns):
    for seed, signs in enumerate(itertools.product([-1, 1], repeat=4)):
        weights = array(np.outer(signs, 50 * np.eye(16)[0]))
        optimizer = eqx.tree_at(lambda x: x.weights, lopt.AutoSoap(), weights)
        # At the worst corner, the last bit of the start moves the result by up to 2e-4.
        assert run(optimizer, least_squares(columns, seed))[0] < 1e-3


@pytest.mark.heavy
@matrix_and_vector
def test_a_tensor_rests_while_its_gradient_is_zero_and_then_goes_on(columns):
    for optimizer in *many_weights(), lopt.pretrained("v1"):
        _, updates = run(optimizer, least_squares(columns), (slice(300, 600), 0), noise=0.1)
        moves = updates.reshape(STEPS, -1).any(1)
        assert moves[:300].all() and not moves[300:600].any() and moves[600:].all()


@pytest.mark.parametrize("name", ["v1", "v2", "v3"])
def test_weight_decay_leaves_a_resting_tensor_alone(name):
    params, grads = draw([(3, 4)], 0), [array(np.arange(5)[:, None, None] < np.full((3, 4), 2))]
    [updates] = jax.device_get(
        replay(lopt.pretrained(name, weight_decay=0.5), params, grads, None, 9)
    )
    assert updates[:2].all() and not updates[2:].any()


@pytest.mark.heavy
@matrix_when_slow
def test_one_wild_gradient_does_little_harm(columns):
    # Five steps and four factors: every pair comes up, with one set of weights or another.
    problem, factors = least_squares(columns), itertools.cycle([1e12, 1e38, np.inf, np.nan])
    for optimizer in many_weights():
        # Knobs that leap between their bounds make a run chaotic, so no one clean run measures it.
        leaps = np.std(optimizer.weights) > 2
        limit = 0.05 if leaps else 1.5 * run(optimizer, problem, noise=0.3)[0]
        for step in 0, 1, 30, 500, 995:
            assert run(optimizer, problem, (step, next(factors)), 0.3)[0] < limit


@pytest.mark.heavy
@matrix_when_slow
@pytest.mark.parametrize("count", [2, 5])
def test_a_run_recovers_if_its_first_few_gradients_are_all_wild(count, columns):
    assert run(lopt.pretrained(), least_squares(columns), (slice(count), 1e20))[0] < 1e-4


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 3.0, 1e25])
def test_the_scale_of_the_loss_changes_nothing(scale):
    shapes = [(6,), (5, 7), (20, 4)]
    for optimizer in many_weights()[:5]:
        plain, scaled = (
            replay(optimizer, draw(shapes, 0), draw(shapes, 1, 30, scale=x), None, 30)
            for x in (1, scale)
        )
        assert_close(scaled, plain, 1e-3)
