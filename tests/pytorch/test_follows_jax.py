"""The PyTorch optimizer takes the steps of the JAX one."""

import re

import equinox as eqx
import jax
import numpy as np
import pytest
import torch

import lopt
from lopt.torch import Pretrained
from tests.pytorch.support import DEVICE

# Each kind of tensor: its shape, and how JAX is told to read it.
KINDS = {
    "scalar": ((), ""),
    "bias": ((7,), "r"),
    "square": ((6, 6), "rc"),
    "twin": ((6, 6), "rc"),
    "wide": ((3, 9), "rc"),
    "column": ((5, 1), "rc"),
    "long": ((820, 4), "rc"),
    "kernel": ((5, 2, 3, 3), "rccc"),
    "experts": ((2, 5, 4), "src"),
    "embedding": ((30, 5), "rc"),
}
LARGE = {"large": ((256, 260), "rc")}


def draw(kinds, seed):
    """Rows and columns of unequal sizes, which leave the eigenvectors no choice."""
    random = np.random.default_rng(seed)

    def tensor(shape):
        sizes = np.prod(np.meshgrid(*(np.geomspace(1, 0.2, n) for n in shape), indexing="ij"), 0)
        return np.asarray(sizes * random.normal(size=shape), np.float32)

    return {name: tensor(shape) for name, (shape, _) in kinds.items()}


def both_runs(kinds, gradients, num_steps, cool_down=None, **settings):
    """Yields JAX's update and PyTorch's for each tensor at each step."""
    params = draw(kinds, 0)
    axes = {f"['{name}']": letters for name, (_, letters) in kinds.items() if letters != "rc"}
    ours = lopt.pretrained(axes=axes, **settings)

    def as_layers(tree):
        return {x: {"embedding" if x == "embedding" else "weight": tree[x]} for x in tree}

    state, update = ours.init(as_layers(params), num_steps=num_steps), eqx.filter_jit(ours.update)
    tensors = {
        name: torch.tensor(x, device=DEVICE, requires_grad=True) for name, x in params.items()
    }
    theirs = Pretrained(
        [(f"{name}.weight", x) for name, x in tensors.items()], num_steps, **settings
    )
    for step, grads in enumerate(gradients):
        left = np.inf if step != cool_down else 12
        if step == cool_down:
            theirs.cool_down(left)
        filled = {
            name: np.zeros_like(params[name]) if x is None else x for name, x in grads.items()
        }
        updates, state = update(
            as_layers(filled), state, as_layers(params), steps_left=np.float32(left)
        )
        updates = {name: jax.tree.leaves(layer)[0] for name, layer in updates.items()}
        for name, x in tensors.items():
            x.grad = None if grads[name] is None else torch.tensor(grads[name], device=DEVICE)
        theirs.step()
        params = jax.tree.map(lambda p, u: np.asarray(p + u), params, updates)
        yield params, {name: x.numpy(force=True).copy() for name, x in tensors.items()}


def assert_follows(kinds, gradients, *arguments, **settings):
    start = draw(kinds, 0)
    *_, (expected, found) = runs = list(both_runs(kinds, gradients, *arguments, **settings))
    for name in kinds:
        assert max(np.abs(a[name] - b[name]).max() for a, b in runs) < 1e-4, name
        moved = np.linalg.norm(expected[name] - start[name])
        assert moved > 0 and np.linalg.norm(found[name] - expected[name]) < 1e-3 * moved, name


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("num_steps", "settings"),
    [(30, {}), (None, {"cool_down": 15, "weight_decay": 0.1, "fine_tune": True, "step_scale": 3})],
)
def test_it_follows_jax_for_every_kind_of_tensor(num_steps, settings):
    gradients = [draw(KINDS, seed) for seed in range(1, 31)]
    gradients[1]["twin"] = gradients[7]["bias"] = gradients[9]["wide"] = None
    gradients[5]["square"][0, 0] = np.nan
    gradients[12]["kernel"] *= 1e12
    assert_follows(KINDS, gradients, num_steps, **settings)


@pytest.mark.slow
def test_it_follows_jax_for_a_matrix_whose_bases_are_refreshed_less_often():
    assert_follows(LARGE, [draw(LARGE, seed) for seed in range(1, 31)], 1000)


@pytest.mark.heavy
def test_it_follows_jax_where_a_wide_step_is_shortened():
    gradients = [draw(LARGE, seed)["large"] for seed in range(1, 4)]
    assert_follows(LARGE, [{"large": x[:, :2] @ x[:2]} for x in gradients], 30, max_side=1)


@pytest.mark.heavy
def test_a_run_of_low_rank_has_jaxs_losses():
    """Past 20 steps it is chaotic: a change in the last bit of `x` can double its final loss."""
    random = np.random.default_rng(0)
    x, w = random.normal(size=(8, 20)).astype(np.float32), np.ones((20, 20), np.float32) / 9
    y = random.normal(size=(8, 20)).astype(np.float32)
    ours, theirs = lopt.pretrained(), torch.tensor(w, requires_grad=True)
    state, update = ours.init({"weight": w}, num_steps=60), eqx.filter_jit(ours.update)
    optimizer, losses = Pretrained([theirs], 60), []
    for _ in range(60):
        step, state = update({"weight": x.T @ (x @ w - y)}, state, {"weight": w})
        w = w + np.asarray(step["weight"])
        theirs.grad = torch.tensor(x.T @ (x @ theirs.numpy(force=True) - y))
        optimizer.step()
        losses.append([np.sum((x @ p - y) ** 2) for p in (w, theirs.numpy(force=True))])
    expected, found = np.transpose(losses)
    np.testing.assert_allclose(found[:20], expected[:20], rtol=2e-3)
    assert max(expected[-1], found[-1]) < expected[0] / 100


def test_its_summary_and_its_metrics_read_as_jaxs_do():
    shapes = {"bias": (12,), "experts": (3, 20, 8), "kernel": (3, 3, 4, 16), "other": (40, 2, 8)}
    params = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    ours = lopt.pretrained()
    theirs = Pretrained([(x, torch.tensor(p, requires_grad=True)) for x, p in params.items()])

    def readings(summary):
        return [re.split(r"\s\s+", line)[1:4] for line in summary.splitlines()[:-1]]

    assert readings(theirs.summary()) == readings(ours.summary(params))
    with pytest.warns(UserWarning, match="By their shapes alone"):
        assert theirs.metrics().keys() == ours.metrics(ours.init(params)).keys()
