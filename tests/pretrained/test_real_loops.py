"""The pretrained optimizer in others' models and loops: layouts, meshes, precisions and files."""

import warnings

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lopt
from tests.marks import slow_except
from tests.optimizers.support import array, assert_close, draw, perturb_weights, replay

pytestmark = pytest.mark.usefixtures("standard_promotion")
STEPS, LAYERS = 6, 3


def random_weights(**settings):
    return perturb_weights(lopt.AutoSoap(**settings), 0.3)


def drawn_like(tree, seed, *leading):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(draw([x.shape for x in leaves], seed, *leading, scale=0.2))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x = nn.Conv(4, (3,), feature_group_count=4)(nn.Dense(4, use_bias=False)(x))
        return x * self.param("gain", nn.initializers.ones, (4,)), None


def linen_scan():
    blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS)
    return blocks().init(jr.key(0), jnp.zeros((1, 5, 4)), None)


def equinox_vmap():
    def make(key):
        return eqx.nn.Conv1d(4, 4, 3, groups=4, key=key), eqx.nn.Linear(2, 5, key=key), jnp.ones(4)

    return eqx.filter_vmap(make)(jr.split(jr.key(0), LAYERS))


def nnx_vmap():
    def make(key):
        return nnx.Sequential(
            nnx.Linear(2, 5, rngs=nnx.Rngs(key)), nnx.Embed(6, 2, rngs=nnx.Rngs(key))
        )

    return nnx.state(nnx.vmap(make)(jr.split(jr.key(0), LAYERS)), nnx.Param)


@pytest.mark.heavy
@pytest.mark.parametrize("make", slow_except([equinox_vmap], [linen_scan, equinox_vmap, nnx_vmap]))
def test_a_stacked_layer_gets_the_update_that_its_parts_get_apart(make):
    shapes = jax.eval_shape(make)
    params, grads = drawn_like(shapes, 0), drawn_like(shapes, 1, STEPS)

    def layers(tree, axis):
        return [
            jax.tree.map(lambda x, i=i: array(np.asarray(x).take(i, axis)), tree)
            for i in range(LAYERS)
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        together = replay(random_weights(), params, grads, None, 50)
        apart = replay(random_weights(), layers(params, 0), layers(grads, 1), None, 50)
    assert_close(layers(together, 1), apart, 1e-3)


@pytest.mark.heavy
def test_axes_choose_the_matrices_in_any_order_and_a_transpose_changes_nothing():
    [tensor], [grad] = draw([(2, 3, 4, 5)], 0), draw([(2, 3, 4, 5)], 1, STEPS)

    def as_matrix(x):
        """The last of the stack, with its columns first."""
        return (
            np.asarray(x)[..., -1, :, :]
            .swapaxes(-1, -2)
            .swapaxes(-2, -3)
            .reshape(*x.shape[:-4], 5, 8)
        )

    params, grads = ({"odd": x, "plain": array(as_matrix(x))} for x in (tensor, grad))
    updates = replay(random_weights(axes={"*odd*": "rsrc"}), params, grads, None, 50)
    assert_close(as_matrix(updates["odd"]), updates["plain"], 1e-3)


def test_a_guess_that_could_mix_layers_warns_once_and_axes_settle_it():
    params = {name: jax.ShapeDtypeStruct((12, 4, 6), jnp.float32) for name in "ab"}

    def start(optimizer):
        jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), params)

    with pytest.warns(UserWarning, match=r"\['a'\] \(12, 4, 6\) as 'rcc'.*Pass `axes`") as warned:
        start(lopt.pretrained())
    assert len(warned) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        start(lopt.pretrained(axes={"*": "src"}))


def test_tensors_of_one_shape_share_one_copy_of_the_rule():
    def count_products(layers):
        optimizer, params = (
            lopt.pretrained(),
            [jax.ShapeDtypeStruct((300, 400), jnp.float32)] * layers,
        )
        jaxpr = jax.make_jaxpr(lambda p: optimizer.update(p, optimizer.init(p), p))(params)
        return str(jaxpr).count("dot_general")

    assert 0 < count_products(12) == count_products(2)


SHAPES = {"b": (16,), "experts": (4, 8, 6), "v": (8, 16), "w": (8, 16)}
LAYOUTS = {
    "alike": {"b": P("y"), "experts": P("x", "y"), "v": P("x", "y"), "w": P("x", "y")},
    "mixed": {"b": P(), "experts": P(None, None, "x"), "v": P(None, "x"), "w": P(("x", "y"))},
}


@pytest.mark.heavy
@pytest.mark.parametrize("layout", slow_except(["mixed"], LAYOUTS))
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_get_one_devices_update_and_a_sharded_state(kind, layout):
    params = dict(zip(SHAPES, draw(SHAPES.values(), 0), strict=True))
    grads = drawn_like(params, 1, STEPS)
    expected = replay(random_weights(), params, grads, None, 50)
    optimizer, mesh = (
        lopt.to_optax(random_weights(), 50),
        jax.make_mesh((2, 2), ("x", "y"), (kind, kind)),
    )
    shardings = {name: NamedSharding(mesh, spec) for name, spec in LAYOUTS[layout].items()}

    @jax.jit
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, updates

    def share_on_one_device(state):
        leaves = [x for x in jax.tree.leaves(state) if x.ndim]
        return sum(x.addressable_data(0).size for x in leaves) / sum(x.size for x in leaves)

    with jax.set_mesh(mesh):
        params = jax.device_put(params, shardings)
        state = first = optimizer.init(params)
        for grad in zip(*jax.device_get(grads).values(), strict=True):
            grad = jax.device_put(dict(zip(SHAPES, grad, strict=True)), shardings)
            params, state, updates = step(params, state, grad)
    assert_close(updates, jax.tree.map(lambda x: x[-1], jax.device_get(expected)), 1e-3)
    assert max(map(share_on_one_device, (first, state))) <= {"alike": 0.26, "mixed": 0.55}[layout]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "make",
    [lambda: lopt.to_optax(lopt.pretrained("v1"), 50), lambda: lopt.soap(0.1)],
    ids=["v1", "SOAP"],
)
def test_the_others_work_on_explicit_axes_too(make):
    params = dict(zip(SHAPES, draw(SHAPES.values(), 0), strict=True))
    first_update = jax.jit(lambda p: make().update(p, make().init(p), p)[0])
    expected = first_update(params)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        assert_close(first_update(jax.device_put(params, LAYOUTS["mixed"])), expected, 1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", slow_except([jnp.bfloat16], [jnp.float32, jnp.bfloat16]))
def test_accumulated_gradients_give_the_update_of_their_mean(dtype):
    shapes = [(5, 7), (4,)]
    params, grads = draw(shapes, 0, dtype=dtype), draw(shapes, 1, STEPS, 2)
    grads = [np.round(4 * np.asarray(x)) / 4 for x in grads]  # Their means are exact in bfloat16.
    accumulating = optax.MultiSteps(
        lopt.to_optax(random_weights(), 50), 2
    ).gradient_transformation()
    halves = [array(x.reshape(-1, *x.shape[2:]), dtype) for x in grads]
    ours = replay(lopt.FromOptax(accumulating), params, halves)
    expected = replay(random_weights(), params, [array(x.mean(1), dtype) for x in grads], None, 50)
    assert not any(np.any(np.float32(x)[::2]) for x in ours)
    assert_close(
        [np.float32(x)[1::2] for x in ours], expected, 1e-2 if dtype == jnp.bfloat16 else 1e-3
    )


def through_flax(state, like, folder):
    return flax.serialization.from_bytes(like, flax.serialization.to_bytes(state))


def through_orbax(state, like, folder):
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", like)


@pytest.mark.heavy
@pytest.mark.parametrize("store", [through_flax, through_orbax])
def test_a_checkpoint_carries_on_exactly(store, tmp_path):
    optimizer, params = (
        lopt.to_optax(lopt.pretrained()),
        {"embedding": jnp.ones((6, 3)), "b": jnp.ones(3)},
    )
    update = jax.jit(optimizer.update)
    state = update(drawn_like(params, 0), optimizer.init(params), params, steps_left=9)[1]
    restored = store(state, optimizer.init(params), tmp_path)
    assert_close(*(update(drawn_like(params, 1), x, params) for x in (restored, state)), 0)


@pytest.mark.heavy
def test_nnxs_own_optimizer_trains_with_it_and_cools_it_down():
    model, x = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), draw([(16, 3)], 0)[0]
    optimizer = nnx.Optimizer(model, lopt.to_optax(lopt.pretrained()), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, left):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x[:, :2]) ** 2))(model)
        optimizer.update(model, grads, steps_left=left)
        return loss

    losses = [step(model, optimizer, left) for left in range(150, 0, -1)]
    assert losses[-1] < 1e-4 * losses[0]


def test_a_path_from_the_summary_of_an_nnx_state_serves_under_nnxs_optimizer():
    model = nnx.Dict(experts=nnx.Param(jnp.ones((12, 4, 6))))
    path = lopt.pretrained().summary(nnx.state(model)).splitlines()[1].split()[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # There is one if the axes are guessed.
        nnx.Optimizer(model, lopt.to_optax(lopt.pretrained(axes={path: "src"})), wrt=nnx.Param)
