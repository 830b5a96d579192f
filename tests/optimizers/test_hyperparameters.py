"""`Hyperparameters` takes the steps of the optax optimizer that it wraps."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import lopt
from tests.evaluation.toys import Bowl
from tests.optimizers.support import assert_close

pytestmark = pytest.mark.usefixtures("standard_promotion")
PARAMS = {"a": jnp.array([1.0, -2.0]), "b": jnp.array([[0.5, 3.0]])}


def train(optimizer, params=PARAMS):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=9)[0][0]


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (optax.adamw, {"learning_rate": 0.1, "b1": 0.5, "weight_decay": 1, "nesterov": True}),
        (optax.sgd, {"learning_rate": 0.1, "momentum": 0.8}),
        (optax.contrib.prodigy, {"betas": (0.5, 0.9), "estim_lr0": 0.01}),
        (optax.contrib.schedule_free_adamw, {"learning_rate": 0.1, "warmup_steps": 3}),
    ],
)
def test_it_takes_optaxs_steps_and_gives_its_arguments_back(make, arguments, tmp_path):
    meta = lopt.Hyperparameters(make, **arguments)
    assert_close(train(lopt.to_optax(meta)), train(make(**arguments)), 1e-4)
    assert_close(meta.values(), arguments, 1e-5)
    lopt.save(tmp_path / "saved", meta)
    assert eqx.tree_equal(lopt.load(tmp_path / "saved.eqx"), meta)
    assert pickle.loads(pickle.dumps(meta)).values() == meta.values()


def test_knots_make_a_schedule_over_the_run():
    meta = lopt.Hyperparameters(optax.adam, learning_rate=0.1, knots={"learning_rate": 3})
    meta = eqx.tree_at(lambda x: x.weights["learning_rate"], meta, jnp.log(np.r_[0.1, 0.3, 0.02]))
    pieces = [optax.linear_schedule(0.1, 0.3, 4), optax.linear_schedule(0.3, 0.02, 4)]
    expected = train(optax.adam(optax.join_schedules(pieces, [4])))
    assert_close(train(lopt.to_optax(meta, 9)), expected, 1e-4)
    assert_close(train(optax.adam(**meta.values(9))), expected, 1e-4)
    assert meta.values()["learning_rate"].knots == pytest.approx((0.1, 0.3, 0.02))
    with pytest.raises(ValueError, match=r"values\(num_steps="):
        train(optax.adam(**meta.values()))


def test_each_tensor_can_have_its_own_value():
    meta = lopt.Hyperparameters(
        optax.sgd, learning_rate=0.1, momentum=0.5, per_tensor={"learning_rate": PARAMS}
    )
    meta = eqx.tree_at(lambda x: x.weights["learning_rate"]["['b']"], meta, jnp.log(np.r_[0.3]))
    by_pattern = lopt.Hyperparameters(optax.sgd, learning_rate={"*": 0.1, "*b*": 0.3}, momentum=0.5)
    expected = {k: train(optax.sgd(x, 0.5), PARAMS[k]) for k, x in {"a": 0.1, "b": 0.3}.items()}
    for optimizer in meta, by_pattern:
        assert_close(train(lopt.to_optax(optimizer)), expected, 1e-5)
    with pytest.raises(ValueError, match=r"no value for \['a'\]"):
        lopt.Hyperparameters(optax.sgd, learning_rate={"['b']": 0.1}).init(PARAMS)


@pytest.mark.heavy
@given(st.floats(width=32, allow_nan=False))
def test_no_weight_takes_a_value_out_of_its_range(weight):
    meta = lopt.Hyperparameters(
        optax.adam, learning_rate=0.1, b2=0.9, b1=0.5, ranges={"b1": (0, 0.6)}
    )
    values = jax.tree.map(lambda x: jnp.full_like(x, weight), meta).values()
    assert 0 < values["learning_rate"] < np.inf and 0 < values["b2"] < 1 and 0 < values["b1"] < 0.6


@pytest.mark.heavy
def test_meta_training_finds_the_best_rate():
    unroll = lopt.InnerTraining(Bowl(splits=("train",)), lopt.ConstantSchedule(2))
    trainer = lopt.Trainer(lopt.FullBackprop(unroll, num_tasks=1, meta_loss="final"))
    meta = lopt.Hyperparameters(optax.sgd, learning_rate=0.05)
    learned = lopt.run(trainer, meta, steps=200, progress=False).meta
    assert learned.values()["learning_rate"] == pytest.approx(0.5, rel=0.01)


@pytest.mark.heavy
def test_it_trains_an_equinox_model_tensor_by_tensor():
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=(4,), batch_size=8)
    meta = lopt.Hyperparameters(
        optax.adam, learning_rate=0.01, per_tensor={"learning_rate": task.init(jr.key(0))}
    )
    assert list(meta.values()["learning_rate"])[:2] == ["layers[0].bias", "layers[0].weight"]
    runs = {"num_steps": 3, "num_seeds": 1, "key": jr.key(0)}
    found, expected = (lopt.evaluate(x, task, **runs).loss for x in (meta, optax.adam(0.01)))
    assert_close(found, expected, 1e-5)


def test_batch_statistics_get_no_value():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    meta = lopt.Hyperparameters(optax.sgd, learning_rate=0.1, per_tensor={"learning_rate": model})
    assert [path.split(".")[0] for path in meta.values()["learning_rate"]] == ["bias", "scale"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": 0.1}, "`lr` is no argument of adamw. Choose from: learning_rate, b1"),
        ({"b1": 0.9}, "adamw needs `learning_rate`"),
        ({"learning_rate": 0.1, "weight_decay": 0.0}, "strictly between 0 and inf"),
        ({"learning_rate": 0.1, "b1": 1.5}, "strictly between 0 and 1"),
        ({"learning_rate": 0.1, "knots": {"b1": 3}}, "`knots` names 'b1', which is not learned"),
        ({"fixed": {"learning_rate": 0.1}}, "at least one number"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        lopt.Hyperparameters(optax.adamw, **arguments)
