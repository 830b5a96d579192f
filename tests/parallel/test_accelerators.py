"""What a CPU can check of accelerators: their branches of `backend`, and that the steps lower."""

import re

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt.parallel import backend
from lopt.unrolls import descent
from tests.curvature.helpers import flat

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.skipif(not backend.on_cpu(), reason="A real accelerator runs the other tests."),
]


def task():
    return lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=[6], batch_size=8)


def outer_step():
    unroll = lopt.InnerTraining(task(), lopt.ConstantSchedule(3))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "devices")
    trainer = lopt.Trainer(lopt.PES(unroll, num_tasks=3, window=4), optax.sgd(1.0), mesh)
    start = trainer.init(lopt.MLPOptimizer(4, 1, 0.1, key=jr.key(0)), jr.key(1))
    arrays, rest = eqx.partition(start, eqx.is_array)
    return lambda x: eqx.filter(trainer.step(eqx.combine(x, rest))[0].meta, eqx.is_array), arrays


def training(optimizer):
    problem = task()

    def run(seed):
        key = jr.wrap_key_data(seed)
        arrays, rest = eqx.partition(descent.start(optimizer, problem, 6, key), eqx.is_array)

        def advance(arrays, key):
            state = descent.step(optimizer, problem, eqx.combine(arrays, rest), key)[0]
            return eqx.filter(state, eqx.is_array), None

        return jax.lax.scan(advance, arrays, jr.split(key, 6))[0].model

    return run, jr.key_data(jr.key(0))


STEPS = {
    "meta-training": outer_step,
    "v2": lambda: training(lopt.pretrained("v2")),
    "K-FAC": lambda: training(
        lopt.KFAC("adaptive", "adaptive", 1.0, adapt_damping=True, burn_in=1)
    ),
}


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    def switch():
        jax.clear_caches()
        monkeypatch.setattr(backend, "on_cpu", lambda: False)

    yield switch
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_an_accelerators_branches_give_the_same_result_and_lower_with_no_callback(
    name, as_on_an_accelerator
):
    function, argument = STEPS[name]()
    expected = jax.jit(function)(argument)
    as_on_an_accelerator()
    np.testing.assert_allclose(flat(jax.jit(function)(argument)), flat(expected), 1e-3, 1e-4)
    flattened = jax.jit(
        lambda *x: jax.tree.leaves(function(jax.tree.structure(argument).unflatten(x)))
    )
    for platform in "cuda", "tpu":
        exported = jax.export.export(flattened, platforms=[platform])(*jax.tree.leaves(argument))
        assert not re.search(
            r"custom_call @\w*(callback|lapack)|stablehlo\.(send|recv|infeed|outfeed)",
            exported.mlir_module(),
        )
