"""Tasks that start from a trained model: full fine-tuning, a new head, and low-rank adapters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.datasets import Dataset
from lopt.datasets.arrays import split_sizes
from lopt.tasks.families import AbstractWrapper


def trained(task: lopt.AbstractTask, num_steps: int, rate: float = 3e-3):
    """The task's model after AdamW has trained it, as most published models were."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, num_steps // 20, num_steps)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))
    params = lopt.evaluate(adamw, task, num_steps=num_steps, num_seeds=1, key=jr.key(0)).params
    params = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)[0]), params)
    return eqx.combine(params, eqx.filter_eval_shape(task.init, jr.key(0)))


def few_examples(data: Dataset, count: int) -> Dataset:
    """The same data with only `count` rows to train on, so that a model can overfit."""
    train, valid, test = data.sizes
    x, y = (jnp.concatenate([column[:count], column[train:]]) for column in (data.x, data.y))
    return Dataset(x, y, (count, valid, test), data.classes, data.is_shuffled)


def ascii_text(text: str) -> Dataset:
    """A text with all of ASCII for its vocabulary, so that one model can read several texts."""
    codes = jnp.asarray(np.frombuffer(text.encode("ascii", "ignore"), np.uint8), jnp.int32)
    sizes = split_sizes(len(codes) - 1, 0.1, 0.1)
    return Dataset(codes[:-1], codes[1:], sizes, tuple(map(chr, range(128))))


class FineTuning(AbstractWrapper):
    """Trains all of `model` on `task`. The leaves whose paths contain `new` are drawn afresh."""

    task: lopt.AbstractTask
    model: object
    new: str | None = None

    def init(self, key):
        old = dict(jax.tree.leaves_with_path(self.model))

        def choose(path, fresh):
            is_new = self.new is not None and self.new in jax.tree_util.keystr(path)
            return fresh if is_new else old[path]

        return jax.tree.map_with_path(choose, self.task.init(key))


class Adapters(AbstractWrapper):
    """LoRA (Hu et al. 2021) on each matrix of `model` whose path contains `target`.

    As in PEFT, the factor that reads the input is uniform, and the other starts at zero.
    """

    task: lopt.AbstractTask
    model: object
    target: str
    rank: int = 4

    def init(self, key):
        adapters = {}
        for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(self.model)):
            name = jax.tree_util.keystr(path)
            if self.target in name and jnp.ndim(leaf) == 2:
                outputs, inputs = _outputs_first(name, leaf).shape
                down = jr.uniform(jr.fold_in(key, index), (self.rank, inputs), minval=-1)
                up = jnp.zeros((outputs, self.rank))
                adapters[name] = {"down": {"weight": down / inputs**0.5}, "up": {"weight": up}}
        return adapters

    def unwrap(self, model):
        def adapt(path, leaf):
            name = jax.tree_util.keystr(path)
            if name not in model:
                return leaf
            change = model[name]["up"]["weight"] @ model[name]["down"]["weight"]
            return leaf + _outputs_first(name, change)

        return jax.tree.map_with_path(adapt, self.model)


def _outputs_first(name, matrix):
    """Transposes one of Flax's kernels, which have their inputs first."""
    return matrix.T if "kernel" in name else matrix
