"""Trains a Flax NNX model that has BatchNorm and dropout with K-FAC.

The model is split into its parameters and the rest, and put together again inside `predict`. The
rest changes at every step, so it is passed along inside the batch. K-FAC gets the same `rest` that
the gradient was computed with, so that dropout draws the same mask for both.
"""

import jax
import jax.random as jr
import optax
from flax import nnx

import lopt

data = lopt.datasets.load("digits")
example = data.sample(jr.key(0), 128)
kfac = lopt.KFAC(rate=0.03, momentum=0.9, damping=0.03, norm_constraint=0.01)


rngs = nnx.Rngs(0)
layers = nnx.Linear(64, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.relu
network = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(32, 10, rngs=rngs))
graph, params, rest = nnx.split(network, nnx.Param, ...)


def forward(params, batch):
    x, y, rest = batch
    network = nnx.merge(graph, params, rest, copy=True)
    likelihood = lopt.Categorical(network(x.reshape(-1, 64)), y)
    return likelihood, nnx.split(network, nnx.Param, ...)[2]


def predict_nnx(params, batch, key):
    return forward(params, batch)[0]


@jax.jit
def nnx_step(params, rest, state, key):
    def loss_and_rest(params):
        likelihood, new_rest = forward(params, batch)
        return likelihood.loss(), new_rest

    batch = *data.sample(key, 128), rest
    (loss, rest), grads = jax.value_and_grad(loss_and_rest, has_aux=True)(params)
    updates, state = kfac.update(grads, state, params, predict=predict_nnx, batch=batch, key=key)
    return optax.apply_updates(params, updates), rest, state, loss


state = kfac.init(params, predict=predict_nnx, batch=(*example, rest))
for key in jr.split(jr.key(1), 100):
    params, rest, state, loss = nnx_step(params, rest, state, key)
nnx.update(network, params, rest)
assert loss < 0.2
