"""Test tasks that lopt's authors did not write: those of `visualbench`, most of them on MNIST-1D.

    pip install torch visualbench mnist1d

The data, the models and the losses are the packages' own, and PyTorch computes the gradients. A
kernel is shown to every optimizer as a matrix of its outputs by all else, as is usual for Muon.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import torch
import visualbench
from torch.nn import functional
from visualbench import models

import lopt

SPLITS = "train", "valid", "test"


class TorchProblem:
    """One of visualbench's problems on a data set. Half of its test rows serve for validation."""

    def __init__(self, make_benchmark, make_model, batch_size):
        torch.set_num_threads(1)
        self.make_model, self.batch_size = make_model, batch_size
        self.benchmark = make_benchmark(make_model(), batch_size=batch_size, test_batch_size=1)
        self.benchmark.set_performance_mode()
        held_out = zip(*(column.chunk(2) for column in self.benchmark._dltest.data), strict=True)
        self.splits = [self.benchmark._dltrain.data, *held_out]

    def first_weights(self, seed):
        torch.manual_seed(int(seed))
        return _by_layer({name: x.detach() for name, x in self.make_model().named_parameters()})

    def loss_and_grad(self, weights, seed, split):
        tensors = dict(self.benchmark.model.named_parameters())
        with torch.no_grad():
            for name, tensor in tensors.items():
                layer, _, own_name = name.rpartition(".")
                tensor.copy_(torch.tensor(np.asarray(weights[layer][own_name])).view(tensor.shape))
        torch.manual_seed(int(seed))
        columns = self.splits[int(split)]
        rows = torch.randint(len(columns[0]), (self.batch_size,))
        self.benchmark.batch = [column[rows] for column in columns]
        loss = self.benchmark.get_loss()
        grads = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
        # For a complex parameter, JAX's gradient is the conjugate of PyTorch's.
        grads = {name: grad.conj_physical() for name, grad in zip(tensors, grads, strict=True)}
        return np.float32(loss.item()), _by_layer(grads)


def _by_layer(tensors):
    layers = {}
    for name, tensor in tensors.items():
        layer, _, own_name = name.rpartition(".")
        matrix = tensor.flatten(1) if tensor.ndim > 2 else tensor
        layers.setdefault(layer, {})[own_name] = matrix.numpy()
    return layers


class FromTorch(lopt.AbstractTask):
    """A `TorchProblem` as a task. A batch is the seed that draws it, and its split's number."""

    problem: TorchProblem = eqx.field(static=True)

    def init(self, key):
        like = self.problem.first_weights(0)
        return jax.pure_callback(self.problem.first_weights, like, jr.bits(key))

    def batch(self, key, split):
        return jr.bits(key), jnp.int32(SPLITS.index(split))

    def loss(self, model, batch, key):
        return _loss(self.problem, model, batch)


def _loss_and_grad(problem, weights, batch):
    return jax.pure_callback(problem.loss_and_grad, (jnp.float32(0), weights), weights, *batch)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss(problem, weights, batch):
    return _loss_and_grad(problem, weights, batch)[0]


_loss.defvjp(_loss_and_grad, lambda _, grad, scale: (jax.tree.map(scale.__mul__, grad), None))

_MNIST_1D = functools.partial(visualbench.Mnist1d, num_samples=10_000)
_SEGMENTS = functools.partial(visualbench.SynthSeg1d, criterion=functional.cross_entropy)

# The models have no dropout, since visualbench leaves it on when it scores them.
_PROBLEMS = {
    "MLP": (_MNIST_1D, lambda: models.MLP([40, 64, 96, 128, 256, 10], act_cls=torch.nn.ELU)),
    "RNN": (_MNIST_1D, lambda: models.RNN(1, 10, 40, 2, rnn=torch.nn.RNN)),
    "MobileNet": (_MNIST_1D, lambda: models.vision.MobileNet(40, 1, 10, dropout=0)),
    "SSM": (_MNIST_1D, lambda: models.ssm.SSMNet(1, 10, (16, 64), enforce_stability=True)),
    "RecurrentMLP": (_MNIST_1D, lambda: models.RecurrentMLP(40, 48, 10, n_passes=6, bn=False)),
    "Segmenter": (_SEGMENTS, lambda: models.vision.ConvNetAutoencoder(1, 1, 5, 32, (16, 24, 32))),
    "Collinear": (visualbench.Collinear, lambda: models.MLP([32, 10])),
}


def task(name, batch_size):
    return FromTorch(TorchProblem(*_PROBLEMS[name], batch_size))
