"""Trains only a model's head with K-FAC.

`optax.multi_transform` and `optax.masked` hide the frozen parameters from K-FAC, but `predict`
needs their values. So the whole tree goes in `all_params`, both at the start and in every `update`.
The same argument fills in the `None`s that `eqx.partition` leaves.
"""

import jax
import jax.random as jr
import optax

import lopt

data = lopt.datasets.load("digits")
example = data.sample(jr.key(0), 128)
kfac = lopt.KFAC(rate=0.03, momentum=0.9, damping=0.03, norm_constraint=0.01)

params = {"body": jr.normal(jr.key(2), (64, 32)) / 8, "head": jax.numpy.zeros((32, 10))}


def two_layers(params, batch, key):
    x, y = batch
    return lopt.Categorical(jax.nn.relu(x.reshape(len(x), -1) @ params["body"]) @ params["head"], y)


on_head = lopt.to_optax(kfac, predict=two_layers, batch=example, all_params=params)
optimizer = optax.multi_transform(
    {"train": on_head, "hold": optax.set_to_zero()}, {"body": "hold", "head": "train"}
)
state = optimizer.init(params)
grads = jax.grad(lambda p: two_layers(p, example, None).loss())(params)
updates, state = optimizer.update(grads, state, params, batch=example, all_params=params)
