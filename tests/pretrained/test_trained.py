"""Telling trained tensors from new ones."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt._pretrained import constants, trained
from lopt._pretrained.jax_step import JAX
from tests.optimizers.support import array

pytestmark = pytest.mark.usefixtures("standard_promotion")
RANDOM = np.random.default_rng(0)
examine = jax.jit(lambda stack: trained.gather_evidence(JAX, stack))


def test_the_sum_is_that_over_every_rectangle():
    matrix = np.random.default_rng(0).normal(size=(7, 9))
    matrix = (matrix - matrix.mean()) / matrix.std()
    corners = itertools.product(*(itertools.combinations(range(n), 2) for n in matrix.shape))
    products = np.array([matrix[np.ix_(*corner)].prod() for corner in corners])
    expected = products.sum() / np.sqrt(np.sum(products**2))
    assert examine(array(3 * matrix[None] + 1)).rectangles[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "draw",
    [
        lambda random, shape: random.normal(size=shape),
        lambda random, shape: random.uniform(size=shape),
        lambda random, shape: random.standard_t(5, size=shape),
        lambda random, shape: np.tril(random.normal(size=shape)),
        lambda random, shape: random.normal(size=shape) * np.geomspace(1, 30, shape[-1]),
    ],
    ids=["normal", "uniform", "heavy tails", "triangular", "scaled columns"],
)
def test_it_is_a_standard_normal_for_independent_entries(draw):
    found = np.asarray(examine(array(draw(np.random.default_rng(0), (400, 24, 40)))).rectangles)
    assert abs(found.mean()) < 0.3 and 0.8 < found.std() < 1.2


def test_a_constant_matrix_does_not_look_trained():
    found = examine(array(np.ones((9, 20, 20)) / np.arange(3, 12)[:, None, None]))
    assert not found.rectangles.any() and np.all(found.unevenness < constants.CLEAR_EVIDENCE)


def new(*shape):
    return array(RANDOM.normal(size=shape) / shape[-1] ** 0.5)


def old(rows, columns):
    return new(rows, columns) + new(rows, 4) @ new(4, columns)


def verdicts(params, **settings):
    optimizer = lopt.AutoSoap(max_side=1, **settings)
    # The state is made before the weights are known, as when they are loaded afterwards.
    state = eqx.filter_jit(optimizer.init)(jax.tree.map(jnp.zeros_like, params))
    state = eqx.filter_jit(optimizer.update)(params, state, params)[1]
    return [float(x.trained[0]) for x in optimizer.state_by_path(state, params).values()]


@pytest.mark.heavy
def test_each_tensor_is_judged_in_the_light_of_its_model():
    orthogonal = array(np.linalg.qr(RANDOM.normal(size=(48, 48))).Q)
    others = [new(4, 48), jnp.zeros((4, 48)), new(48), jnp.ones(48)]
    assert verdicts([new(48, 48), new(48, 48), orthogonal, *others]) == [0] * 7
    whole = [old(48, 48), old(48, 48), orthogonal, *others]
    assert verdicts(whole) == [1, 1, 1, 0.5, 0, 1, 0.5]
    assert verdicts([old(48, 48), new(48, 48), new(48, 48), *others]) == [1, 0, 0, 0, 0, 1, 0]
    assert verdicts([*whole[:3], others[0] - 0.1, *others[1:]])[3] == 1
    assert verdicts([*whole[:3], new(1, 48), new(1, 48, 1, 1), new(1, 1, 48)])[3:] == [0.5, 0.5, 1]
    assert verdicts(whole, fine_tune=False) == [0] * 7
    assert verdicts([new(48, 48), *others], fine_tune=True) == [1, 1, 0, 1, 1]


@pytest.mark.heavy
def test_a_trained_model_that_only_grows_confident_is_slowed_unless_its_head_may_be_new():
    optimizer, body = lopt.AutoSoap(max_side=1), [old(48, 48), old(48, 48)]

    def rate(*others, sign=-1):
        """The body's rate, after gradients which say that larger weights would lower the loss."""
        params = [*body, *others]

        def step(state, _):
            return optimizer.update([sign * x for x in params], state, params)[1], None

        state = jax.lax.scan(step, optimizer.init(params, num_steps=100), length=10)[0]
        return float(optimizer.state_by_path(state, params)["[0]"].rate[0])

    unslowed = rate(sign=1)
    for others in [], [new(8, 1, 3, 3)]:
        assert rate(*others) == pytest.approx(np.exp(-4) * unslowed, rel=0.01)
    for head in new(4, 48), new(1, 48), new(4, 48, 1, 1):
        assert rate(head) == pytest.approx(unslowed, rel=0.01)


@pytest.mark.slow
def test_fine_tuning_on_a_few_examples_keeps_what_a_model_knows():
    data = lopt.datasets.load("digits")
    params, rest = eqx.partition(eqx.nn.MLP(64, 10, 64, 2, key=jr.key(0)), eqx.is_array)

    def logits(params, x):
        return jax.vmap(eqx.combine(params, rest))(x.reshape(-1, 64))

    def train(params, optimizer, num_steps, count):
        def loss(params, key):
            x, y = (column[jr.choice(key, count, (16,))] for column in data.split("train"))
            return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()

        def step(carry, key):
            updates, state = optimizer.update(jax.grad(loss)(carry[0], key), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        keys = jr.split(jr.key(1), num_steps)
        return jax.lax.scan(step, (params, optimizer.init(params)), keys)[0][0]

    def accuracy(params):
        x, y = data.split("test")
        return np.mean(logits(params, x).argmax(1) == y)

    params = train(params, optax.adam(optax.cosine_decay_schedule(3e-3, 3000)), 3000, 1000)
    tuned, as_new = (
        train(params, lopt.to_optax(lopt.pretrained(fine_tune=x), 100), 100, 40)
        for x in (None, False)
    )
    assert accuracy(as_new) < accuracy(params) - 0.03 < accuracy(tuned)
