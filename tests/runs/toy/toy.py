"""A user's unroll that traces and compiles quickly, and callbacks that disturb a run."""

import os
import resource
import signal
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import lopt
from lopt.runs.callbacks import AbstractCallback


class Push(eqx.Module):
    force: jax.Array

    def __init__(self, size: int = 3):
        self.force = jax.device_put(np.zeros(size, np.float32))


class Drift(lopt.AbstractUnroll):
    """A leaky state, pushed by `meta`, should come to rest at the targets in a file."""

    schedule: lopt.AbstractTruncationSchedule
    targets: jax.Array
    leak: float

    def __init__(self, targets: Path, leak: float = 0.5):
        self.schedule, self.leak = lopt.ConstantSchedule(7), leak
        self.targets = jax.device_put(np.loadtxt(targets, np.float32))

    def init(self, meta, problem, length, key):
        return jr.uniform(key, self.targets.shape)

    def step(self, meta, problem, state, key):
        state = self.leak * state + meta.force
        return state, jnp.sum((state - self.targets) ** 2)


class Solves(lopt.AbstractTask):
    """Its loss makes many batched solves, none of which waits for another."""

    def init(self, key):
        return jnp.ones(())

    def loss(self, model, batch, key):
        def solve(shift):
            return jnp.linalg.solve((model + shift) * jnp.eye(32), jnp.ones(32)).mean()

        return sum(jax.vmap(solve)(jnp.full(16, shift)).mean() for shift in (1.0, 3.0, 7.0))


class Planner(lopt.AbstractOptimizer):
    """Each step adds one over the run's length to the model; or over the steps that are left."""

    counts_down: bool = eqx.field(default=False, static=True)

    def init(self, params, *, num_steps, **extra):
        return jnp.array(num_steps, jnp.float32) + 0

    def update(self, grads, state, params, **extra):
        return jax.tree.map(lambda _: 1 / state, params), state - float(self.counts_down)


class Line(lopt.AbstractTask):
    """Its loss is its model, which starts at zero."""

    def init(self, key):
        return jnp.zeros(())

    def loss(self, model, batch, key):
        return model


class Disturb(AbstractCallback):
    """At one step, sends this process a signal, or limits the size of the files it may write."""

    def __init__(self, step: int, send: str | None = None, largest_file: int | None = None):
        self.step, self.send, self.largest_file = step, send, largest_file

    def log(self, step, metrics):
        if step == self.step and self.send:
            os.kill(os.getpid(), signal.Signals[self.send])
        if step == self.step and self.largest_file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.largest_file, self.largest_file))


class Diary(AbstractCallback):
    """Writes down every call that it gets."""

    def start(self, folder, step):
        self.file = (folder / "diary.txt").open("a")
        print("start", step, file=self.file)

    def log(self, step, metrics):
        print("log", step, metrics["loss"], file=self.file)

    def close(self):
        print("close", file=self.file)
        self.file.close()
