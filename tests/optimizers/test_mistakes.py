"""Each mistake in using an optimizer is named."""

import jax
import numpy as np
import optax
import pytest

import lopt
from tests.optimizers.support import build, default, draw

PARAMS = draw([(3,)], 0)
READ_THE_LOSS = [lopt.RateController, lopt.AdamController, lopt.HierarchicalOptimizer]


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (lopt.LearnableSGD, "rate", 0.0),
        (lopt.LearnableSGD, "rate", np.nan),
        (lopt.LearnableSGD, "weight_decay", -1.0),
        (lopt.LearnableMomentum, "momentum", 1.0),
        (lopt.LearnableMomentum, "momentum", 0.0),
        (lopt.LearnableAdam, "b1", -0.1),
        (lopt.LearnableAdam, "b2", 1.5),
        (lopt.LearnableAdam, "eps", 0.0),
        (lopt.RateController, "width", 0),
        (lopt.RateController, "rate", np.inf),
        (lopt.AdamController, "width", -1),
        (lopt.AdamController, "rate", 0.0),
        (lopt.MLPOptimizer, "width", 0),
        (lopt.MLPOptimizer, "depth", -1),
        (lopt.AdafactorMLPOptimizer, "step_scale", 0.0),
        (lopt.AdafactorMLPOptimizer, "exp_scale", -1.0),
        (lopt.HierarchicalOptimizer, "lstm_width", 0),
        (lopt.CoordinateRNN, "width", 0),
        (lopt.CoordinateRNN, "step_scale", -1.0),
        (lopt.MuonController, "step_scale", 0.0),
        (lopt.MuonController, "weight_decay", -0.1),
    ],
)
def test_a_bad_setting_is_refused_by_name(cls, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*got {value}"):
        build(cls, **{name: value})


def first_update(optimizer, grads=PARAMS, params=PARAMS, num_steps=5, **extra):
    def step():
        return optimizer.update(grads, optimizer.init(params, num_steps=num_steps), params, **extra)

    return jax.eval_shape(step)


@pytest.mark.parametrize("cls", READ_THE_LOSS)
def test_a_missing_loss_is_refused_with_how_to_pass_it(cls):
    with pytest.raises(ValueError, match=f"{cls.__name__} needs `loss`.*`value=`"):
        first_update(default(cls))


@pytest.mark.parametrize("cls", READ_THE_LOSS)
def test_a_loss_for_each_example_is_refused(cls):
    with pytest.raises(ValueError, match=r"`loss` must be a scalar.*\(3,\)"):
        first_update(default(cls), loss=PARAMS[0])


@pytest.mark.parametrize("cls", [lopt.HierarchicalOptimizer, lopt.MuonController])
@pytest.mark.parametrize(
    ("num_steps", "message"), [(None, "needs `num_steps`"), (0, "`num_steps` must be")]
)
def test_a_missing_or_zero_num_steps_is_refused(cls, num_steps, message):
    with pytest.raises(ValueError, match=message):
        first_update(default(cls), num_steps=num_steps, loss=1.0)


def test_an_optax_function_that_was_not_called_is_refused():
    # With `LOPT_TYPECHECK`, the annotation objects first.
    with pytest.raises((ValueError, TypeError), match="transformation"):
        lopt.FromOptax(optax.adam)


def test_an_optax_update_without_params_is_refused():
    transformation = lopt.to_optax(default(lopt.LearnableSGD))
    with pytest.raises(ValueError, match="LearnableSGD needs `params`"):
        transformation.update(PARAMS, transformation.init(PARAMS))
