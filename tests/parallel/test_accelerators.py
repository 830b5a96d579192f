"""What a CPU can check of accelerators: their branches of `backend`, and that the steps lower."""

import dataclasses
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt.evaluation import seeds
from lopt.parallel import backend
from lopt.parallel.occasional_work import replace_if_due
from lopt.unrolls import descent
from tests.kfac.curvature.helpers import flat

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
    "pretrained": lambda: training(lopt.pretrained()),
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


@pytest.mark.heavy
def test_large_matrices_are_factorised_one_at_a_time_and_small_ones_together(as_on_an_accelerator):
    as_on_an_accelerator()
    params = [jax.ShapeDtypeStruct(x, jnp.float32) for x in [(768, 768), (32, 32)] * 6]
    optimizer = lopt.to_optax(lopt.pretrained())
    traced = jax.jit(optimizer.update).trace(params, jax.eval_shape(optimizer.init, params), params)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    found = re.findall(r"custom_call @cu\w*geqrf\w*\(.*?: \(tensor<([\dx]+)xf32>", text)
    assert {x.removeprefix("1x") for x in found} == {"768x768", "6x32x32"}
    assert all("HIGHEST" in x for x in re.findall(r"stablehlo\.dot_general.*", text))


@pytest.mark.heavy
def test_of_staggered_problems_hardly_more_are_computed_than_are_due(as_on_an_accelerator):
    as_on_an_accelerator()
    sizes = []

    def square(x):
        return jax.pure_callback(
            lambda x: sizes.append(x.size) or x**2, x, x, vmap_method="expand_dims"
        )

    def pair(step, xs, scale=3, square=square):
        return jax.vmap(lambda x: replace_if_due(step % 7 == 0, lambda: scale * square(x), x))(xs)

    xs, steps = np.arange(32, dtype=np.float32).reshape(16, 2), np.arange(16)
    is_due = (steps % 7 == 0)[:, None]
    assert (jax.jit(jax.vmap(pair))(steps, xs) == np.where(is_due, 3 * xs**2, xs)).all()
    assert sizes == [4, 4]  # Three pairs are due, of sixteen.
    slopes = jax.grad(lambda xs: jax.vmap(lambda *x: pair(*x, square=jnp.square))(steps, xs).sum())
    assert (slopes(xs) == np.where(is_due, 6 * xs, 1)).all()


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["pretrained", "K-FAC"])
def test_staggered_optimizers_step_as_they_do_on_a_cpu(name, as_on_an_accelerator):
    kfac = lopt.KFAC(0.01, 0.9, 0.1, inverse_period=3, curvature_period=2, burn_in=1)
    optimizer, problem = lopt.pretrained() if name == "pretrained" else kfac, task()
    start, rest = eqx.partition(descent.start(optimizer, problem, 99, jr.key(0)), eqx.is_array)

    def advance(arrays):
        state = descent.step(optimizer, problem, eqx.combine(arrays, rest), jr.key(1))[0]
        return eqx.filter(state, eqx.is_array)

    states = [start]
    for step in [jax.jit(advance)] * 9:
        states.append(step(states[-1]))
    as_on_an_accelerator()
    before, after = (jax.tree.map(lambda *x: jnp.stack(x), *x) for x in (states[:-1], states[1:]))
    found = jax.jit(jax.vmap(advance))(before)
    np.testing.assert_allclose(flat(found.model), flat(after.model), 1e-3, 1e-4)


@pytest.mark.heavy
def test_evaluate_vectorises_only_as_many_seeds_as_fit(as_on_an_accelerator, monkeypatch):
    problem = lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=[64], batch_size=1024)
    runner, optimizer = (
        seeds.MultiSeedRunner(problem, 2, 8, devices=jax.devices()[:1]),
        optax.sgd(1),
    )
    expected, blocks, choose = runner.run(optimizer, jr.key(0)).loss, [], backend.problems_at_once
    monkeypatch.setattr(
        backend, "problems_at_once", lambda *x: blocks.append(choose(*x)) or blocks[-1]
    )
    for capacity, sizes in (10**9, [8]), (6 * 10**6, [2, 4]), (1, [1]):
        as_on_an_accelerator()
        monkeypatch.setattr(backend, "device_capacity", lambda _, capacity=capacity: capacity)
        np.testing.assert_allclose(runner.run(optimizer, jr.key(0)).loss, expected, 1e-5)
        assert blocks[-1] in sizes


@pytest.mark.heavy
@pytest.mark.parametrize("adapt_damping", [False, True])
def test_adaptive_kfac_does_not_take_tf32s_rounding_for_a_bad_step(adapt_damping, monkeypatch):
    """The lowering of products is patched to round their inputs, as an NVIDIA GPU's do."""
    from jax._src.interpreters import mlir
    from jax._src.lib.mlir.dialects import hlo

    rules, product = mlir._platform_specific_lowerings["cpu"], jax.lax.dot_general_p
    exact = rules[product]

    def rounded(context, *inputs, **params):
        if "HIGHEST" not in str(params["precision"]):
            inputs = (hlo.reduce_precision(x, *map(mlir.i32_attr, (8, 10))) for x in inputs)
        return exact.rule(context, *inputs, **params)

    x = jr.uniform(jr.key(0), (256, 2), minval=-1)
    model = eqx.nn.MLP(2, 1, 32, 2, jnp.tanh, key=jr.key(1))
    params, rest = eqx.partition(model, eqx.is_array)
    optimizer = lopt.KFAC("adaptive", "adaptive", 1e-5, adapt_damping=adapt_damping)
    batch = x, jnp.sin(4 * x).prod(1)[:, None]

    def predict(params, batch, key):
        return lopt.Normal(jax.vmap(eqx.combine(params, rest))(batch[0]), batch[1])

    def step(carry, key):
        loss, grads = jax.value_and_grad(lambda p: predict(p, batch, key).loss())(carry[0])
        updates, state = optimizer.update(
            grads, *carry[::-1], predict=predict, batch=batch, key=key
        )
        return (optax.apply_updates(carry[0], updates), state), loss

    monkeypatch.setitem(rules, product, dataclasses.replace(exact, rule=rounded))
    start = params, optimizer.init(params, predict=predict, batch=batch)
    (_, state), losses = jax.lax.scan(step, start, jr.split(jr.key(2), 600))
    jax.clear_caches()
    assert state.stats.skipped <= 3 and losses[-1] - losses.min() < 1e-4  # Rounding gives 1e-5.
    assert state.stats.damping < 1e-3
