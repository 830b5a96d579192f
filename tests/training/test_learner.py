import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lopt

pytestmark = pytest.mark.usefixtures("standard_promotion")  # for optax's Adam


def estimate(grad, weight=1.0):
    return lopt.Estimate({"a": jnp.array(grad, float), "b": jnp.float32(1)}, 0.0, weight)


def update(estimates, a=(3.0, 0.0), b=4.0, optimizer=None, **settings):
    learner = lopt.Learner(optimizer or optax.sgd(1.0), **settings)
    return learner.update(learner.init({"a": jnp.array(a), "b": jnp.float32(b)}), estimates)


def test_a_learner_steps_along_the_weighted_mean_of_the_finite_estimates():
    state = update([estimate([4, 0], 1.0), estimate([0, 4], 3.0), estimate([np.nan, 0], 9.0)])
    np.testing.assert_allclose(state.meta["a"], [2, -3])
    assert state.step == 1


@pytest.mark.parametrize("grad", [[np.inf, 0], [1e30, 0]], ids=["infinite", "square overflows"])
def test_an_unusable_estimate_never_reaches_the_outer_optimizer(grad):
    state = update([estimate(grad)], optimizer=optax.adam(0.1))
    assert state.meta["a"].tolist() == [3, 0] and state.step == 1
    assert optax.tree.get(state.outer_state, "count") == 0


def test_l2_adds_the_gradient_of_the_norm_and_is_finite_at_zero():
    state = update([estimate([0, 0])], l2=0.5)
    np.testing.assert_allclose(state.meta["a"], [3 - 0.5 * 3 / 5, 0])
    assert state.meta["b"] == pytest.approx(4 - 1 - 0.5 * 4 / 5)
    assert update([estimate([1, 0])], (0.0, 0.0), 0.0, l2=0.5).meta["a"].tolist() == [-1, 0]


def test_frozen_leaves_escape_even_weight_decay():
    decaying = optax.adamw(0.1, weight_decay=1.0)
    state = update([estimate([1, 1])], optimizer=decaying, trainable={"a": True, "b": False})
    assert state.meta["b"] == 4 and state.meta["a"][0] == pytest.approx(3 - 0.1 - 0.3)


def test_estimates_of_another_meta_are_refused():
    with pytest.raises(ValueError, match=r"no gradient for `meta\['a'\]`"):
        update([estimate([1, 2, 3])])
