"""The pretrained optimizer on a model that can learn its examples by heart."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt

pytestmark = pytest.mark.usefixtures("standard_promotion")
STEPS, EXAMPLES = 400, 200


def overlapping_classes():
    random = np.random.default_rng(0)
    labels, centres = random.integers(4, size=2000), 0.4 * random.normal(size=(4, 16))
    return jnp.float32(centres[labels] + random.normal(size=(2000, 16))), jnp.int32(labels)


@pytest.mark.heavy
@pytest.mark.parametrize("batch_size", [32, EXAMPLES])
def test_a_classifiers_held_out_loss_ends_below_adams(batch_size):
    (x, y), model = overlapping_classes(), eqx.nn.MLP(16, 4, 48, 2, key=jr.key(0))
    start, rest = eqx.partition(model, eqx.is_array)

    def loss(params, rows):
        logits = jax.vmap(eqx.combine(params, rest))(x[rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    def held_out_loss(optimizer):
        def step(carry, key):
            grads = jax.grad(loss)(carry[0], jr.permutation(key, EXAMPLES)[:batch_size])
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        carry, _ = jax.lax.scan(step, (start, optimizer.init(start)), jr.split(jr.key(1), STEPS))
        return loss(carry[0], slice(EXAMPLES, None))

    ours = held_out_loss(lopt.to_optax(lopt.pretrained(), STEPS))
    adams = held_out_loss(optax.adam(optax.linear_schedule(3e-3, 0, STEPS)))
    assert ours < adams


def test_a_softmax_is_not_confused_with_a_norm_whose_bias_also_has_a_gradient_that_sums_to_zero():
    (x, y), keys, optimizer = overlapping_classes(), jr.split(jr.key(0)), lopt.pretrained()
    layers = (
        eqx.nn.Linear(16, 8, key=keys[0]),
        eqx.nn.LayerNorm(8),
        eqx.nn.Linear(8, 4, key=keys[1]),
    )
    model = eqx.nn.Sequential(layers)

    @eqx.filter_jit
    def share(weight):
        def loss(model):
            outputs, targets = jax.vmap(model)(x), jax.nn.one_hot(y, 4)
            squares = weight * optax.squared_error(outputs, targets).mean()
            return squares + optax.softmax_cross_entropy(outputs, targets).mean()

        grads = eqx.filter_grad(loss)(model)
        return optimizer.update(grads, optimizer.init(model), model)[1].totals.softmax

    assert share(jnp.float32(0)) == pytest.approx(1) and share(jnp.float32(100)) == 0
