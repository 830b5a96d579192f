"""K-FAC in a loop that was written for Adam takes the right steps, or says what to write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lopt
from tests.marks import slow_except
from tests.optimizers.support import assert_close, draw

pytestmark = pytest.mark.usefixtures("standard_promotion")
PARAMS = draw([(5, 6), (6, 7)], 0, scale=0.5)
(X,), LABELS = draw([(4, 9, 5)], 1), np.random.default_rng(2).integers(0, 7, (4, 9))
MASK, TARGETS = np.arange(9) < np.array([[9], [2], [5], [3]]), np.eye(7, dtype=np.float32)[LABELS]


def outputs(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def tokens(params, x, key):
    return lopt.Categorical(outputs(params, x), LABELS, weight=MASK)


def values(params, x, key):
    return lopt.Normal(outputs(params, x), TARGETS, variance=0.1)


def terms(params):
    return MASK * optax.softmax_cross_entropy_with_integer_labels(outputs(params, X), LABELS)


def errors(params):
    return (outputs(params, X) - TARGETS) ** 2


def stepper(kfac, predict):
    """A function from the loss over the likelihood's, and L2 in those units, to the last update."""

    @jax.jit
    def run(scale, l2=0.0):
        def loss(params):
            penalty = l2 * optax.tree.norm(params, squared=True) / 2
            return scale * (predict(params, X, None).loss() + penalty)

        def step(carry, _):
            params, state = carry
            inputs = {"predict": predict, "batch": X, "loss_fn": loss}
            updates, state = kfac.update(jax.grad(loss)(params), state, params, **inputs)
            return (optax.apply_updates(params, updates), state), updates

        state = kfac.init(PARAMS, predict=predict, batch=X, num_steps=20)
        return [x[-1] for x in jax.lax.scan(step, (PARAMS, state), length=12)[1]]

    return run


def scale_of(loss, predict):
    """By the user's own formula, what their loss is over the likelihood's."""
    theirs, ours = (jax.grad(f)(PARAMS)[1] for f in (loss, lambda p: predict(p, X, None).loss()))
    return float(jnp.vdot(theirs, ours) / jnp.vdot(ours, ours))


OPTIMIZERS = {
    "constant": lambda: lopt.KFAC(0.1, 0.5, 0.1, burn_in=0),
    "adaptive": lambda: lopt.KFAC("adaptive", "adaptive", 1.0, adapt_damping=True, burn_in=0),
    "pretrained": lambda: lopt.pretrained("kfac"),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", slow_except(["constant"], OPTIMIZERS))
def test_a_mean_or_a_sum_over_tokens_takes_the_likelihoods_steps(name):
    run = stepper(OPTIMIZERS[name](), tokens)
    for reduce in jnp.mean, jnp.sum, lambda x: x.sum() / MASK.sum():
        scale = scale_of(lambda params, reduce=reduce: reduce(terms(params)), tokens)
        assert_close(run(scale), run(1.0), 2e-3)
        assert_close(run(scale, 0.3), run(1.0, 0.3), 2e-3)


@pytest.mark.heavy
def test_so_does_a_mean_squared_error_but_a_gradient_of_any_other_length_is_kept():
    run = stepper(lopt.KFAC(0.1, 0.5, 0.1, burn_in=11, safeguards=False), values)
    for loss in lambda p: errors(p).mean(), lambda p: errors(p).mean() / 2:
        assert_close(run(scale_of(loss, values)), run(1.0), 1e-4)
    assert_close(run(0.03), [0.03 * x for x in run(1.0)], 1e-4)


@pytest.mark.parametrize("kfac", [OPTIMIZERS["constant"](), lopt.KFACController()], ids=type)
def test_under_pmap_it_asks_whether_the_devices_share_a_model(kfac):
    def step(x):
        state = kfac.init(PARAMS, predict=values, batch=x)
        return kfac.update(PARAMS, state, PARAMS, predict=values, batch=x)[0]

    with pytest.raises(ValueError, match=r"`axis_name='cores'`.*`axis_name=\(\)`"):
        jax.pmap(step, "cores")(jnp.stack([X, X]))


@pytest.mark.heavy
def test_the_pretrained_kfac_goes_on_training_past_its_end():
    kfac, inputs = lopt.pretrained("kfac"), {"predict": tokens, "batch": X}

    def step(carry, _):
        loss, grads = jax.value_and_grad(lambda p: tokens(p, X, None).loss())(carry[0])
        updates, state = kfac.update(grads, carry[1], carry[0], **inputs)
        return (optax.apply_updates(carry[0], updates), state), loss

    losses = jax.lax.scan(step, (PARAMS, kfac.init(PARAMS, num_steps=10, **inputs)), length=100)[1]
    assert losses[-1] < 0.5 * losses[15]
