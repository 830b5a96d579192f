"""Tasks that learn from a data set, and the classifiers among them.

`AbstractDataTask` draws the batches. `AbstractClassifier` derives the loss, the accuracy and
K-FAC's likelihood from the model's logits, so that the three cannot disagree. A classifier then
only has to draw its model and say how it gives logits.

Equinox runs a subclass's `__check_init__` before its base's. So each one that reads `data` calls
`check_data` first, and a wrong `data` gets the same message whichever check runs first.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_count
from lopt.datasets.dataset import Dataset
from lopt.likelihoods import AbstractLikelihood, Bernoulli, Categorical
from lopt.tasks.networks import BATCH_AXIS, CNN, MLP, ActivationName, check_activation
from lopt.tasks.task import AbstractTask

Batch = tuple[Shaped[Array, "..."], Shaped[Array, "..."]]
"""The inputs and the targets, with examples on the first axis."""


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
                f"{type(self).__name__} cannot learn from text. Use a language model, like GPT."
            )

    def batch(self, key: PRNGKeyArray, split: str) -> Batch:
        x, y = self.data.sample(key, self.batch_size, split)
        # Models are made in JAX's default precision, which may be wider than the data's.
        x = x.astype(float)
        if not self.data.classes:
            y = y.astype(float)
        return x, y


class AbstractClassifier(AbstractDataTask):
    """A task that is scored by cross-entropy, per label, and reports its accuracy.

    `normalise` caps the loss at 1.5 times that of a uniform guess, so that one run that goes badly
    does not outweigh the others in meta-training.
    """

    def __check_init__(self) -> None:
        check_data(self.data)
        if self.data.num_classes < 2:
            found = "one class" if self.data.classes else "no classes"
            raise ValueError(
                f"{type(self).__name__} needs at least two classes, but `data` has {found}. If its "
                'targets are numbers that stand for classes, load it with `kind="classes"`.'
            )

    def logits(
        self, model: PyTree, state: PyTree, x: Shaped[Array, "batch ..."], inference: bool
    ) -> tuple[Float[Array, "batch ..."], PyTree]:
        """The model's scores, with classes on the last axis, and its next state.

        By default the model takes one example and has no state.
        """
        return jax.vmap(model)(x), state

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
        return clip_loss(loss, 1.5 * math.log(self.data.num_classes))


@final
class LogisticRegression(AbstractClassifier):
    """One linear score that tells two classes apart.

    **Arguments:**

    - `data`: A data set with exactly two classes. Inputs are flattened.
    - `batch_size`: Examples per step.
    """

    data: Dataset
    batch_size: int = eqx.field(static=True, default=128)

    def __check_init__(self) -> None:
        check_data(self.data)
        if self.data.num_classes > 2:
            raise ValueError(
                f"LogisticRegression needs two classes, but `data` has {self.data.num_classes}. "
                "Use SoftmaxRegression."
            )

    def init(self, key: PRNGKeyArray) -> eqx.nn.Linear:
        return eqx.nn.Linear(math.prod(self.data.input_shape), 1, key=key)

    def logits(
        self, model: eqx.nn.Linear, state: None, x: Float[Array, "batch ..."], inference: bool
    ) -> tuple[Float[Array, "batch 2"], None]:
        score = jax.vmap(model)(x.reshape(len(x), -1))
        return jnp.concatenate([jnp.zeros_like(score), score], -1), state

    def likelihood(self, logits: Float[Array, "batch 2"], y: Int[Array, " batch"]) -> Bernoulli:
        return Bernoulli(logits[:, 1], y)


@final
class SoftmaxRegression(AbstractClassifier):
    """One linear score for each class.

    **Arguments:**

    - `data`: A data set with classes. Inputs are flattened.
    - `batch_size`: Examples per step.
    """

    data: Dataset
    batch_size: int = eqx.field(static=True, default=128)

    def init(self, key: PRNGKeyArray) -> eqx.nn.Linear:
        return eqx.nn.Linear(math.prod(self.data.input_shape), self.data.num_classes, key=key)

    def logits(
        self, model: eqx.nn.Linear, state: None, x: Float[Array, "batch ..."], inference: bool
    ) -> tuple[Float[Array, "batch classes"], None]:
        return jax.vmap(model)(x.reshape(len(x), -1)), state


@final
class ImageMLP(AbstractClassifier):
    """A dense network that classifies images, or any other inputs, flattened.

    ```python
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=(64, 64))
    model, batch = task.init(jr.key(0)), task.batch(jr.key(1), "train")
    loss = task.loss(model, batch, jr.key(2))
    ```

    **Arguments:**

    - `data`: A data set with classes.
    - `hidden`: The width of each hidden layer.
    - `batch_size`: Examples per step.
    - `activation`: The name of a function in `jax.nn`.
    """

    data: Dataset
    hidden: tuple[int, ...] = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    activation: ActivationName = eqx.field(static=True)

    def __init__(
        self,
        data: Dataset,
        hidden: Sequence[int] = (32,),
        batch_size: int = 128,
        *,
        activation: ActivationName = "relu",
    ):
        check_activation("activation", activation)
        self.data = data
        self.hidden = as_widths("hidden", hidden)
        self.batch_size = batch_size
        self.activation = activation

    def init(self, key: PRNGKeyArray) -> MLP:
        sizes = (math.prod(self.data.input_shape), *self.hidden, self.data.num_classes)
        return MLP(sizes, self.activation, key=key)


@final
class ConvNet(AbstractClassifier):
    """Padded 3 by 3 convolutions and a dense layer that classify images.

    ```python
    task = lopt.tasks.ConvNet(lopt.datasets.load("digits"), channels=(16, 32), batch_norm=True)
    ```

    **Arguments:**

    - `data`: A data set with classes, of shape `(channels, height, width)` or `(height, width)`.
    - `channels`: The number of channels after each convolution.
    - `batch_size`: Examples per step.
    - `stride`: The stride of every convolution.
    - `batch_norm`: Whether BatchNorm follows each convolution. `forward` scores by its running
        statistics when `inference` is true; `loss` and `predict` always use the batch's own.
    - `activation`: The name of a function in `jax.nn`.
    """

    data: Dataset
    channels: tuple[int, ...] = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    batch_norm: bool = eqx.field(static=True)
    activation: ActivationName = eqx.field(static=True)

    def __init__(
        self,
        data: Dataset,
        channels: Sequence[int] = (8, 16),
        batch_size: int = 64,
        *,
        stride: int = 2,
        batch_norm: bool = False,
        activation: ActivationName = "relu",
    ):
        check_count("stride", stride)
        check_activation("activation", activation)
        self.data = data
        self.channels = as_widths("channels", channels)
        self.batch_size = batch_size
        self.stride = stride
        self.batch_norm = batch_norm
        self.activation = activation

    def __check_init__(self) -> None:
        if not self.channels:
            raise ValueError("`channels` must list at least one layer, got none.")
        check_data(self.data)
        shape = self.data.input_shape
        channels_last = len(shape) == 3 and shape[-1] in (1, 3) and shape[0] == shape[1] > 4
        if len(shape) not in (2, 3) or channels_last:
            raise ValueError(
                "ConvNet needs images of shape (channels, height, width) or (height, width), but "
                f"the inputs of `data` have shape {shape}."
            )

    def init(self, key: PRNGKeyArray) -> CNN:
        return self._model_and_state(key)[0]

    def init_state(self, model: CNN) -> eqx.nn.State | None:
        if not self.batch_norm:
            return None
        # Equinox starts the running variance at 1 but debiases it as if it had started at 0, which
        # would overstate it for the whole of a short episode.
        return jax.tree.map(jnp.zeros_like, self._model_and_state(jr.key(0))[1])

    def logits(
        self, model: CNN, state: eqx.nn.State | None, x: Float[Array, "batch ..."], inference: bool
    ) -> tuple[Float[Array, "batch classes"], eqx.nn.State | None]:
        batched_model = jax.vmap(
            lambda image: model(image, state, inference), out_axes=(0, None), axis_name=BATCH_AXIS
        )
        return batched_model(x)

    def _model_and_state(self, key: PRNGKeyArray) -> tuple[CNN, eqx.nn.State]:
        # `make_with_state` names each piece of state by its path, so that every draw has the same
        # pytree structure. Without it, each BatchNorm is marked with an object of its own.
        return eqx.nn.make_with_state(CNN)(
            (1, *self.data.input_shape)[-3:],  # An image with no axis of channels gets one.
            self.channels,
            self.data.num_classes,
            stride=self.stride,
            batch_norm=self.batch_norm,
            activation=self.activation,
            key=key,
        )


def accuracy(logits: Float[Array, "*n classes"], y: Int[Array, "*n"]) -> Float[Array, ""]:
    """The share of labels that score above every other class. Ties and NaNs count as wrong."""
    is_label = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
    label_logit = jnp.sum(jnp.where(is_label, logits, 0), -1, keepdims=True)
    return jnp.mean(jnp.all(is_label | (logits < label_logit), -1).astype(logits.dtype))


def clip_loss(loss: Float[Array, ""], ceiling: float) -> Float[Array, ""]:
    """Caps a finite loss, and leaves any other as it is, so that divergence still shows."""
    return jnp.where(jnp.isfinite(loss), jnp.minimum(loss, ceiling), loss)


def check_data(data: object) -> None:
    """Refuses anything but a `Dataset`, and says how to make one."""
    if not isinstance(data, Dataset):
        raise ValueError(
            f"`data` must be a Dataset, got {type(data).__name__}. Make one with "
            "`lopt.datasets.load`, `from_arrays`, `from_file`, `from_source`, `from_text` or "
            "`from_tokens`."
        )


def is_text(data: Dataset) -> bool:
    """Whether each input is one token."""
    return not data.input_shape and jnp.issubdtype(data.x.dtype, jnp.integer)  # pyright: ignore[reportAttributeAccessIssue]


def as_widths(name: str, widths: Sequence[int]) -> tuple[int, ...]:
    """Checks that the argument called `name` lists the sizes of layers, and makes it a tuple."""
    if not isinstance(widths, Sequence):
        raise ValueError(f"`{name}` must list one size per layer, as in [32], got {widths!r}.")
    for index, width in enumerate(widths):
        check_count(f"{name}[{index}]", width)
    return tuple(widths)
