"""A keyword that is given to an optimizer takes effect, or is refused."""

import jax
import jax.numpy as jnp
import optax
import pytest

import lopt
from lopt.optimizers.optimizer import RUN_INPUTS, keywords_of
from lopt.storage.built_ins import BUILT_INS

PARAMS = GRADS = {"w": jnp.ones(3)}


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("fine_tune", "Give it to `AutoSoap` or `lopt.pretrained`"),
        ("step_scale", "Give it to `AutoSoap` or `lopt.pretrained`"),
        ("learning_rate", "no such setting"),
        ("steps_left", "Give it to `update`"),
        ("total_steps", "num_steps"),
        ("l2", "Choose from"),
    ],
)
def test_to_optax_refuses_what_init_does_not_read(keyword, advice):
    with pytest.raises(TypeError, match=f"takes no `{keyword}`.*{advice}"):
        lopt.to_optax(lopt.pretrained(), **{keyword: 1})


@pytest.mark.parametrize("cls", BUILT_INS.values())
def test_every_built_in_names_what_it_reads(cls):
    assert None not in (keywords_of(cls.init), keywords_of(cls.update))


def test_update_passes_over_a_chains_keywords_but_not_over_a_misspelling():
    optimizer = lopt.to_optax(lopt.AutoSoap())
    state = optimizer.init(PARAMS)

    def end(**keywords):
        update = jax.jit(lambda: optimizer.update(GRADS, state, PARAMS, **keywords)[1])
        return update().timetable.end

    assert end(steps_left=7, value=1.0, grad=GRADS, step=3) == 7
    with pytest.raises(TypeError, match="Did you mean `steps_left`"):
        end(step_left=7)


class Scaled(lopt.AbstractOptimizer):
    def init(self, params, *, num_steps):
        return jnp.float32(num_steps)

    def update(self, grads, state, params, *, loss):
        return jax.tree.map(lambda grad: -grad * loss / state, grads), state


def test_an_optimizer_gets_the_inputs_that_it_names_and_refuses_any_setting():
    state = Scaled().init(PARAMS, **dict.fromkeys(RUN_INPUTS["init"], 4))
    updates, _ = Scaled().update(GRADS, state, PARAMS, **dict.fromkeys(RUN_INPUTS["update"], 2.0))
    assert updates["w"].tolist() == [-0.5] * 3
    with pytest.raises(TypeError, match="rate"):
        Scaled().update(GRADS, state, PARAMS, loss=1.0, rate=0.1)
    with pytest.raises(TypeError, match="steps"):
        lopt.KFACController().init(PARAMS, steps=100)


def test_other_settings_that_would_have_no_effect_are_refused():
    with pytest.raises(TypeError, match="learning_rate"):
        lopt.to_optax(lopt.FromOptax(optax.adam(0.1)), learning_rate=0.01)
    with pytest.raises(ValueError, match="no effect without `adapt_damping`"):
        lopt.KFAC(0.1, 0.9, 0.1, min_damping=0.01)
