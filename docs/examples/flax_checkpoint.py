"""Trains a Flax NNX model with the pretrained optimizer, and resumes it from Orbax.

The optimizer's state holds only arrays, so the restored run goes on as if it had never stopped.
"""

from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx

import lopt

data = lopt.datasets.load("digits")


def start():
    rngs = nnx.Rngs(0)
    network = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs))
    transformation = lopt.to_optax(lopt.pretrained("v3"), num_steps=200)
    return network, nnx.Optimizer(network, transformation, wrt=nnx.Param)


@nnx.jit
def train_step(network, optimizer, x, y):
    def loss(network):
        logits = network(x.reshape(-1, 64))
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    optimizer.update(network, nnx.grad(loss)(network))


def train(network, optimizer, until):
    for step in range(int(optimizer.step[...]), until):
        train_step(network, optimizer, *data.sample(jax.random.key(step), 64))


run, folder = start(), Path("checkpoint").absolute()
train(*run, until=100)
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder, nnx.state(run), force=True)

resumed = start()  # Later, perhaps in another process.
with ocp.StandardCheckpointer() as checkpointer:
    nnx.update(resumed, checkpointer.restore(folder, nnx.state(resumed)))
train(*resumed, until=200)

train(*run, until=200)  # The run that never stopped ends with the same weights.
assert (resumed[0].layers[0].kernel[...] == run[0].layers[0].kernel[...]).all()
