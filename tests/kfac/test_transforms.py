"""K-FAC under vmap and grad, and on several devices."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import lopt
from lopt.kfac import Kronecker, LearnableSchedule
from tests.devices import first_devices
from tests.kfac.curvature.helpers import assert_close, dense, kfac, step, total_loss, train
from tests.kfac.curvature.models import KEY, normal, tokens
from tests.marks import slow_except

pytestmark = pytest.mark.usefixtures("x64")

ADAPTIVE = {"rate": "adaptive", "momentum": "adaptive", "adapt_damping": True}


def predict(p, batch, key):
    """A recurrent weight and its bias, a scale, and a generic leaf."""
    x, y = batch
    hidden = lax.scan(lambda h, _: (jnp.tanh(h @ p[0] + p[1][None]), None), x, length=2)[0]
    return lopt.Categorical(hidden * p[2][None] * jnp.exp(p[3]), y)


def params_and_batches():
    params = [normal(3, 3), normal(3), normal(3, seed=1), normal()]
    return params, (normal(6, 8, 3), tokens(6, 8, size=3))


@pytest.mark.slow
def test_vmap_gives_each_lane_its_own_run_and_inverts_only_when_due():
    inversions = []

    class CountingBlock(lopt.kfac.AbstractBlock):
        reads = "rows"
        input_statistics = Kronecker().input_statistics
        pass_statistics = Kronecker().pass_statistics
        precondition = Kronecker().precondition

        def invert(self, inputs, passes, damping):
            jax.debug.callback(lambda: inversions.append(None))
            return Kronecker().invert(inputs, passes, damping)

    params, batches = params_and_batches()
    rates, optimizer = jnp.array([0.1, 0.3]), kfac(rate=None, blocks={"dense": CountingBlock()})
    batch = batches[0][0], batches[1][0]
    # A state that is made outside the vmap has a counter for each lane, which is the hard case.
    state = optimizer.init(params, predict=predict, batch=batch)
    carry = jax.tree.map(lambda x: np.stack([x, x]), (params, state))

    def run(carry, rate):
        def body(carry, batch):
            return step(optimizer, *carry, predict, batch, rate=rate), None

        return lax.scan(body, carry, batches)[0][0]

    found = jax.block_until_ready(jax.jit(jax.vmap(run))(carry, rates))
    jax.effects_barrier()
    assert len(inversions) == 2
    for lane, rate in enumerate(rates):
        assert_close([x[lane] for x in found], train(kfac(rate=rate), params, predict, batches)[0])


@pytest.mark.slow
def test_the_gradient_in_the_rate_and_damping_equals_central_differences():
    params, batches = params_and_batches()
    schedule = LearnableSchedule(0.1, 6, 2)

    def final_loss(x):
        damping = eqx.tree_at(lambda s: s.log_values, schedule, x[1:])
        optimizer = kfac(
            rate=x[0], damping=damping, inverse_period=2, norm_constraint=0.005, burn_in=1
        )
        trained = train(optimizer, params, predict, batches)[0]
        return total_loss(trained, predict, (batches[0][0], batches[1][0]))

    both, x = jax.jit(jax.value_and_grad(final_loss)), np.array([0.1, -2.0, -3.0])
    differences = [(both(x + h)[0] - both(x - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert np.abs(differences).min() > 1e-4
    assert_close(both(x)[1], differences, 1e-8)


def products(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from products(inner)


@pytest.mark.heavy
def test_kfacs_own_products_ask_for_full_precision_and_the_models_are_left_alone():
    def predict(p, x, key):
        # The model's products, and all their derivatives, are the only ones in float32.
        hidden = jnp.tanh(x.astype(jnp.float32) @ p[0].astype(jnp.float32))
        return lopt.Normal((hidden @ p[1].astype(jnp.float32)).astype(float), x)

    params, x = [normal(3, 4), normal(4, 3)], normal(5, 2, 3)

    def size_of_step(damping):
        optimizer = kfac(**ADAPTIVE, damping=damping, blocks={"[1]": "diagonal"})
        state = optimizer.init(params, predict=predict, batch=x)
        return jnp.sum(optimizer.update(params, state, params, predict=predict, batch=x)[0][0])

    with jax.default_matmul_precision(None):
        found = products(jax.make_jaxpr(jax.grad(size_of_step))(0.1).jaxpr)
    asked = [(eqn.outvars[0].aval.dtype.name, eqn.params["precision"]) for eqn in found]
    full = (lax.Precision.HIGHEST,) * 2
    assert set(asked) == {("float32", None), ("float32", full), ("float64", full)}
    # To see what rounding does to the loss takes one pass for the step, and one for the damping.
    assert asked.count(("float32", full)) == 4


def on_shards(optimizer, params, batches, state):
    """As `train`, for the part of each batch that this device holds."""

    def body(carry, batch):
        params, state = carry
        grads = jax.grad(lambda p: lax.pmean(total_loss(p, predict, batch), "data"))(params)
        updates, state = optimizer.update(grads, state, params, predict=predict, batch=batch)
        return (eqx.apply_updates(params, updates), state), None

    return lax.scan(body, (params, state), batches)[0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "how", slow_except(["shard_map"], ["shard_map", "vmap", "unchecked shard_map", "pmap"])
)
def test_two_shards_of_a_named_axis_equal_one(how):
    params, batches = params_and_batches()
    settings = ADAPTIVE | {"mode": "fisher_exact"}
    optimizer = kfac(**settings, axis_name="data")
    state = optimizer.init(params, predict=predict, batch=(batches[0][0], batches[1][0]))

    def run(params, state, batches):
        return on_shards(optimizer, params, batches, state)

    if "shard_map" in how:
        whole, mesh = PartitionSpec(), Mesh(first_devices(2), ("data",))
        specs = {"in_specs": (whole, whole, PartitionSpec(None, "data")), "out_specs": whole}
        mapped = jax.shard_map(run, mesh=mesh, check_vma=how == "shard_map", **specs)
        found = jax.jit(mapped)(params, state, batches)
    else:
        halves = jax.tree.map(lambda x: np.stack(np.split(np.asarray(x), 2, 1)), batches)
        mapped = getattr(jax, how)(run, axis_name="data", in_axes=(None, None, 0))
        found = (jax.jit(mapped) if how == "vmap" else mapped)(params, state, halves)
        found = jax.tree.map(lambda x: np.asarray(x)[1], found)
    assert_close(found, train(kfac(**settings), params, predict, batches)[:2], 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_gives_the_same_run_even_when_sampling(axis_type):
    params, batches = params_and_batches()
    mesh = Mesh(first_devices(2), ("data",), axis_types=(axis_type,))
    sharded = jax.device_put(batches, NamedSharding(mesh, PartitionSpec(None, "data")))
    with jax.set_mesh(mesh):
        found = train(kfac(**ADAPTIVE), params, predict, sharded)
    assert len(found[0][0].sharding.device_set) == 2
    assert_close(found, train(kfac(**ADAPTIVE), params, predict, batches), 1e-9)


def test_each_shard_samples_its_own_targets():
    def predict(w, x, key):
        return lopt.Normal(x @ w)

    def output_factor(x):
        optimizer, w = kfac(axis_name="data"), normal(3, 5)
        state = optimizer.init(w, predict=predict, batch=x)
        _, state = optimizer.update(w, state, w, predict=predict, batch=x, key=KEY)
        return dense(state.average.statistics[0][1])

    g = jax.jit(jax.vmap(output_factor, axis_name="data"))(np.ones((3, 1, 3)))
    assert np.linalg.matrix_rank(g[0, 0]) == 3
