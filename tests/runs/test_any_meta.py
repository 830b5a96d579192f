"""Validation, the best weights and callbacks, for a `meta` that is no optimizer."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lopt


class Rise(lopt.AbstractUnroll):
    """Under SGD at a rate of 1, `meta["x"]` counts the outer steps."""

    schedule: lopt.AbstractTruncationSchedule

    def init(self, meta, problem, length, key):
        return None

    def step(self, meta, problem, state, key):
        return state, -meta["x"]


class Watcher(lopt.AbstractCallback):
    meta_every = 4

    def __init__(self):
        self.seen = {}

    def log(self, step, metrics):
        pass

    def log_settings(self, settings):
        self.settings = settings

    def log_meta(self, step, meta):
        self.seen[step] = meta


def run(**options):
    trainer = lopt.Trainer(
        lopt.FullBackprop(Rise(lopt.ConstantSchedule(1)), num_tasks=1), optax.sgd(1)
    )
    return lopt.run(trainer, {"x": jnp.float32(0)}, progress=False, **options)


def distance_from(target):
    return lopt.Validation(score=lambda meta, key: abs(meta["x"] - target), every=2)


@pytest.mark.heavy
def test_the_best_meta_is_kept_across_a_resume_and_callbacks_see_it(tmp_path):
    watcher, options = Watcher(), {"folder": tmp_path / "run", "validation": distance_from(4.5)}
    first = run(steps=6, callbacks=[watcher], **options)
    np.testing.assert_array_equal(first.metrics["validation/loss"][1::2], [2.5, 0.5, 1.5])
    assert {step: meta["x"] for step, meta in watcher.seen.items()} == {4: 4, 6: 6}
    assert (watcher.settings["steps"], watcher.settings["trainer.estimators.0.num_tasks"]) == (6, 1)
    resumed = run(steps=8, resume=True, **options)
    assert resumed.best == lopt.load(tmp_path / "run/best.eqx", like=first.meta) == {"x": 4}
    with pytest.raises(ValueError, match=r"first validation score was 4\.5"):
        run(steps=10, resume=True, **options | {"validation": distance_from(9.0)})


def test_a_score_that_is_not_a_number_never_wins():
    assert distance_from(np.nan).score({"x": 1.0}) == np.inf
    with pytest.raises(ValueError, match="one real number"):
        distance_from(np.ones(2)).score({"x": 1.0})


def test_tasks_cannot_score_what_is_no_optimizer():
    with pytest.raises(ValueError, match=r"a dict and no optimizer.*score=lambda"):
        run(steps=1, validation=lopt.Validation(lopt.tasks.Rosenbrock(), 1, 1))
