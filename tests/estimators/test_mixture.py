"""A mixture runs a few members, leaves the rest alone, and has the mean of running them all."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lopt
from lopt.estimators.mixture import _inclusion_probabilities
from lopt.storage.run_files import read_metrics
from tests.devices import first_devices
from tests.estimators.support import exact_gradient, flat, linear, linear_meta, run
from tests.estimators.test_exact import assert_agrees, measure


class Fixed(lopt.AbstractEstimator):
    """Always gives one gradient, from `counted` of its problems. Its state counts its calls."""

    grad: jax.Array
    num_tasks: int = 1
    counted: float | None = None

    def init(self, meta, key, trainable=None):
        return jnp.zeros((), jnp.int32)

    def estimate(self, meta, state, outer_step, key):
        weight = self.num_tasks if self.counted is None else self.counted
        metrics = {"calls": jnp.int32(1), "size": jnp.sum(self.grad)}
        return lopt.Estimate(self.grad, jnp.sum(self.grad), weight, metrics), state + 1


def unit_members(count):
    return [Fixed(row) for row in jnp.eye(count)]


def many_calls(mixture, count):
    meta = jnp.zeros_like(mixture.estimators[0].grad)

    def call(state, step):
        return mixture.estimate(meta, state, step, jr.key(0))[::-1]

    return jax.device_get(jax.lax.scan(call, mixture.init(meta, jr.key(0)), jnp.arange(count)))


@given(
    st.lists(st.floats(0, 100).map(round), min_size=1, max_size=12).filter(any), st.integers(1, 14)
)
def test_chances_add_up_and_keep_the_coefficients_of_every_draw_at_one(weights, per_step):
    shares = np.array(weights) / sum(weights)
    chances = _inclusion_probabilities(shares, per_step)
    count = min(per_step, np.count_nonzero(shares))
    assert chances.sum() == pytest.approx(count) and np.all((chances > 0) == (shares > 0))
    is_drawn, is_certain = (chances > 0) & (chances < 1), chances == 1
    assert np.all(is_drawn | is_certain | (shares == 0))
    for coefficient in shares[is_drawn] / chances[is_drawn]:
        total = shares[is_certain].sum() + (count - is_certain.sum()) * coefficient
        assert total == pytest.approx(1)


@pytest.mark.heavy
def test_each_step_runs_its_number_of_members_and_the_mean_follows_the_weights():
    weights = np.array([20, 4, 3, 2, 1, 0])
    state, estimates = many_calls(lopt.Mixture(unit_members(6), 3, weights), 4000)
    was_run = np.stack([estimates.metrics[f"{index}/was_run"] for index in range(6)], axis=1)
    assert np.all(was_run.sum(axis=1) == 3) and np.all(estimates.metrics["calls"] == 3)
    assert list(state.members) == was_run.sum(axis=0).tolist()
    np.testing.assert_allclose(was_run.mean(axis=0), [1, 0.8, 0.6, 0.4, 0.2, 0], atol=0.025)
    np.testing.assert_allclose(estimates.grad.mean(axis=0), weights / 30, atol=0.004)
    np.testing.assert_allclose(estimates.weight, 6, rtol=1e-5)
    np.testing.assert_array_equal(estimates.metrics["2/loss"], np.where(was_run[:, 2], 1, np.nan))


def test_running_every_member_gives_what_a_trainer_gives_even_as_problems_diverge():
    grads = jnp.eye(3).at[2, 2].set(jnp.nan)
    members = [Fixed(grads[0], 4), Fixed(grads[1], 12, counted=2.0), Fixed(grads[2], 5)]
    estimate = jax.tree.map(lambda x: x[0], many_calls(lopt.Mixture(members), 1)[1])
    np.testing.assert_allclose(estimate.grad, [4 / 6, 2 / 6, 0], rtol=1e-5)
    assert estimate.weight == pytest.approx(6)


def test_balancing_makes_members_count_by_their_weights_and_not_their_scales():
    members = [Fixed(jnp.array([1e4, 0.0])), Fixed(jnp.array([0.0, -1e-3]))]
    estimates = many_calls(lopt.Mixture(members, weights=[3, 1], balance=True), 3)[1]
    np.testing.assert_allclose(estimates.grad, [[0.75, -0.25]] * 3, rtol=1e-4)
    np.testing.assert_allclose(estimates.metrics["0/grad_norm"], 1e4)


def windowed_members(num_tasks):
    return {
        "slow": lopt.PES(linear(0.9), num_tasks=num_tasks, window=3, sigma=0.1),
        "fast": lopt.NRES(linear(0.1, 1.0), num_tasks=2 * num_tasks, window=2, sigma=0.1),
        "whole": lopt.FullBackprop(linear(-0.5, 3.0), num_tasks=1),
    }


@pytest.mark.slow
@pytest.mark.parametrize("per_step", [1, 2])
def test_with_windowed_members_and_unequal_weights_the_mean_is_the_exact_gradient(per_step):
    weights = {"whole": 2, "slow": 5, "fast": 3}
    mixture = lopt.Mixture(windowed_members(64), per_step, weights)
    exact = np.stack([exact_gradient(0.9), exact_gradient(0.1, 1.0), exact_gradient(-0.5, 3.0)])
    mean, error = measure(mixture, skip=25, num_calls=240 // per_step**2)
    assert_agrees(mean, error, np.array([0.5, 0.3, 0.2]) @ exact)
    assert np.any(np.abs(mean - exact.mean(axis=0)) > 4 * error)


def test_the_program_holds_each_kind_of_member_once_whatever_the_number_run():
    def copies(members, per_step):
        mixture = lopt.Mixture(members, per_step)
        state = eqx.filter_eval_shape(mixture.init, jnp.ones(2), jr.key(0))
        traced = jax.make_jaxpr(lambda x: mixture.estimate(jnp.ones(2), x, 0, jr.key(0)))(state)
        return str(traced).count("scan[")

    different = [Fixed(jnp.ones(2), count) for count in range(1, 7)]
    assert copies(different, 1) == copies(different, 5) == 6
    assert copies([Fixed(jnp.full(2, x, float), 1 + x % 2) for x in range(6)], 3) == 2


@pytest.mark.heavy
def test_members_that_are_compiled_once_give_what_they_give_apart(monkeypatch):
    def run():
        sigmas = jnp.linspace(0.1, 0.5, 5)
        members = [lopt.PES(linear(0.9), num_tasks=2, window=3, sigma=x) for x in sigmas]
        mixture = lopt.Mixture(members, 2, weights=[1, 2, 3, 4, 5], balance=True)
        state, results = mixture.init(linear_meta(), jr.key(0)), []
        for step in range(6):
            estimate, state = mixture.estimate(linear_meta(), state, step, jr.key(step))
            results.append((estimate, state))
        return results

    together = run()
    monkeypatch.setattr("lopt.estimators.mixture._MAX_GROUPED_BYTES", 0)
    jax.clear_caches()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), together, run())


@pytest.mark.slow
def test_one_device_and_four_agree_and_a_run_logs_only_the_members_that_ran(tmp_path):
    inner = lopt.Mixture(windowed_members(4), 1)
    mixture = lopt.Mixture({"inner": inner, "other": windowed_members(4)["fast"]}, 2)
    metas = []
    for count in 1, 4:
        mesh = jax.sharding.Mesh(np.array(first_devices(count)), ("devices",))
        trainer, folder = (
            lopt.Trainer({"all": mixture}, optax.sgd(0.01), mesh),
            tmp_path / str(count),
        )
        metas.append(lopt.run(trainer, linear_meta(), steps=30, folder=folder, progress=False).meta)
    np.testing.assert_allclose(*map(flat, metas), rtol=1e-4)
    rows = read_metrics(folder / "metrics.jsonl")
    logged = [{name for name in row if name.endswith("/loss")} for row in rows]
    always = {"all/loss", "all/inner/loss", "all/other/loss"}
    assert all(len(names - always) == 1 and names > always for names in logged)
    assert len(set.union(*logged)) == 6
    # Backpropagation has no pairs.
    unknown = {name for row in rows for name, x in row.items() if not np.isfinite(x)}
    assert unknown == {"all/inner/loss_difference"}
    assert "Meta-loss of all/inner/fast" in lopt.report(folder).read_text()


def test_frozen_leaves_get_no_gradient():
    mixture = lopt.Mixture([lopt.FullBackprop(linear(start=1.0), num_tasks=1)], balance=True)
    [estimate] = run(mixture, linear_meta(), 1, trainable={"s0": False, "w": True})
    assert estimate.grad["s0"] is None and np.linalg.norm(estimate.grad["w"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimators": []}, "one or more estimators"),
        ({"per_step": 0}, "`per_step` must be"),
        ({"weights": [1]}, "must have 2 numbers"),
        ({"weights": [1, -1]}, "zero or more, got -1"),
        ({"weights": [0, 0]}, "all zero"),
        ({"weights": {"0": 1}}, "no entry for '1'"),
        ({"weights": {"0": 1, "1": 1, "x": 1}}, "`weights` cannot be 'x'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        lopt.Mixture(**{"estimators": unit_members(2)} | settings)
