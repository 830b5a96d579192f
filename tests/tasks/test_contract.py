"""What every built-in task promises to the code that trains it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import lopt
from tests.tasks.suite import KEY, SUITE, drawn, forward

NO_LIKELIHOOD = ("Quadratics", "Rosenbrock", "SampledInitScale")


@pytest.fixture(scope="module", params=SUITE)
def name(request):
    return request.param


def observe(family):
    """All that the tests look at, so that each task compiles once."""
    task, model, _ = drawn(family)
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    # One flat vector keeps Adam's share of the program small.
    flat, unflatten = ravel_pytree(params)
    optimizer = optax.adam(0.03)

    def loss(flat, state, key):
        model = eqx.combine(unflatten(flat), rest)
        return forward(task, model, task.batch(key, "train"), state)[:2]

    def step(carry, key):
        flat, state, optimizer_state = carry
        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(flat, state, key)
        with jax.numpy_dtype_promotion("standard"):
            updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return (flat + updates, state, optimizer_state), (value, grads)

    start = flat, task.init_state(model), optimizer.init(flat)
    (flat, state, _), (losses, grads) = jax.lax.scan(step, start, jr.split(KEY, 200))
    trained, batch = eqx.combine(unflatten(flat), rest), task.batch(KEY, "test")
    return {
        "losses": losses,
        "gradient": grads[0],
        "ends": np.cumsum([leaf.size for leaf in jax.tree.leaves(params)]),
        "held out": forward(task, trained, batch, state, inference=True)[0],
        "loss": task.loss(trained, batch, KEY),
        "forward": forward(task, trained, batch, state)[0],
        "predict": task.predict(trained, batch, KEY).loss() if task.has_predict() else None,
        "normalised": jax.vmap(task.normalise)(jnp.array([0.1, 0.2, 1e9, jnp.inf, jnp.nan])),
    }


@pytest.fixture(scope="module")
def observed(name):
    return jax.device_get(eqx.filter_jit(observe)(SUITE[name]()))


def test_the_suite_has_every_task():
    assert {name.split(",")[0] for name in SUITE} == set(lopt.tasks.__all__) - {"FlaxTask", "MuP"}


@pytest.mark.slow
def test_adam_learns_the_task_and_the_held_out_loss_follows(name, observed):
    # Grey pixels leave an autoencoder most of its first loss, whatever it learns.
    ceiling = observed["losses"][0] * (0.8 if name == "Autoencoder" else 0.5)
    assert observed["losses"][-20:].mean() < ceiling and observed["held out"] < 1.2 * ceiling


@pytest.mark.heavy
def test_every_array_of_parameters_has_a_gradient(observed):
    for gradient in np.split(observed["gradient"], observed["ends"][:-1]):
        assert 1e-5 < np.abs(gradient).max() < np.inf


def test_loss_forward_and_predict_agree(name, observed):
    assert observed["loss"].shape == () and observed["loss"].dtype == np.float32
    np.testing.assert_allclose(observed["forward"], observed["loss"], rtol=1e-5)
    assert (observed["predict"] is None) == name.startswith(NO_LIKELIHOOD)
    if observed["predict"] is not None:
        # The normal density's constant is log(π) / 2 for each of the two targets.
        constant = np.log(np.pi) if name == "RegressionMLP" else 0
        np.testing.assert_allclose(observed["predict"], observed["loss"] + constant, rtol=1e-5)


def test_normalise_keeps_the_order_of_losses_and_shows_divergence(observed):
    small, larger, huge, *diverged = observed["normalised"]
    assert small < larger < huge < np.inf and not np.isfinite(diverged).any()


@pytest.mark.parametrize("name", ["CharGRU", "SampledActivation", "Rescaled"])
def test_pes_can_start_a_task_without_copying_its_data(name):
    family, optimizer = SUITE[name](), lopt.LearnableSGD(0.1)
    unroll = lopt.InnerTraining(family, lopt.ConstantSchedule(4))
    estimator = lopt.PES(unroll, num_tasks=4, window=2)
    state = eqx.filter_eval_shape(lambda estimator: estimator.init(optimizer, KEY), estimator)
    rows = {len(leaf) for leaf in jax.tree.leaves(family)}
    shapes = [leaf.shape for leaf in jax.tree.leaves(state) if hasattr(leaf, "shape")]
    assert shapes and not any(rows.intersection(shape) for shape in shapes)


def test_making_a_task_again_would_not_recompile(name):
    assert jax.tree.structure(SUITE[name]()) == jax.tree.structure(SUITE[name]())


def test_a_task_follows_jax_into_double_precision(name):
    family = SUITE[name]()
    with jax.enable_x64(True):
        loss, _, _ = eqx.filter_eval_shape(lambda family: forward(*drawn(family)), family)
    assert loss.dtype == np.float64
