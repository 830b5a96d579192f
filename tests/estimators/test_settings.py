import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lopt
from tests.estimators.support import ALL, EVOLVING, FULL, WINDOWED, linear, linear_meta, make, over


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((kind, "num_tasks", 0) for kind in ALL),
        *((kind, "window", 0) for kind in WINDOWED),
        *((kind, "sigma", value) for kind in EVOLVING for value in [0.0, -1.0, np.nan]),
        *((kind, "divergence_loss", np.inf) for kind in EVOLVING),
    ],
)
def test_senseless_settings_are_refused_by_name(kind, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        make(kind, linear(), **({"num_tasks": 2} | {name: value}))


@over(FULL)
def test_full_estimators_refuse_an_endless_schedule(kind):
    with pytest.raises(ValueError, match="`schedule` of `unroll` cannot be endless"):
        make(kind, linear(schedule=lopt.EndlessSchedule()), num_tasks=2)


def test_a_meta_with_nothing_to_train_is_refused():
    estimator = make(lopt.PES, linear(), num_tasks=2)
    with pytest.raises(ValueError, match="nothing to train"):
        estimator.init({"s0": 1.0, "w": jnp.arange(2)}, jr.key(0))
    with pytest.raises(ValueError, match="nothing to train"):
        estimator.init(linear_meta(), jr.key(0), trainable=False)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda state: state, "must return"),
        (lambda state: (state, state), "scalar as its loss"),
        (lambda state: (state[:1], state[0]), r"float32\[2\] to float32\[1\]"),
        (lambda state: ((state, state), state[0]), "structure of its state"),
        (lambda state: (state, state[0], {"loss": state[0]}), "cannot report 'loss'"),
    ],
)
def test_a_faulty_step_is_told_what_is_wrong(result, message):
    class Faulty(lopt.AbstractUnroll):
        schedule: lopt.AbstractTruncationSchedule

        def init(self, meta, problem, length, key):
            return meta

        def step(self, meta, problem, state, key):
            return result(state)

    estimator, meta = make(lopt.PES, Faulty(lopt.ConstantSchedule(2)), num_tasks=1), jnp.ones(2)
    with pytest.raises(ValueError, match=message):
        estimator.estimate(meta, estimator.init(meta, jr.key(0)), 0, jr.key(0))


values = st.floats(-100, 100) | st.just(np.nan)


@pytest.mark.heavy
@given(st.lists(st.tuples(values, st.integers(0, 9)), min_size=1, max_size=3))
def test_combine_is_the_weighted_mean_of_the_finite_estimates(parts):
    combined = lopt.Estimate.combine(
        [
            lopt.Estimate(jnp.float32(x), jnp.float32(x), weight, {"diverged": jnp.int32(1)})
            for x, weight in parts
        ]
    )
    counted = [(x, weight) for x, weight in parts if np.isfinite(x)]
    total = sum(weight for _, weight in counted)
    mean = sum(x * weight for x, weight in counted) / total if total else 0
    assert combined.weight == total and combined.metrics["diverged"] == len(parts)
    assert combined.grad == pytest.approx(mean, abs=1e-4)
    assert combined.loss == pytest.approx(mean if total else np.nan, abs=1e-4, nan_ok=True)
