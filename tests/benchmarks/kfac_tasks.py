"""The tasks on which `lopt.pretrained("kfac")` is validated and tested.

It is meta-trained on those of `recipes/pretrain-kfac.toml`. Choices are made on `VALIDATION`, and
`TEST` is run only for the final table. Its data, Fashion-MNIST, a dictionary's text and a
photograph, is in neither of the others. Each entry makes a task, and gives its length.
"""

from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from matplotlib import cbook, image

import lopt
from lopt import tasks
from lopt.datasets import Dataset, from_arrays, load
from tests.benchmarks.transfer import dictionary
from tests.benchmarks.transfer.unseen import LSTM


class LinenTask(lopt.AbstractTask):
    """A Linen module's outputs under a likelihood. With a `length`, its examples are passages."""

    module: nn.Module = eqx.field(static=True)
    data: Dataset
    batch_size: int
    length: int | None = None
    likelihood: Callable = lopt.Categorical

    def init(self, key):
        return self.module.init(key, self.batch(key, "train")[0])["params"]

    def batch(self, key, split):
        return self.data.sample(key, self.batch_size, split, length=self.length)

    def predict(self, model, batch, key):
        outputs, _ = self.module.apply({"params": model}, batch[0], mutable="batch_stats")
        return self.likelihood(outputs, batch[1])

    def loss(self, model, batch, key):
        prediction = self.predict(model, batch, key)
        if isinstance(prediction, lopt.Normal):  # Its constant would hide any difference.
            return jnp.mean(jnp.sum((prediction.mean - prediction.targets) ** 2, 1))
        return prediction.loss()


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        def layer(x, stride=1):
            x = nn.Conv(16, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(layer(jnp.moveaxis(images, 1, -1), 2))
        for _ in range(2):
            x = nn.relu(x + layer(nn.relu(layer(x))))
        return nn.Dense(10)(x.mean((1, 2)))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(32, (7, 7), 7)(jnp.moveaxis(images, 1, -1)).reshape(len(images), -1, 32)
        token = self.param("token", nn.initializers.zeros, (1, 1, 32))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            x += nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x[:, 0]))


class Field(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = jnp.sin(3 * nn.Dense(64)(x))
        return nn.Dense(3)(x)


def photograph():
    """The colour at each place of Matplotlib's sample photograph."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        colours = image.imread(file)[::2, ::2] / 255
    axes = [np.linspace(-1, 1, size) for size in colours.shape[:2]]
    places = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    order = np.random.default_rng(0).permutation(len(places))
    return from_arrays(places[order], colours.reshape(-1, 3)[order])


def waves(scale):
    x = np.random.default_rng(0).normal(size=(20_000, 6))
    return from_arrays(x, scale * np.stack([np.sin(x[:, 0] * x[:, 1]), np.abs(x[:, 2:]).max(1)], 1))


def dictionary_lstm():
    text = dictionary.characters()
    return LinenTask(LSTM(text.num_classes), text, 16, 32)


VALIDATION = {
    "Regression": lambda: (tasks.RegressionMLP(waves(1), (48, 48), 128), 400),
    "Targets in the hundreds": lambda: (tasks.RegressionMLP(waves(200), (48, 48), 128), 400),
    "Targets in the hundredths": lambda: (tasks.RegressionMLP(waves(0.02), (48, 48), 128), 400),
    "BatchNorm": lambda: (tasks.ConvNet(load("digits"), (16, 16), 32, batch_norm=True), 100),
    "Two-layer GRU": lambda: (tasks.CharGRU(width=48, depth=2, length=16, batch_size=16), 300),
    "Long run": lambda: (tasks.Autoencoder(load("digits"), (64, 32), 32, code_size=4), 2000),
}
TEST = {
    "Deep autoencoder": lambda: (
        tasks.Autoencoder(load("fashion-mnist", size=14), (256, 128, 64), 256, code_size=16),
        300,
    ),
    "ResNet": lambda: (LinenTask(ResNet(), load("fashion-mnist", size=14), 32), 300),
    "Tied GPT": lambda: (tasks.GPT(dictionary.characters(), width=48, length=32), 300),
    "Vision transformer": lambda: (LinenTask(ViT(), load("fashion-mnist"), 32), 300),
    "LSTM": lambda: (dictionary_lstm(), 300),
    "Photograph": lambda: (LinenTask(Field(), photograph(), 512, likelihood=lopt.Normal), 500),
    "Classifier": lambda: (tasks.ImageMLP(load("fashion-mnist", size=14), (128, 128), 128), 500),
}
