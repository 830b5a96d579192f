"""The recurrent optimizers, against NumPy or against what they reduce to."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from scipy.special import expit as sigmoid

import lopt
from tests.optimizers.support import array, assert_close, default, draw, perturb_weights, replay

# The first and last tensors share a stack, so rows and tensors are in different orders.
SHAPES = [(2, 3), (4,), (2, 3)]
PARAMS, GRADS, LOSSES = draw(SHAPES, 0), draw(SHAPES, 1, 5), array([9, 4, -1, 2, 0.5])


def run(optimizer, params=PARAMS, grads=GRADS, losses=LOSSES, num_steps=5):
    return jax.device_get(replay(optimizer, params, grads, losses, array(num_steps, np.int32)))


def differs(first, second):
    return np.max(np.abs(first - second)) > 1e-4 * np.max(np.abs(first))


def test_rate_controller_is_sgd_at_the_rate_of_its_lstm():
    optimizer = perturb_weights(default(lopt.RateController), 0.1)
    lstm = jax.device_get(optimizer.lstm)
    (hidden, cell), rates = lstm.initial, []
    assert len(hidden) == 128
    for loss in np.asarray(LOSSES):
        gates = lstm.cell.weight_ih[:, 0] * np.arcsinh(loss) + lstm.cell.weight_hh @ hidden
        enter, keep, candidate, leave = np.split(gates + lstm.cell.bias, 4)
        cell = sigmoid(keep) * cell + sigmoid(enter) * np.tanh(candidate)
        hidden = sigmoid(leave) * np.tanh(cell)
        rates.append(0.01 * np.exp(lstm.readout.weight[0] @ hidden + lstm.readout.bias[0]))
    assert_close(run(optimizer), [-np.einsum("t,t...->t...", rates, grad) for grad in GRADS])


def test_rate_controller_reports_the_rate_it_used():
    optimizer = perturb_weights(default(lopt.RateController))

    @jax.jit
    def step(one):
        update, state = optimizer.update(one, optimizer.init(one), one, loss=3.0)
        return -update, optimizer.metrics(state)["rate"]

    assert_close(*step(array(1)))


def test_coordinate_rnn_is_one_gru_for_each_parameter():
    optimizer = perturb_weights(default(lopt.CoordinateRNN), 0.3)
    gru, readout = jax.device_get((optimizer.cell, optimizer.readout))

    def updates(grads):
        hidden = np.zeros(len(readout))
        for g in grads:
            outer = np.split(gru.weight_ih @ [np.log1p(abs(g)), np.sign(g)] + gru.bias, 3)
            inner = np.split(gru.weight_hh @ hidden, 3)
            reset, keep = sigmoid(outer[0] + inner[0]), sigmoid(outer[1] + inner[1])
            candidate = np.tanh(outer[2] + reset * (inner[2] + gru.bias_n))
            hidden = keep * hidden + (1 - keep) * candidate
            yield 0.1 * readout @ hidden

    expected = [np.apply_along_axis(lambda g: list(updates(g)), 0, grad) for grad in GRADS]
    assert_close(run(optimizer), expected)


def test_coordinate_rnn_starts_by_doing_nothing():
    assert not any(np.any(update) for update in run(default(lopt.CoordinateRNN)))


def test_adam_controller_starts_close_to_adam():
    assert_close(run(default(lopt.AdamController)), run(lopt.FromOptax(optax.adam(1e-3))), 0.01)


def test_adam_controllers_outputs_are_offsets_from_its_base():
    optimizer = eqx.tree_at(
        lambda o: (o.lstm.readout.weight, o.lstm.readout.bias),
        default(lopt.AdamController),
        (array(np.zeros((4, 32))), array(np.log([5, 1 / 9, 4 / 999, 1e7]))),
    )
    assert_close(run(optimizer), run(lopt.FromOptax(optax.adam(5e-3, 0.5, 0.8, 0.1))))


@pytest.mark.parametrize("cls", [lopt.AdamController, lopt.HierarchicalOptimizer])
def test_the_order_of_the_tensors_does_not_matter(cls):
    optimizer = perturb_weights(default(cls), 0.3)
    assert_close(run(optimizer, PARAMS[::-1], GRADS[::-1])[::-1], run(optimizer), 1e-4)


@pytest.mark.parametrize("cls", [lopt.AdamController, lopt.HierarchicalOptimizer])
def test_only_the_hierarchical_optimizer_lets_one_tensor_see_another(cls):
    optimizer = perturb_weights(default(cls), 0.3)
    before = run(optimizer)
    after = run(optimizer, [PARAMS[0], array(100 * np.asarray(PARAMS[1])), PARAMS[2]])
    pooled = cls is lopt.HierarchicalOptimizer
    assert [differs(*pair) for pair in zip(before, after, strict=True)] == [pooled, True, pooled]


@pytest.mark.parametrize(
    "cls", [lopt.RateController, lopt.AdamController, lopt.HierarchicalOptimizer]
)
def test_a_loss_is_remembered_unless_it_is_not_finite(cls):
    optimizer = perturb_weights(default(cls), 0.1)
    before = run(optimizer)[0]
    after = run(optimizer, losses=array([9, 4, 20, 2, 0.5]))[0]
    assert [differs(*pair) for pair in zip(before, after, strict=True)] == [0, 0, 1, 1, 1]
    assert np.isfinite(run(optimizer, losses=array([np.nan, 4, np.inf, 2, 0.5]))[0]).all()


def test_the_hierarchical_optimizer_plans_for_the_length_of_the_run():
    optimizer = perturb_weights(default(lopt.HierarchicalOptimizer), 0.3)
    assert differs(run(optimizer)[0], run(optimizer, num_steps=500)[0])
