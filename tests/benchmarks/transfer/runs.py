"""Single training runs on one core, kept in a file so that a comparison can be resumed."""

import functools
import hashlib
import json
import math
import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.evaluation.baselines import muon_direction
from lopt.unrolls import descent

SEEDS, TUNING_SEED = (0, 1, 2), 100
SCORING_BATCHES = 128


def warm_cosine(num_steps, rate):
    """A rate that rises linearly over the first twentieth of a run, and then falls as a cosine."""
    warm_up = max(1, num_steps // 20)

    def schedule(count):
        step = jnp.asarray(count).astype(float) + 1
        fall = (1 + jnp.cos(jnp.pi * (step - warm_up) / (num_steps - warm_up + 1))) / 2
        return rate * jnp.where(step < warm_up, step / warm_up, fall)

    return schedule


def _adam(num_steps, rate):
    return lopt.FromOptax(optax.adam(warm_cosine(num_steps, rate)))


def _muon(num_steps, rate):
    scale = optax.scale_by_learning_rate(warm_cosine(num_steps, rate))
    return lopt.FromOptax(optax.chain(muon_direction(0.999, lambda role: False), scale))


def _soap(num_steps, rate):
    return lopt.FromOptax(lopt.soap(warm_cosine(num_steps, rate)))


TUNED = {"Adam": _adam, "Muon": _muon, "SOAP": _soap}


@functools.cache
def celo2(file, adam_scale):
    """Makes a baseline of Celo2, with the same warm-up and decay as the others."""
    optimizer = lopt.load_published("celo2", file, rate=1.0, adam_scale=adam_scale)

    def make(num_steps, rate):
        schedule = optax.scale_by_schedule(warm_cosine(num_steps, rate))
        return lopt.FromOptax(optax.chain(lopt.to_optax(optimizer), schedule))

    return make


def as_given(num_steps, optimizer):
    return optimizer


@eqx.filter_jit
def train(task, make, planned, argument, num_steps, key):
    """The run's length is traced, so that one program serves the shortened runs too."""
    optimizer, (start_key, step_key) = make(planned, argument), jr.split(key)
    state = descent.start(optimizer, task, num_steps, start_key)
    layout = descent.find_layout(optimizer, task, state)

    def step(index, arrays):
        key = jr.fold_in(step_key, index)
        return layout.pack(descent.step(optimizer, task, layout.unpack(arrays), key)[0])

    state = layout.unpack(jax.lax.fori_loop(0, num_steps, step, layout.pack(state)))
    return state._replace(optimizer_state=None)


@eqx.filter_jit
def _score(task, state):
    """Every final model is scored on the same batches."""
    keys = jr.split(jr.key(12345), SCORING_BATCHES)
    return {
        split: jax.lax.map(lambda key, s=split: descent.score(task, state, s, key)[0], keys).mean()
        for split in ("train", "test")
    }


def mean(runs, figure="train"):
    """One figure's mean over the seeds."""
    return statistics.fmean(run[figure] for run in runs)


class Runs:
    """The runs of one task. Each gives its final model's `train` and `test` loss, and `seconds`."""

    def __init__(self, name, make_task, file):
        self.name, self.file, self.compiled = name, file, set()
        self.baselines = dict(TUNED)
        self.task, self.num_steps = make_task()
        lines = file.read_text().splitlines() if file.exists() else []
        self.known = dict(map(json.loads, lines))

    @functools.cached_property
    def size(self):
        """The number of parameters."""
        model = eqx.filter_eval_shape(lambda: eqx.nn.delete_init_state(self.task.init(jr.key(0))))
        return sum(x.size for x in jax.tree.leaves(model) if isinstance(x, jax.ShapeDtypeStruct))

    def untuned(self, optimizer, seed, num_steps=None):
        """A run of `num_steps`, or else of the task's own length."""
        weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(optimizer))
        label = f"{type(optimizer).__name__} {hashlib.sha256(weights).hexdigest()[:12]}"
        num_steps = self.num_steps if num_steps is None else num_steps
        return self._run(label, as_given, optimizer, num_steps, seed)

    def at_rate(self, baseline, rate, seed):
        argument = jnp.asarray(rate, jnp.float32)
        return self._run(
            f"{baseline} {rate:g}", self.baselines[baseline], argument, self.num_steps, seed
        )

    def tune(self, baseline, seeds=()):
        """The best rate, and the grid that it was chosen from on a seed of its own.

        Rates double, and the grid grows until it has five and the best lies inside it. The best
        may be at the edge of stability, so it is halved while it diverges on any of `seeds`.
        """

        def score(rate):
            loss = self.at_rate(baseline, rate, TUNING_SEED)["train"]
            return loss if math.isfinite(loss) else math.inf

        grid = [4e-3, 8e-3, 16e-3]
        while (place := grid.index(min(grid, key=score))) in (0, len(grid) - 1) or len(grid) < 5:
            grid = [grid[0] / 2, *grid] if 2 * place < len(grid) - 1 else [*grid, 2 * grid[-1]]
        rate, limit = grid[place], 10 * score(grid[place])
        while not all(self.at_rate(baseline, rate, seed)["train"] < limit for seed in seeds):
            rate /= 2
        return rate, grid

    def _run(self, label, make, argument, num_steps, seed):
        name = f"{self.name}, {label}, {num_steps} steps, seed {seed}"
        if name not in self.known:
            run = functools.partial(train, self.task, make, self.num_steps, argument)
            if (program := (make, jax.tree.structure(argument))) not in self.compiled:
                jax.block_until_ready(run(jnp.int32(1), jr.key(seed)))
                self.compiled.add(program)
            start = time.perf_counter()
            state = jax.block_until_ready(run(jnp.int32(num_steps), jr.key(seed)))
            seconds = time.perf_counter() - start
            losses = {split: float(loss) for split, loss in _score(self.task, state).items()}
            self.known[name] = losses | {"seconds": seconds}
            with self.file.open("a") as file:
                print(json.dumps([name, self.known[name]]), file=file)
        return self.known[name]
