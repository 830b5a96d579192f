"""Complex meta-parameters, negative losses, and keys of every generator."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import lopt
from tests.devices import first_devices
from tests.estimators.support import ALL, EVOLVING, FULL, flat, linear, linear_meta, make, over, run


class Distance(lopt.AbstractUnroll):
    """|meta - (1 + 2i)|² times `weight`."""

    schedule: lopt.AbstractTruncationSchedule = lopt.ConstantSchedule(2)
    weight: complex = 1.0

    def init(self, meta, problem, length, key):
        return None

    def step(self, meta, problem, state, key):
        return state, self.weight * jnp.abs(meta - (1 + 2j)) ** 2


@over(ALL)
def test_a_complex_meta_parameter_gets_the_direction_uphill(kind, standard_promotion):
    [estimate] = run(
        make(kind, Distance(), window=2, stagger=False, num_tasks=4000), jnp.complex64(0), 1
    )
    # An ES estimate of each part has a standard deviation of at most 6, over the root of 4,000.
    assert_allclose(estimate.grad, -2 - 4j, atol=0.4 if kind in EVOLVING else 1e-4)


@pytest.mark.heavy
def test_a_trainer_finds_a_complex_minimum(standard_promotion):
    trainer = lopt.Trainer(
        lopt.FullES(Distance(weight=1 + 0j), num_tasks=16), optax.sgd(0.2), l2=1e-6
    )
    state = trainer.init(jnp.complex64(0), jr.key(0))
    for _ in range(40):
        state, _ = trainer.step(state)
    assert_allclose(state.meta, 1 + 2j, atol=1e-3)


def test_a_loss_with_an_imaginary_part_is_refused(standard_promotion):
    with pytest.raises(RuntimeError, match="is complex, but must be real"):
        run(lopt.FullES(Distance(weight=1j), num_tasks=1), jnp.complex64(0), 1)


class Energy(lopt.AbstractUnroll):
    """The losses are -4, and then -4 + meta."""

    schedule: lopt.AbstractTruncationSchedule = lopt.ConstantSchedule(2)

    def init(self, meta, problem, length, key):
        return jnp.zeros(())

    def step(self, meta, problem, state, key):
        return meta, state - 4


@over(FULL)
def test_a_relative_loss_that_is_negative_is_still_minimised(kind):
    estimator = make(kind, Energy(), num_tasks=1000, meta_loss="final", relative=True)
    [estimate] = run(estimator, jnp.float32(-2), 1)
    assert_allclose([estimate.loss, estimate.grad], [-1.5, 0.25], rtol=0.2)


@pytest.fixture(scope="module")
def trainers():
    """On one device and on two."""
    estimator = make(lopt.PES, linear(), num_tasks=4)
    meshes = [jax.sharding.Mesh(np.array(first_devices(count)), "x") for count in (1, 2)]
    return [lopt.Trainer(estimator, optax.sgd(0.01), mesh) for mesh in meshes]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_key",
    [jr.PRNGKey, lambda x: jr.key(x, impl="rbg"), lambda x: jr.key(x, impl="unsafe_rbg")],
    ids=["raw", "rbg", "unsafe_rbg"],
)
def test_a_key_of_any_generator_seeds_a_run(trainers, make_key):
    def trained(trainer, seed):
        return flat(trainer.step(trainer.init(linear_meta(), make_key(seed)))[0].meta)

    assert_allclose(trained(trainers[0], 1), trained(trainers[1], 1), rtol=1e-5)
    assert not np.allclose(trained(trainers[0], 1), trained(trainers[0], 2))


@pytest.mark.heavy
def test_the_default_generator_changes_no_run(trainers):
    trainer, key = trainers[0], jr.key(1)
    expected = trainer.step(trainer.init(linear_meta(), key))[0].meta
    with jax.default_prng_impl("rbg"):
        assert_allclose(
            flat(trainer.step(trainer.init(linear_meta(), key))[0].meta), flat(expected)
        )
