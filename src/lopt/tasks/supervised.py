"""What the tasks that learn from a data set have in common."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt.checks import check_choice, check_count
from lopt.datasets.dataset import Dataset
from lopt.likelihoods import AbstractLikelihood, Categorical
from lopt.tasks.base import AbstractTask
from lopt.tasks.networks import ActivationName

Batch = tuple[Shaped[Array, "..."], Shaped[Array, "..."]]


class AbstractDataTask(AbstractTask):
    """A task whose batches are drawn from a `Dataset`."""

    data: eqx.AbstractVar[Dataset]
    batch_size: eqx.AbstractVar[int]
    reads_text: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_data(self.data)
        check_count("batch_size", self.batch_size)
        if is_text(self.data) and not self.reads_text:
            raise ValueError(
                f"{type(self).__name__} cannot learn from text. Use CharTransformer or CharGRU."
            )

    def batch(self, key: PRNGKeyArray, split: str) -> Batch:
        x, y = self.data.sample(key, self.batch_size, split)
        # Models are made in JAX's default precision, which may be wider than the data's.
        return x.astype(float), y if self.data.classes else y.astype(float)


class AbstractClassifier(AbstractDataTask):
    """A task that is scored by cross-entropy, per label, and reports its accuracy."""

    def __check_init__(self) -> None:
        check_data(self.data)
        if self.data.num_classes < 2:
            found = "one class" if self.data.classes else "no classes"
            raise ValueError(
                f"{type(self).__name__} needs at least two classes, but `data` has {found}. If its "
                'targets are numbers that stand for classes, load it with `kind="classes"`.'
            )

    @abc.abstractmethod
    def logits(
        self, model: PyTree, state: PyTree, x: Shaped[Array, "batch ..."], inference: bool
    ) -> tuple[Float[Array, "batch ..."], PyTree]:
        """The model's scores, with classes on the last axis, and its next state."""

    def likelihood(self, logits: Float[Array, "..."], y: Int[Array, "..."]) -> AbstractLikelihood:
        """The distribution of the labels. An example with several labels counts their mean."""
        # With one-hot labels the gradient is elementwise; with indices it needs a scatter.
        labels = jax.nn.one_hot(y, logits.shape[-1], dtype=logits.dtype)
        return Categorical(logits, labels, weight=1 / math.prod(y.shape[1:]))

    def predict(self, model: PyTree, batch: Batch, key: PRNGKeyArray) -> AbstractLikelihood:
        x, y = batch
        logits, _ = self.logits(model, self.init_state(model), x, False)
        return self.likelihood(logits, y)

    def loss(self, model: PyTree, batch: Batch, key: PRNGKeyArray) -> Float[Array, ""]:
        return self.predict(model, batch, key).loss()

    def forward(
        self,
        model: PyTree,
        state: PyTree,
        batch: Batch,
        key: PRNGKeyArray,
        *,
        step: Int[Array, ""],
        inference: bool,
    ) -> tuple[Float[Array, ""], PyTree, dict[str, Shaped[Array, ""]]]:
        x, y = batch
        logits, state = self.logits(model, state, x, inference)
        return self.likelihood(logits, y).loss(), state, {"accuracy": accuracy(logits, y)}

    def normalise(self, loss: Float[Array, ""]) -> Float[Array, ""]:
        return clip(loss, 1.5 * math.log(self.data.num_classes))


def accuracy(logits: Float[Array, "*n classes"], y: Int[Array, "*n"]) -> Float[Array, ""]:
    """The share of labels that score above every other class. Ties and NaNs count as wrong."""
    chosen = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
    own = jnp.sum(jnp.where(chosen, logits, 0), -1, keepdims=True)
    return jnp.mean(jnp.all(chosen | (logits < own), -1).astype(logits.dtype))


def clip(loss: Float[Array, ""], ceiling: float) -> Float[Array, ""]:
    """Caps a finite loss, and leaves any other as it is, so that divergence still shows."""
    return jnp.where(jnp.isfinite(loss), jnp.minimum(loss, ceiling), loss)


def check_data(data: object) -> None:
    if not isinstance(data, Dataset):
        raise ValueError(
            f"`data` must be a Dataset, got {type(data).__name__}. Make one with "
            "`lopt.datasets.load`, `from_arrays`, `from_file` or `from_text`."
        )


def is_text(data: Dataset) -> bool:
    """Whether each input is one token."""
    return not data.input_shape and jnp.issubdtype(data.x.dtype, jnp.integer)


def as_widths(name: str, widths: Sequence[int]) -> tuple[int, ...]:
    """Checks the sizes of a network's layers."""
    if not isinstance(widths, Sequence):
        raise ValueError(f"`{name}` must list one size per layer, as in [32], got {widths!r}.")
    for index, width in enumerate(widths):
        check_count(f"{name}[{index}]", width)
    return tuple(widths)


def check_activation(name: str, activation: str) -> None:
    check_choice(name, activation, get_args(ActivationName))
