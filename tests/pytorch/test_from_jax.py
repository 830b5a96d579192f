"""Any of lopt's optimizers takes the same steps on a PyTorch model as on its twin in Equinox."""

import copy
import io
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
import torch
from torch import nn

import lopt
from lopt.torch import FromJax
from tests.pytorch.support import flat, loss_of, network, train

pytestmark = pytest.mark.usefixtures("standard_promotion")
PUBLISHED = Path(__file__).parents[1] / "reference" / "published"


class Extrapolate(lopt.AbstractOptimizer):
    """A user's own, whose state holds the very gradient that it was given, a count and a key."""

    def init(self, params, key):
        return jax.tree.map(jnp.zeros_like, params), 0, key

    def update(self, grads, state, params):
        last, count, key = state
        updates = jax.tree.map(lambda new, old: 0.1 * (old - 2 * new) / (1 + count), grads, last)
        return updates, (grads, count + 1, key)

    def metrics(self, state):
        return {"count": state[1]}


OPTIMIZERS = {
    "own": Extrapolate,
    "pretrained": lopt.pretrained,
    "v2": lambda: lopt.pretrained("v2"),
    "Adafactor's features": lambda: lopt.AdafactorMLPOptimizer(4, key=jr.key(0)),
    "celo2": lambda: lopt.load_published("celo2", PUBLISHED / "celo2.state"),
    "velo": lambda: lopt.load_published("velo", PUBLISHED / "velo.state"),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_jax_step_for_step(name):
    key, optimizer = jr.key(0), OPTIMIZERS[name]()
    layers = [eqx.nn.Embedding(9, 4, key=key), eqx.nn.Conv1d(2, 5, 3, use_bias=False, key=key)]
    layers.append(eqx.nn.Linear(6, 7, key=key))
    model = nn.Sequential(nn.Embedding(9, 4), nn.Conv1d(2, 5, 3, bias=False), nn.Linear(6, 7))
    for p, array in zip(model.parameters(), jax.tree.leaves(layers), strict=True):
        p.data, p.grad = torch.tensor(np.asarray(array)), torch.zeros_like(p)
    theirs, random = FromJax(model, optimizer, 8), np.random.default_rng(0)
    state = optimizer.init(layers, num_steps=8, key=key)
    update = eqx.filter_jit(lambda *trees, **inputs: optimizer.update(*trees, **inputs))
    for step in range(8):
        grads = jax.tree.map(lambda x: random.normal(size=x.shape).astype(np.float32), layers)
        updates, state = update(grads, state, layers, loss=jnp.float32(3 - step / 4), num_steps=8)
        layers = eqx.apply_updates(layers, updates)
        for p, grad in zip(model.parameters(), jax.tree.leaves(grads), strict=True):
            p.grad.copy_(torch.tensor(grad))
        theirs.step(loss=3 - step / 4)
        for p, x, move in zip(
            model.parameters(), *map(jax.tree.leaves, (layers, updates)), strict=True
        ):
            np.testing.assert_allclose(p.detach(), x, 0, 1e-6 + 1e-3 * abs(move).max())


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_resumes_bit_for_bit_from_a_file_or_a_copy(dtype):
    model, file = network(dtype, "cpu"), io.BytesIO()
    train(model, optimizer := FromJax(model, Extrapolate()), range(4))
    torch.save(optimizer.state_dict(), file)
    twin, again = copy.deepcopy((model, optimizer)), copy.deepcopy(model)
    resumed = FromJax(again.parameters(), Extrapolate())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for run in (model, optimizer), twin, (again, resumed):
        train(*run, range(4, 8))
        assert torch.equal(flat(run[0]), flat(model)) and run[1].metrics() == {"count": 8}


@pytest.mark.heavy
def test_a_saved_optimizer_trains(tmp_path):
    lopt.save(tmp_path / "optimizer.eqx", lopt.LearnableAdam(0.03))
    model = network(device="cpu")
    assert train(model, FromJax(model, tmp_path / "optimizer.eqx"), range(40)) < 0.1


def test_small_steps_add_up_in_bfloat16_and_a_group_scales_them():
    params = [nn.Parameter(torch.ones(3, dtype=torch.bfloat16)) for _ in range(2)]
    groups = [{"params": params[0]}, {"params": params[1], "step_scale": 2}]
    optimizer = FromJax(groups, optax.sgd(2**-11))
    for p in params:
        p.grad = torch.ones_like(p)
    for _ in range(64):
        optimizer.step()
    assert [p[0].item() for p in params] == [1 - 2**-5, 1 - 2**-4]


@pytest.mark.heavy
def test_mistakes_get_errors_that_name_them():
    model = network(device="cpu")
    model[3].weight.requires_grad_(False)
    train(model, optimizer := FromJax(model, optax.adam(0.01)), [0])
    with pytest.raises(ValueError, match="Pass `loss=`"):
        FromJax(model, OPTIMIZERS["velo"](), 9).step()
    (other := FromJax(model, optax.sgd(0.1, 0.9))).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="made by another optimizer"):
        other.step()
    backwards = FromJax(list(model.named_parameters())[::-1], optax.adam(0.01))
    with pytest.raises(ValueError, match="in another order"):
        backwards.load_state_dict(optimizer.state_dict())
    model[3].weight.requires_grad_(True)
    loss_of(model).backward()
    with pytest.raises(ValueError, match="thawed after the first step"):
        optimizer.step()
