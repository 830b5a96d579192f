"""`SoapController` against plain NumPy, and each of its settings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt._pretrained.retired import soap_rule as rule
from tests.optimizers.soap import plain_soap
from tests.optimizers.support import array, assert_close, draw, perturb_weights, replay

SHAPES, STEPS = {"bias": (6,), "embedding": (12, 4), "weight": (5, 7)}, 36
PARAMS = dict(zip(SHAPES, draw(SHAPES.values(), 0, scale=0.2), strict=True))


def recorded(shared=0.4):
    """Gradients that share a direction, and whose size leaps and falls. The table's are sparse."""
    sizes = np.exp(2 * np.sin(np.arange(STEPS) / 5)) * np.where(np.arange(STEPS) == 17, 50, 1)
    parts = zip(SHAPES, draw(SHAPES.values(), 1), draw(SHAPES.values(), 2, STEPS), strict=True)
    grads = {name: ((shared * np.asarray(a) + np.asarray(b)).T * sizes).T for name, a, b in parts}
    grads["embedding"] *= (np.arange(STEPS)[:, None] + np.arange(12))[..., None] % 3 == 0
    return jax.tree.map(array, grads)


def run(optimizer, grads=None, num_steps=STEPS):
    updates = replay(optimizer, PARAMS, grads or recorded(), num_steps=array(num_steps, np.int32))
    return jax.device_get(updates)


@pytest.mark.parametrize(("num_steps", "shared"), [(25, 0.4), (700, 3.0), (100_000, 0.4)])
@pytest.mark.parametrize(
    "make",
    [
        lopt.SoapController,
        lambda: lopt.pretrained("v2"),
        lambda: perturb_weights(lopt.SoapController(), 0.4),
    ],
    ids=["zero", "shipped", "random"],
)
def test_it_follows_the_plain_rule(make, num_steps, shared):
    weights, grads = np.float64(make().weights), recorded(shared)

    def plain(name):
        arguments = weights, np.float64(PARAMS[name]), np.float64(grads[name]), num_steps
        return np.stack([*plain_soap.controller(*arguments, is_table=name == "embedding")])

    assert_close(run(make(), grads, num_steps), {name: plain(name) for name in SHAPES}, 1e-3)


@pytest.mark.heavy
def test_a_large_matrix_follows_the_plain_rule_before_and_after_its_bases_settle(monkeypatch):
    monkeypatch.setattr(rule, "_LARGE_SIDE", 6)
    optimizer, (param,), (grads,) = (
        lopt.pretrained("v2"),
        draw([(6, 11)], 0),
        draw([(6, 11)], 1, 170),
    )
    grads = np.asarray(grads) * np.outer(np.geomspace(1, 5, 6), np.geomspace(1, 20, 11))
    plain = plain_soap.controller(
        np.float64(optimizer.weights), np.float64(param), grads, 500, is_large=True
    )
    ours = replay(optimizer, param, array(grads), num_steps=array(500, np.int32))
    assert_close(ours, np.stack([*plain]), 1e-3)


@eqx.filter_jit
def first_update(optimizer, params=PARAMS):
    return optimizer.update(params, optimizer.init(params, num_steps=1000), params)[0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("mask", "decayed"),
    [
        (None, {"embedding", "weight"}),
        (True, set(SHAPES)),
        ({"bias": True, "embedding": False, "weight": None}, {"bias"}),
        (lambda params: jax.tree.map(lambda x: len(x) == 5, params), {"weight"}),
    ],
)
def test_weight_decay_is_decoupled_and_follows_the_mask(mask, decayed):
    plain = first_update(lopt.SoapController())
    ours = first_update(lopt.SoapController(step_scale=3, weight_decay=0.5, mask=mask))
    for name, param in jax.device_get(PARAMS).items():
        rate = 0.028 * np.sqrt(plain_soap.rms(param) + 0.01) / 20
        assert_close(
            ours[name], 3 * (np.asarray(plain[name]) - 0.5 * rate * param * (name in decayed))
        )


@pytest.mark.slow
def test_a_model_of_booleans_is_a_mask_although_it_can_be_called():
    layer = eqx.nn.Conv1d(2, 3, 2, key=jr.key(0))
    plain, default, masked = (
        jax.device_get(first_update(lopt.SoapController(**settings), layer))
        for settings in (
            {},
            {"weight_decay": 1.0},
            {"weight_decay": 1.0, "mask": jax.tree.map(lambda x: x.ndim > 1, layer)},
        )
    )
    assert_close((default.bias, masked.weight), (plain.bias, default.weight))
    assert abs(masked.bias - plain.bias).min() > 1e-6


@pytest.mark.slow
def test_fine_tuning_takes_short_steps():
    def update(fine_tune):
        optimizer = lopt.SoapController(fine_tune=fine_tune)
        return eqx.filter_jit(optimizer.update)(
            layers, optimizer.init(layers, num_steps=9), layers
        )[0]

    layers = (
        eqx.nn.Conv2d(2, 3, 2, use_bias=False, key=jr.key(0)),
        eqx.nn.Linear(2, 3, key=jr.key(1)),
    )
    kernel, dense = update(False)
    expected = jax.tree.map(lambda x: 0.09 * x, kernel), jax.tree.map(lambda x: 0.03 * x, dense)
    assert_close(update(True), expected)


@jax.jit
def rates(steps_left, num_steps=None):
    """Each step's rate over 0.028 √1000, without its correction, from a constant gradient."""
    optimizer, param = lopt.to_optax(lopt.SoapController(), num_steps), jnp.full((), 0.99)

    def step(state, left):
        update, state = optimizer.update(-param, state, param, steps_left=left)
        return state, update / jnp.exp(optax.tree.get(state, "knobs")[0, 0])

    return jax.lax.scan(step, optimizer.init(param), steps_left)[1] / (0.028 * 1000**0.5)


def told(step, left, every_step=False):
    """What `steps_left` is at each of 1,500 steps."""
    since = np.arange(1500) - step
    return array(np.where(since >= 0 if every_step else since == 0, left - since, np.inf))


@pytest.mark.parametrize("every_step", [False, True])
def test_an_open_run_falls_as_a_root_and_then_cools_down_in_a_line(every_step):
    steps, found = np.arange(1500), np.asarray(rates(told(1000, 300, every_step)))
    np.testing.assert_allclose(found[20:500], (1000 - steps[20:500]) / 1000**1.5, rtol=1e-4)
    np.testing.assert_allclose(found[500:1000], 0.5 / np.sqrt(2 * steps[500:1000]), rtol=1e-4)
    line = np.maximum(1300 - steps[1000:], 1) / 300
    np.testing.assert_allclose(found[1000:], 0.5 / np.sqrt(2000) * line, rtol=1e-4)


@pytest.mark.parametrize("step", [0, 500])
def test_a_run_told_its_end_before_halfway_goes_on_as_if_it_had_known(step):
    known = rates(told(-1, 0), array(1200, np.int32))
    assert_close(rates(told(step, 1200 - step))[step:], known[step:], 1e-4)


@pytest.mark.parametrize(("step", "left"), [(0, 0), (0, -1), (40, 20)])
def test_an_early_end_does_not_raise_the_rate(step, left):
    assert np.all(rates(told(step, left))[step:] <= 1.001 * 1000**-0.5)


def test_a_run_of_known_length_can_be_ended_early():
    known, cut = (np.asarray(rates(x, array(1200, np.int32))) for x in (told(-1, 0), told(900, 50)))
    np.testing.assert_allclose(cut[:901], known[:901], rtol=1e-5)
    np.testing.assert_allclose(cut[900:950], known[900] * np.arange(50, 0, -1) / 50, rtol=1e-4)


@pytest.mark.parametrize("steps_left", [-1, 2.5, "3", np.ones(2)])
def test_a_bad_number_of_steps_left_is_named(steps_left):
    optimizer = lopt.SoapController()
    with pytest.raises(ValueError, match="`steps_left` must be"):
        optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS, steps_left=steps_left)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"axes": {"*wieght*": "rc"}},
            r"(?s)'\*wieght\*', which is no leaf.*\['weight'\] \(5, 7\)",
        ),
        ({"axes": {"*weight*": "src"}}, r"(?s)3 letters.*has 2 axes.*\['bias'\] \(6,\)"),
        ({"axes": {"*weight*": "rx"}}, "the letters 's'"),
        ({"axes": "rc"}, "must be a dictionary"),
        ({"fine_tune": "no"}, "`fine_tune` must be True or False"),
        ({"weight_decay": 0.1, "mask": {"bias": True}}, "`mask` must be a pytree"),
    ],
)
def test_a_bad_setting_is_explained(settings, message):
    with pytest.raises(ValueError, match=message):
        first_update(lopt.pretrained("v2", **settings))


def test_the_summary_gives_each_reading_and_the_true_size_of_the_state():
    params = PARAMS | {"experts": jax.ShapeDtypeStruct((3, 2000, 8), jnp.float32)}
    optimizer = lopt.pretrained("v2", axes={"*experts*": "src"})
    *lines, total = (" ".join(line.split()) for line in optimizer.summary(params).splitlines())
    assert lines[1:] == [
        "['bias'] (6,) r 1 vector of 6 27 named bias",
        "['embedding'] (12, 4) rc 1 table of 12 by 4, columns rotated 107 named embedding",
        "['experts'] (3, 2000, 8) src 3 matrices of 2000 by 8, columns rotated 54,429 "
        "axes['*experts*']",
        "['weight'] (5, 7) rc 1 matrix of 5 by 7, both sides rotated 198 its shape",
    ]
    size = sum(x.size for x in jax.tree.leaves(jax.eval_shape(optimizer.init, params).stacks))
    assert total.startswith(f"48,089 parameters. The state has {size:,} numbers")


@pytest.mark.parametrize(("width", "depth"), [(256, 12), (384, 6), (768, 12)])
def test_a_large_transformers_state_is_at_most_four_numbers_a_parameter(width, depth):
    task = lopt.tasks.GPT(lopt.datasets.load("python-docs"), width=width, depth=depth)
    model = eqx.filter_eval_shape(task.init, jr.key(0))
    state = eqx.filter_eval_shape(lopt.pretrained("v2").init, model)
    kept, parameters = (
        sum(getattr(x, "size", 0) for x in jax.tree.leaves(x)) for x in (state, model)
    )
    assert kept < 4 * parameters
