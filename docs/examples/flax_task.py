"""Makes a task of a Flax NNX model, and another of a Linen model.

`FlaxTask` keeps BatchNorm's statistics, draws dropout anew at each step, and scores the model in
inference mode. These losses are likelihoods, so K-FAC can train the tasks too.
"""

import jax.random as jr
import optax
from flax import linen, nnx

import lopt


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(64, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images):
        features = self.norm(self.hidden(images.reshape(len(images), -1)))
        return self.head(self.dropout(nnx.relu(features)))


def loss(model, batch):
    images, labels = batch
    return lopt.Categorical(model(images), labels)


task = lopt.tasks.FlaxTask(Classifier, loss, lopt.datasets.load("digits"), batch_size=64)
curves = lopt.evaluate(lopt.pretrained(), task, num_steps=200, key=jr.key(0), splits=["test"])
assert curves.final["test"]["loss"].mean() < 0.2


class Network(linen.Module):
    @linen.compact
    def __call__(self, images, train):
        x = linen.Dense(32)(images.reshape(len(images), -1))
        x = linen.relu(linen.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return linen.Dense(10)(linen.Dropout(0.1, deterministic=not train)(x))


def linen_loss(model, batch, train):
    return lopt.Categorical(model(batch[0], train=train), batch[1])


flax_task = lopt.tasks.FlaxTask(Network(), linen_loss, lopt.datasets.load("digits"))
curves = lopt.evaluate(optax.adam(1e-2), flax_task, num_steps=200, key=jr.key(0), splits=["test"])
assert curves.final["test"]["loss"].mean() < 0.2
