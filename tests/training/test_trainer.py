import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import lopt
from lopt.parallel import backend
from tests.devices import first_devices
from tests.estimators.support import ALL, exact_gradient, flat, linear, linear_meta, make
from tests.marks import slow_except

pytestmark = pytest.mark.usefixtures("standard_promotion")  # for optax's Adam

TRACES = []


class Noisy(lopt.AbstractUnroll):
    """Draws from every key, and has a `scan` with a constant carry, as a user's step may."""

    schedule: lopt.AbstractTruncationSchedule

    def sample(self, key):
        return jr.normal(key, (2,))

    def init(self, meta, problem, length, key):
        return meta + jr.normal(key, (2,))

    def step(self, meta, problem, state, key):
        TRACES.append(None)
        drift, _ = jax.lax.scan(lambda total, x: (total + x, None), 0.0, state)
        state = 0.5 * state + meta * jr.normal(key) + 0.1 * drift
        return state, jnp.sum((state - problem) ** 2)


def mesh(count):
    return Mesh(np.array(first_devices(count)), ("any name",))


def train(trainer, meta, num_steps=4, seed=0):
    state, history = trainer.init(meta, jr.key(seed)), []
    for _ in range(num_steps):
        state, metrics = trainer.step(state)
        history.append(jax.device_get(metrics))
    return state, history


@functools.cache
def mixed(devices):
    """Every kind of estimator in one trainer. Four devices do not divide the last two."""
    unroll = Noisy(lopt.LogUniformSchedule(2, 6))
    sizes = dict(zip(ALL, [8, 4, 4, 4, 6, 3], strict=True))
    estimators = {kind.__name__: make(kind, unroll, num_tasks=n) for kind, n in sizes.items()}
    trainer = lopt.Trainer(estimators, optax.sgd(0.01), mesh(devices) if devices else None)
    return trainer, *train(trainer, jnp.array([0.3, -0.2]))


@pytest.mark.heavy
@pytest.mark.parametrize("devices", slow_except([None], [2, None]), ids=["2", "all 4"])
def test_one_seed_gives_one_result_on_any_number_of_devices(devices):
    (_, state, history), (_, alone, expected) = mixed(devices), mixed(1)
    np.testing.assert_allclose(flat(state), flat(alone), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(flat(history), flat(expected), rtol=1e-4, atol=1e-5)


def test_another_seed_gives_another_result():
    trainer, state, _ = mixed(1)
    assert not np.allclose(train(trainer, jnp.array([0.3, -0.2]), seed=1)[0].meta, state.meta)


@pytest.mark.heavy
def test_problems_are_sharded_and_meta_is_replicated():
    state = mixed(None)[1]
    for leaf in jax.tree.leaves(state.estimator_states[0].problems):
        assert [len(shard.data) for shard in leaf.addressable_shards] == [2, 2, 2, 2]
    assert state.meta.is_fully_replicated and len(state.meta.devices()) == 4


@pytest.mark.heavy
def test_the_step_is_traced_once_even_across_a_round_trip_to_disk(tmp_path):
    trainer, state, _ = mixed(None)
    first = trainer.init(jnp.array([0.3, -0.2]), jr.key(0))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    loaded = trainer.shard(eqx.tree_deserialise_leaves(tmp_path / "state.eqx", first))
    TRACES.clear()
    trainer.step(first)
    assert eqx.tree_equal(trainer.step(loaded), trainer.step(state))
    assert not TRACES


@pytest.mark.heavy
def test_a_whole_run_has_one_trace_and_one_compilation(caplog):
    trainer = lopt.Trainer(make(lopt.PES, linear(), num_tasks=4), optax.adam(0.1))
    weakly_typed = linear_meta() | {"s0": jnp.asarray(1.0)}
    with jax.log_compiles():
        train(trainer, weakly_typed)
    assert caplog.text.count("Compiling jit(step)") == 1


@pytest.mark.heavy
def test_metrics_are_given_for_each_estimator_and_for_the_whole():
    history, names = mixed(1)[2], [kind.__name__ for kind in ALL]
    last = history[-1]
    losses, weights = (
        [last[f"{name}/{metric}"] for name in names] for metric in ["loss", "weight"]
    )
    assert weights == [8, 4, 4, 4, 6, 3]
    assert last["loss"] == pytest.approx(np.average(losses, weights=weights))
    assert last["episodes_ended"] == sum(last[f"{name}/episodes_ended"] for name in names)
    for name in names:
        assert last[f"{name}/best_loss"] == min(metrics[f"{name}/loss"] for metrics in history)
        assert (f"{name}/loss_difference" in last) == ("Backprop" not in name)


def test_a_step_on_several_devices_follows_the_exact_gradient():
    estimator = make(lopt.FullBackprop, linear(start=1.0), num_tasks=4)
    trainer = lopt.Trainer(estimator, optax.sgd(0.1), trainable={"s0": False, "w": True})
    state, (metrics,) = train(trainer, linear_meta(), 1)
    grad = exact_gradient(start=1.0) * [0, 1, 1]
    np.testing.assert_allclose(flat(state.meta), flat(linear_meta()) - 0.1 * grad, rtol=1e-5)
    assert metrics["0/grad_norm"] == pytest.approx(np.linalg.norm(grad), rel=1e-5)


@pytest.mark.slow
def test_vectorised_problems_give_the_result_of_problems_run_in_turn(monkeypatch):
    def with_blocks_of(size):
        monkeypatch.setattr(backend, "problems_at_once", lambda *_: size)
        # A class of its own, or the program compiled for the other size would be used again.
        unroll = type("Fresh", (Noisy,), {})(lopt.LogUniformSchedule(2, 6))
        estimators = [make(kind, unroll, num_tasks=4) for kind in [lopt.NRES, lopt.FullBackprop]]
        return flat(train(lopt.Trainer(estimators, optax.sgd(0.01), mesh(1)), jnp.ones(2) / 4))

    np.testing.assert_allclose(with_blocks_of(1), with_blocks_of(4), rtol=1e-4, atol=1e-5)


def test_an_accelerator_vectorises_every_problem(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert backend.problems_at_once(12, 2**20) == 1
    assert backend.problems_at_once(12, 2**14 // 5) == 4
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert backend.problems_at_once(12, 2**20) == 12


class Passing(lopt.AbstractTaskFamily):
    data: lopt.datasets.Dataset

    def sample(self, key):
        return lopt.tasks.SoftmaxRegression(self.data, batch_size=4)


@pytest.mark.heavy
def test_data_is_in_neither_the_state_nor_the_program():
    data = lopt.datasets.from_arrays(np.random.default_rng(0).random((50_000, 3)), [0, 1] * 25_000)
    unroll = lopt.InnerTraining(Passing(data), lopt.ConstantSchedule(3))
    trainer = lopt.Trainer(lopt.PES(unroll, num_tasks=4, window=2), optax.adam(0.1))
    state = trainer.init(lopt.LearnableSGD(0.1), jr.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 500
    assert len(eqx.filter_jit(lopt.Trainer.step).lower(trainer, state).as_text()) < data.x.size * 4


def test_a_trainer_needs_estimators():
    with pytest.raises(ValueError, match="`estimators` must be one or more"):
        lopt.Trainer([], optax.adam(0.1))


def test_the_gradient_that_is_handed_back_is_the_one_that_was_followed():
    estimator = lopt.FullBackprop(linear(start=1.0), num_tasks=1)
    trainable = {"s0": False, "w": True}
    trainer = lopt.Trainer(estimator, optax.sgd(0.01), mesh(1), trainable=trainable, l2=2.0)
    before = trainer.init(linear_meta(), jr.key(0))
    after, _, gradient = trainer.step_with_gradient(before)
    w = np.asarray(before.meta["w"])
    assert gradient["s0"] is None
    expected = exact_gradient(start=1.0)[1:] + 2 * w / np.linalg.norm(w)
    np.testing.assert_allclose(gradient["w"], expected, rtol=1e-5)
    np.testing.assert_allclose(after.meta["w"], w - 0.01 * expected, rtol=1e-5)
