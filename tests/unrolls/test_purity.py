"""Code that draws from Python's state is refused, since compiling would freeze it."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt.training.fitter import Fitter

COUNTER, GENERATOR, DATA = itertools.count(), np.random.default_rng(0), np.arange(4000.0)
SCALAR = jax.ShapeDtypeStruct((), jnp.float32)

SOURCES = {
    "an iterator": lambda key: np.float32(next(COUNTER)),
    "NumPy's generator": lambda key: jnp.asarray(GENERATOR.normal(size=3)).sum(),
    "a slice that moves on": lambda key: jax.lax.slice_in_dim(
        jnp.arange(4e3), next(COUNTER), None
    ).sum(),
    "a new key": lambda key: jr.normal(jr.key(next(COUNTER))),
    "inside a loop": lambda key: jax.lax.fori_loop(0, 2, lambda _, x: x + GENERATOR.normal(), 0.0),
}


class Task(lopt.AbstractTask):
    source: object = eqx.field(static=True)
    where: str = "batch"

    def draw(self, where, key):
        return self.source(key) if where == self.where else 0.0

    def init(self, key):
        return jnp.zeros(()) + self.draw("init", key)

    def batch(self, key, split):
        return self.draw("batch" if split == "train" else split, key)

    def loss(self, model, batch, key):
        return 0 * model + batch + self.draw("loss", key)


class Family(lopt.AbstractTaskFamily):
    def sample(self, key):
        value = GENERATOR.normal()
        return Task(lambda key: value)


def evaluate(task):
    return lopt.evaluate(
        optax.sgd(0.1), task, num_steps=4, num_seeds=1, key=jr.key(0), splits="test"
    )


def meta_train(task):
    estimator = lopt.NRES(lopt.InnerTraining(task, lopt.ConstantSchedule(4)), num_tasks=1, window=2)
    trainer = lopt.Trainer(estimator, optax.sgd(0.1))
    return trainer.step(trainer.init(lopt.LearnableSGD(), jr.key(0)))


def fit(task):
    return Fitter(task, 4).init(lopt.LearnableSGD(), jr.key(0))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("run", [evaluate, meta_train, fit])
def test_an_impure_batch_is_refused_with_what_to_use(run, source, standard_promotion):
    with pytest.raises(ValueError, match=r"not pure.*Draw from the `key`"):
        run(Task(SOURCES[source]))


@pytest.mark.parametrize("where", ["init", "loss", "test"])
def test_any_other_impure_method_of_a_task_is_refused(where):
    with pytest.raises(ValueError, match=r"Task.* is not pure"):
        evaluate(Task(SOURCES["an iterator"], where))


def test_an_impure_family_is_refused():
    with pytest.raises(ValueError, match="not pure"):
        meta_train(Family())


def test_the_advised_host_callback_gives_a_new_batch_at_every_step():
    def read(key):
        row = jr.randint(key, (), 0, len(DATA))
        return jax.pure_callback(
            lambda i: np.float32(DATA[i]), SCALAR, row, vmap_method="sequential"
        )

    assert len(set(np.asarray(evaluate(Task(read)).loss)[0])) == 4


def test_constants_that_are_made_anew_from_a_seed_are_pure():
    def draw(key):
        return jnp.asarray(np.random.default_rng(1).normal(size=3)).sum() + jnp.nan_to_num(np.nan)

    np.testing.assert_allclose(evaluate(Task(draw)).loss, draw(None), rtol=1e-6)
