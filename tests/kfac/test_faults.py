"""Bad numbers leave the state finite, and bad calls say what to change."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lopt
from tests.kfac.curvature.helpers import assert_close, flat, kfac, total_loss, train

ADAPTIVE = {"rate": "adaptive", "momentum": "adaptive", "adapt_damping": True, "min_damping": 0}


def predict(p, batch, key):
    return lopt.Categorical(jnp.tanh(batch[0] @ p[0] * p[1][None]) @ p[2], batch[1])


def params_and_batches(steps):
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape).astype(np.float32) for shape in [(4, 5), (5,), (5, 3)]]
    x = np.tile(rng.normal(size=(64, 4)).astype(np.float32), (steps, 1, 1))
    return params, (x, x[..., :3].argmax(-1).astype(np.int32))


@pytest.mark.parametrize(
    "settings", [{"norm_constraint": 1e-2}, ADAPTIVE], ids=["fixed", "adaptive"]
)
@pytest.mark.parametrize("fault", ["none", "rank one", "zero", "nan", "inf", "huge", "late nan"])
@pytest.mark.parametrize("damping", [1e-12, 0.1])
def test_training_stays_finite_through_faulty_batches(settings, fault, damping):
    optimizer = kfac(damping=jnp.float32(damping), inverse_period=1, curvature_ema=0.5, **settings)
    params, (x, y) = params_and_batches(60)
    if fault == "rank one":
        x[:5], y[:5] = x[0, 0], y[0, 0]
    elif fault == "zero":
        x[:5] = 0
    elif fault != "none":
        steps = slice(10, 15) if fault == "late nan" else slice(5)
        x[steps, 0, 0] = {"inf": np.inf, "huge": 1e30}.get(fault, np.nan)
    trained, state, stats = train(optimizer, params, predict, (x, y))
    assert np.isfinite(flat((trained, state, stats))).all()
    before, after = (
        jax.jit(total_loss, static_argnums=1)(p, predict, (x[-1], y[-1])) for p in (params, trained)
    )
    not_finite = 5 if fault in ("nan", "late nan", "inf") else 0
    # With no damping, the loss may contradict some steps too.
    assert state.stats.skipped == not_finite or (damping < 0.1 and state.stats.skipped > not_finite)
    # Undamped steps on this loss, whose curvature vanishes, are finite but need not descend.
    assert after < before / 2 or damping == 1e-12


def test_almost_no_damping_solves_least_squares_with_a_singular_factor():
    def predict(w, batch, key):
        return lopt.Normal(batch[0] @ w, batch[1])

    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(64, 2)), 2).astype(np.float32)
    y = rng.normal(size=(64, 3)).astype(np.float32)
    optimizer = kfac(rate=0.5, momentum=0.0, damping=1e-12, mode="fisher_exact")
    batches = np.tile(x, (20, 1, 1)), np.tile(y, (20, 1, 1))
    w, _, _ = train(optimizer, np.zeros((4, 3), np.float32), predict, batches)
    np.testing.assert_allclose(x @ np.asarray(w), x @ np.linalg.lstsq(x, y)[0], atol=1e-3)


@pytest.mark.heavy
def test_a_batch_with_a_nan_is_as_if_it_had_not_come():
    optimizer = kfac(inverse_period=1, mode="fisher_exact")
    params, (x, y) = params_and_batches(4)
    x[1, 0, 0] = np.nan
    early = train(optimizer, params, predict, (x, y))
    x[[1, 3]] = x[[3, 1]]
    late = train(optimizer, params, predict, (x, y))
    assert_close((early[0], early[1].average), (late[0], late[1].average), 1e-6)
    assert not np.allclose(flat(early[0]), flat(params))


@pytest.mark.heavy
def test_narrow_parameters_keep_their_dtype_and_get_float32_factors():
    params, (x, y) = params_and_batches(30)
    params, x = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, x))
    trained, state, _ = train(kfac(rate="adaptive", adapt_damping=True), params, predict, (x, y))
    assert {p.dtype.name for p in trained} == {"bfloat16"}
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32", "int32"}
    assert jax.jit(total_loss, static_argnums=1)(trained, predict, (x[0], y[0])) < 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": "adaptive", "norm_constraint": 1.0}, "would undo `norm_constraint`"),
        ({"adapt_damping": True, "damping": lambda t: 1.0}, "must be a number to start from"),
        ({"adapt_damping": True, "damping": None}, "must be a number to start from"),
        ({"adapt_damping": True, "max_damping": 0.01}, "must start between"),
        ({"min_damping": 2.0, "max_damping": 1.0}, "`max_damping` must be at least"),
        ({"damping": "adaptive"}, "`adapt_damping=True`"),
        ({"damping": 0}, "`damping` must be a finite number, above zero"),
        ({"rate": "auto"}, 'a schedule or "adaptive"'),
        ({"rate": -1.0}, "`rate` must be a finite number"),
        ({"momentum": 1.0}, "`momentum` must be below 1"),
        ({"mode": "fisher_exakt"}, "Did you mean 'fisher_exact'"),
        ({"curvature_ema": 1.5}, "`curvature_ema` must be from 0 to 1"),
        ({"inverse_period": 0}, "`inverse_period` must be a whole number"),
        ({"burn_in": -1}, "`burn_in` must be a whole number"),
        ({"l2": -1.0}, "`l2` must be a finite number"),
    ],
)
def test_bad_settings_are_refused_at_construction(settings, message):
    with pytest.raises(ValueError, match=message):
        kfac(**settings)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"predict": None}, "KFAC needs `predict`"),
        ({}, {"predict": lambda p, b, k: b[0] @ p[0]}, "it returned an array. Wrap"),
        ({}, {"predict": lambda p, b, k: predict(p, b, k).loss()}, r"do not call `.loss\(\)`"),
        ({}, {"predict": lambda p, b, k: None}, "it returned NoneType"),
        ({}, {"predict": lambda p, b, k: predict(p, (b[0], b[1][:, None]), k)}, r"shape \(64,\)"),
        ({}, {"rate": 0.1}, "given both to `KFAC` and to `update`"),
        ({"damping": None}, {}, "KFAC needs `damping`"),
        ({"rate": None}, {"rate": "adaptive"}, "must be a number when given to `update`"),
        ({"rate": None}, {"rate": np.ones(2)}, "one number at each step"),
        ({}, {"norm_constraint": -1.0}, "`norm_constraint` must be a finite number, above zero"),
        ({}, {"batch_size": 0}, "`batch_size` must be a whole number"),
        ({}, {"grads": [None, None, None]}, "To freeze some"),
        (
            {},
            {"grads": [1j * p for p in params_and_batches(1)[0]]},
            "is real, but its gradient is complex",
        ),
        ({"blocks": "generic"}, {}, "made for other layers"),
        ({"axis_name": "devices"}, {}, "`axis_name` is 'devices', but"),
        ({}, {"params": [1, 2]}, "nothing to train"),
        ({}, {"params": np.ones(2, np.complex64)}, "real and imaginary parts"),
    ],
)
def test_a_bad_call_of_update_says_what_to_change(settings, changes, message):
    params, (x, y) = params_and_batches(1)
    extra = {"predict": predict, "batch": (x[0], y[0])}
    call = {"grads": params, "state": kfac().init(params, **extra), "params": params} | extra
    with pytest.raises(ValueError, match=message):
        kfac(**settings).update(**(call | changes))


def test_a_model_filtered_to_its_arrays_gets_advice_to_pass_the_whole():
    def call(model, batch, key):
        return lopt.Normal(jax.vmap(model)(batch))

    arrays = eqx.filter(eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0)), eqx.is_array)
    with pytest.raises(TypeError, match="pass the whole model"):
        kfac().init(arrays, predict=call, batch=np.ones((3, 2), np.float32))


def test_init_without_a_batch_asks_for_one():
    with pytest.raises(ValueError, match="KFAC needs `batch`"):
        kfac().init(params_and_batches(1)[0], predict=predict)
