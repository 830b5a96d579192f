"""Classifiers of images and of the rows of tables."""

import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lopt.checks import check_count
from lopt.datasets.dataset import Dataset
from lopt.likelihoods import Bernoulli
from lopt.tasks.networks import BATCH_AXIS, CNN, MLP, ActivationName
from lopt.tasks.supervised import AbstractClassifier, as_widths, check_activation, check_data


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

    def logits(
        self, model: MLP, state: None, x: Float[Array, "batch ..."], inference: bool
    ) -> tuple[Float[Array, "batch classes"], None]:
        return jax.vmap(model)(x), state


@final
class ConvNet(AbstractClassifier):
    """Padded 3 by 3 convolutions and a dense layer that classify images.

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
        return jax.vmap(
            lambda image: model(image, state, inference), out_axes=(0, None), axis_name=BATCH_AXIS
        )(x)

    def _model_and_state(self, key: PRNGKeyArray) -> tuple[CNN, eqx.nn.State]:
        # `make_with_state` names each piece of state by its path, so that every draw has the same
        # pytree structure. Without it, each BatchNorm is marked with an object of its own.
        return eqx.nn.make_with_state(CNN)(
            (1, *self.data.input_shape)[-3:],
            self.channels,
            self.data.num_classes,
            stride=self.stride,
            batch_norm=self.batch_norm,
            activation=self.activation,
            key=key,
        )
