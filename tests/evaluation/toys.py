"""Tasks and optimizers whose training can be worked out on paper."""

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

import lopt
from lopt.evaluation.results import Comparison
from lopt.evaluation.summaries import OptimizerRuns, summarise_task, thin_curves
from lopt.storage.comparison_file import TuningResult


class Bowl(lopt.AbstractTask):
    """scale · x² from a start in [1, 2], plus 1 on "valid" and 2 on "test".

    Descent at rate r multiplies x by 1 - 2 r scale at each step.
    """

    scale: Array | float = 1.0
    splits: tuple[str, ...] = eqx.field(static=True, default=("train", "valid", "test"))

    def init(self, key):
        return jr.uniform(key, (), minval=1, maxval=2)

    def batch(self, key, split):
        return jnp.asarray(float(self.splits.index(split)))

    def loss(self, model, batch, key):
        return self.scale * model**2 + batch

    def forward(self, model, state, batch, key, *, step, inference):
        return self.loss(model, batch, key), state, {"inference": jnp.asarray(inference)}

    def normalise(self, loss):
        return loss / self.scale


class Bowls(lopt.AbstractTaskFamily):
    def sample(self, key):
        return Bowl(jr.uniform(key, (), minval=0.5, maxval=1.5))


class Descent(lopt.AbstractOptimizer):
    rate: Array

    def __init__(self, rate: float):
        self.rate = jnp.asarray(rate, jnp.float32)

    def init(self, params, **extra):
        return jnp.zeros((), jnp.int32)

    def update(self, grads, state, params, **extra):
        return -self.rate * grads, state + 1


class Shrink(lopt.AbstractOptimizer):
    """Multiplies the parameters by `factor`, whatever the task."""

    factor: Array

    def init(self, params, **extra):
        return None

    def update(self, grads, state, params, **extra):
        return (self.factor - 1) * params, state


def trial(name, loss, *, rate=None, test=None, seconds=1e-3):
    """Made-up runs: of a tuned baseline, if it has a `rate`."""
    rates = rate and [rate / 3, rate, rate * 3]
    tuning = rate and TuningResult("constant rate", rate, rates, [2.0, 1.0, np.nan], {"rate": rate})
    test = {metric: np.array(values, float) for metric, values in (test or {}).items()}
    held_out = {"test": test} if test else {}
    return OptimizerRuns(name, tuning, np.array(loss, float), held_out, seconds, tuning)


def comparison_of(tasks, warnings=(), measure="mean"):
    """`tasks` maps names to lists of trials."""
    num_seeds, num_steps = next(iter(tasks.values()))[0].loss.shape
    steps = thin_curves(np.arange(float(num_steps))[None])[0]
    results = [summarise_task(name, trials, list(warnings)) for name, trials in tasks.items()]
    return Comparison(num_steps, num_seeds, 0, measure, steps, results)


def falling(factor, starts=(1.0, 3.0), num_steps=20):
    return np.outer(starts, factor ** np.arange(num_steps))
