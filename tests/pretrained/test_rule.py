"""`AutoSoap` against plain NumPy, and each of its settings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from lopt._pretrained import constants
from tests.optimizers.support import array, assert_close, draw, perturb_weights, replay
from tests.pretrained import plain_rule
from tests.pretrained.plain_rule import Tensor

SHAPES, STEPS = {"bias": (6,), "embedding": (12, 4), "weight": (8, 24)}, 36
BLOCKS = {"bias": None, "embedding": (1, 4), "weight": (8, 12)}
PARAMS = dict(zip(SHAPES, draw(SHAPES.values(), 0, scale=0.2), strict=True))


def recorded(shared=0.4):
    """Gradients that share a direction, and whose size leaps and falls. The table's are sparse."""
    sizes = np.exp(2 * np.sin(np.arange(STEPS) / 5))
    sizes[[0, 17]] *= 50
    parts = zip(SHAPES, draw(SHAPES.values(), 1), draw(SHAPES.values(), 2, STEPS), strict=True)
    grads = {name: ((shared * np.asarray(a) + np.asarray(b)).T * sizes).T for name, a, b in parts}
    grads["embedding"] *= (np.arange(STEPS)[:, None] + np.arange(12))[..., None] % 3 == 0
    grads["weight"] *= np.outer(np.geomspace(1, 5, 8), np.geomspace(1, 20, 24))
    return jax.tree.map(array, grads)


def plain_updates(optimizer, tensors, grads, num_steps):
    steps = plain_rule.follow(
        np.float64(optimizer.weights), tensors, jax.device_get(grads), num_steps
    )
    return jax.tree.map(lambda *updates: np.stack(updates), *steps)


@pytest.mark.heavy
@pytest.mark.parametrize("fine_tune", [None, True])
@pytest.mark.parametrize(("num_steps", "shared"), [(STEPS, 0.4), (700, 3.0), (100_000, 0.4)])
def test_it_follows_the_plain_rule(num_steps, shared, fine_tune):
    blank, grads = lopt.AutoSoap(fine_tune=fine_tune), recorded(shared)
    for optimizer in blank, lopt.pretrained(fine_tune=fine_tune), perturb_weights(blank, 0.2):
        tensors = {
            name: Tensor(x, BLOCKS[name], name == "embedding", float(bool(fine_tune)))
            for name, x in PARAMS.items()
        }
        ours = replay(optimizer, PARAMS, grads, num_steps=array(num_steps, np.int32))
        assert_close(ours, plain_updates(optimizer, tensors, grads, num_steps), 2e-3)


@pytest.mark.heavy
def test_a_large_matrix_follows_the_plain_rule_before_and_after_its_bases_settle(monkeypatch):
    monkeypatch.setattr(constants, "LARGE_SIDE", 6)
    optimizer, [param], [grads] = lopt.pretrained(), draw([(6, 12)], 0), draw([(6, 12)], 1, 170)
    grads = {
        "w": array(np.asarray(grads) * np.outer(np.geomspace(1, 5, 6), np.geomspace(1, 20, 12)))
    }
    plain = plain_updates(optimizer, {"w": Tensor(param, (6, 12), is_large=True)}, grads, 500)
    assert_close(replay(optimizer, {"w": param}, grads, None, array(500, np.int32)), plain, 2e-3)


@pytest.mark.heavy
def test_a_stack_that_is_updated_in_parts_moves_as_it_would_whole(monkeypatch):
    shapes, optimizer = [(2, 6, 8)] * 3, lopt.pretrained(axes={"*": "src"}, weight_decay=0.1)
    params, grads = draw(shapes, 0), [np.array(x) for x in draw(shapes, 1, 16)]
    grads[0][6, 1], grads[2][:, 0] = np.nan, 100 * grads[2][:, 0]

    def updates(largest):
        monkeypatch.setattr("lopt._pretrained.constants.LARGEST_STACK", largest)

        def step(state, grads):
            return optimizer.update(grads, state, params)[::-1]

        return jax.lax.scan(step, optimizer.init(params), list(map(array, grads)))[1]

    assert_close(updates(200), updates(300), 1e-4)


@eqx.filter_jit
def first_step(optimizer, params=PARAMS):
    """The updates, and each tensor's rate."""
    updates, state = optimizer.update(params, optimizer.init(params, num_steps=1000), params)
    return updates, [x.rate for x in optimizer.state_by_path(state, params).values()]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("mask", "decayed"),
    [
        (None, {"embedding", "weight"}),
        ({"bias": True, "embedding": False, "weight": None}, {"bias"}),
        (lambda params: jax.tree.map(lambda x: x.shape[-1] == 24, params), {"weight"}),
    ],
)
def test_weight_decay_is_decoupled_and_follows_the_mask(mask, decayed):
    plain, rates = jax.device_get(first_step(lopt.AutoSoap()))
    ours, _ = first_step(lopt.AutoSoap(step_scale=3, weight_decay=0.5, mask=mask))
    for (name, param), rate in zip(jax.device_get(PARAMS).items(), rates, strict=True):
        assert_close(ours[name], 3 * (plain[name] - 0.5 * rate * param * (name in decayed)))


@pytest.mark.slow
def test_a_model_of_booleans_is_a_mask_although_it_can_be_called():
    layer = eqx.nn.Conv1d(2, 3, 2, key=jr.key(0))
    masks = None, jax.tree.map(lambda x: x.ndim > 1, layer)
    default, masked = (first_step(lopt.AutoSoap(weight_decay=1.0, mask=x), layer)[0] for x in masks)
    assert_close(masked.weight, default.weight)
    assert abs(masked.bias - default.bias).min() > 1e-6


@pytest.mark.heavy
def test_the_rate_falls_as_the_root_of_the_width_whatever_the_scale_of_the_weights():
    def rate(width, scale):
        [weight] = draw([(width, width)], 0, scale=scale / np.sqrt(width))
        return float(first_step(lopt.AutoSoap(max_side=1), [weight])[1][0][0])

    assert rate(16, 1) / rate(1024, 1) == pytest.approx(8, rel=0.05)
    assert rate(16, 1e-4) / rate(16, 1e-2) == pytest.approx(1e-2, rel=1e-3)
    assert rate(16, 1e4) / rate(16, 1e2) == pytest.approx(1e2, rel=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("rank", [1, 4, 400])
def test_a_wide_new_layers_step_is_shortened_if_its_rank_is_low(rank):
    """Unrotated, the first step is the gradient's signs."""
    left, right, weight = draw([(400, rank), (rank, 600), (400, 600)], 0, scale=0.04)
    grads, params = {"weight": left @ right}, {"weight": weight}

    def size_over_rate(fine_tune):
        optimizer = lopt.AutoSoap(max_side=1, fine_tune=fine_tune)
        updates, state = eqx.filter_jit(optimizer.update)(grads, optimizer.init(params), params)
        return np.median(abs(updates["weight"])) / optimizer.metrics(state)["rate"]

    squares = np.linalg.svdvals(np.sign(grads["weight"])) ** 2
    concentration = np.sqrt(400 * 600) * np.sum(squares**2) / np.sum(squares) ** 2
    assert size_over_rate(False) == pytest.approx(min(1, np.sqrt(10 / concentration)), rel=0.05)
    assert size_over_rate(True) == pytest.approx(1, rel=0.01)


@pytest.mark.heavy
def test_a_trained_layers_rate_falls_with_its_fan_and_less_so_if_it_is_a_kernel():
    def caution(shape):
        optimizers = (lopt.AutoSoap(fine_tune=x, max_side=1) for x in (True, False))
        trained, new = (first_step(x, {"weight": draw([shape], 0)[0]})[1][0][0] for x in optimizers)
        return float(trained / new)

    assert caution((576, 576)) == pytest.approx(15 / 576, rel=1e-4)
    assert caution((576, 64, 3, 3)) == pytest.approx(60 / 576, rel=1e-4)


@pytest.mark.heavy
def test_structural_zeros_stay_zero():
    is_free = {"embedding": np.arange(12)[:, None] != 7, "weight": np.tri(8, 24, 10, dtype=bool)}
    params, grads = (
        {name: array(np.asarray(tree[name]) * free) for name, free in is_free.items()}
        for tree in (PARAMS, recorded())
    )
    updates = jax.device_get(replay(lopt.pretrained(weight_decay=0.1), params, grads, None, STEPS))
    for name, free in is_free.items():
        assert np.all(updates[name].any(0) == free)


@pytest.mark.heavy
def test_it_reports_its_rates_and_the_steps_that_it_skipped():
    optimizer, params = lopt.pretrained(), {"a": jnp.full(3, 0.1), "b": jnp.full(9, 5.0)}
    state, update = optimizer.init(params, num_steps=100), eqx.filter_jit(optimizer.update)
    for grad in np.nan, np.inf, 0.0, 1.0:
        updates, state = update({"a": jnp.full(3, grad), "b": jnp.full(9, 2.0)}, state, params)
    # A gradient that never changes is whitened to ones, so each update is minus its rate.
    rates = [-float(updates[name][0]) for name in "ab"]
    expected = {"least_rate": rates[0], "greatest_rate": rates[1], "skipped_steps": 2, "trained": 0}
    expected["rate"] = rates[0] ** 0.25 * rates[1] ** 0.75
    assert jax.device_get(optimizer.metrics(state)) == pytest.approx(expected, rel=1e-4)
    assert [x.num_used for x in optimizer.state_by_path(state, params).values()] == [1, 4]


@pytest.mark.heavy
def test_the_bases_are_refreshed_as_often_as_was_asked():
    optimizer, params = lopt.AutoSoap(refresh_every=9), {"weight": PARAMS["weight"]}

    def step(state, grad):
        state = optimizer.update({"weight": grad}, state, params)[1]
        return state, state.records["weight"].ravel()[42:106]  # This is in the rows' basis.

    bases = jax.lax.scan(step, optimizer.init(params), recorded()["weight"])[1]
    assert list(np.flatnonzero(np.diff(bases, axis=0).any(1)) + 2) == [2, 3, 4, 9, 18, 27, 36]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"axes": {"*wieght*": "rc"}}, r"'\*wieght\*', which is no leaf"),
        ({"fine_tune": "no"}, "`fine_tune` must be True, False or None"),
        ({"weight_decay": 0.1, "mask": {"bias": True}}, "`mask` must be a pytree"),
        ({"max_side": 0}, "`max_side` must be"),
        ({"refresh_every": 0.5}, "`refresh_every` must be"),
    ],
)
def test_a_bad_setting_is_explained(settings, message):
    with pytest.raises(ValueError, match=message):
        eqx.filter_eval_shape(first_step, lopt.pretrained(**settings))


@pytest.mark.parametrize("steps_left", [-1, 2.5, "3", np.ones(2)])
def test_a_bad_number_of_steps_left_is_named(steps_left):
    optimizer = lopt.AutoSoap()
    with pytest.raises(ValueError, match="`steps_left` must be"):
        optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS, steps_left=steps_left)
