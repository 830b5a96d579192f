"""The size of the state, and that it goes wherever the parameters go."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import lopt
from lopt._pretrained.moments import choose_layout
from lopt.features.tensor_layout import TensorLayout
from tests.optimizers.support import assert_close, draw

pytestmark = pytest.mark.usefixtures("standard_promotion")
SIDES = st.integers(1, 64) | st.integers(1, 20_000)


def shaped(shapes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def size_of(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


def numbers_for_each(params, **settings):
    state = jax.eval_shape(lopt.pretrained(**settings).init, params)
    return size_of(state) / size_of(params)


@given(SIDES, SIDES, st.booleans(), st.integers(1, 9000))
def test_any_matrix_keeps_at_most_four_numbers_an_entry(rows, columns, is_table, max_side):
    layout = choose_layout(TensorLayout((rows, columns), "rc", "", is_table), max_side)
    assert layout.record_size <= 3 * rows * columns or rows * columns < 5
    assert max(layout.blocks) <= max_side
    assert rows % layout.blocks[0] == columns % layout.blocks[1] == 0


def test_llama_keeps_two_numbers_a_parameter_and_its_adapters_at_most_four():
    layer = {"query": (4096, 4096), "key": (1024, 4096), "up": (14336, 4096), "norm": (4096,)}
    assert numbers_for_each(shaped(layer | {"embedding": (128_256, 4096)})) < 2.0001
    assert numbers_for_each(shaped({"down": (8, 768), "up": (768, 8), "wide": (8, 4096)})) <= 4


def test_the_summary_gives_each_reading_and_the_true_size_of_the_state():
    params = shaped({"bias": (12,), "embedding": (12, 4), "experts": (3, 2000, 8), "w": (8, 32)})
    optimizer = lopt.pretrained(axes={"*experts*": "src"})
    *lines, total = (" ".join(line.split()) for line in optimizer.summary(params).splitlines())
    assert lines[1:] == [
        "['bias'] (12,) r 1 vector of 12 36 named bias",
        "['embedding'] (12, 4) rc 1 table of 12 by 4, columns rotated 96 named embedding",
        "['experts'] (3, 2000, 8) src 3 matrices of 2000 by 8, columns rotated 96,000 "
        "axes['*experts*']",
        "['w'] (8, 32) rc 1 matrix of 8 by 32, rows rotated, columns rotated in blocks of 16 "
        "1,024 its shape",
    ]
    state = jax.eval_shape(optimizer.init, params)
    size = size_of((state.momentum, state.records))
    assert total.startswith(f"48,316 parameters. The state has {size:,} numbers")


def test_optax_finds_the_parts_of_the_state_that_go_with_each_parameter():
    optimizer, specs = lopt.to_optax(lopt.pretrained(), 9), {"w": P(None, "x"), "b": P("x")}
    state = jax.eval_shape(optimizer.init, shaped({"w": (4, 6), "b": (6,)}))
    found = optax.tree_map_params(
        optimizer, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
    )
    assert found.momentum == found.records == specs and found.timetable.step == P()


@pytest.mark.heavy
def test_the_state_is_sharded_by_the_boxes_of_flaxs_parameters():
    layer = nn.Dense(64, False, kernel_init=nn.with_partitioning(nn.initializers.ones, ("x", "y")))
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))

    def init():
        return lopt.to_optax(lopt.pretrained()).init(layer.init(jr.key(0), jnp.ones((1, 64))))

    state = jax.jit(init, out_shardings=nn.get_sharding(jax.eval_shape(init), mesh))()
    held = sum(x.addressable_data(0).size for x in jax.tree.leaves(state))
    assert held < 0.26 * size_of(state)


@pytest.mark.heavy
def test_a_state_goes_on_alike_if_its_keys_come_back_in_another_order():
    optimizer = lopt.pretrained()
    params, grads = (dict(enumerate(draw([(4, 4)] * 12, seed))) for seed in (0, 1))
    update = eqx.filter_jit(optimizer.update)
    state = update(params, optimizer.init(params), params)[1]

    def by_text(tree):
        return {str(key): value for key, value in tree.items()}

    renamed = state._replace(momentum=by_text(state.momentum), records=by_text(state.records))
    found = update(by_text(grads), renamed, by_text(params))[0]
    assert_close(found, by_text(update(grads, state, params)[0]), 1e-4)


@pytest.mark.parametrize("other", [{"w": (4, 6)}, {"w": (6, 4), "b": (6,)}])
def test_the_state_of_other_parameters_is_refused(other):
    optimizer, params = lopt.pretrained(), shaped({"w": (4, 6), "b": (6,)})
    with pytest.raises(ValueError, match="other parameters"):
        jax.eval_shape(
            lambda p, q: optimizer.update(p, optimizer.init(q), p), params, shaped(other)
        )


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16], ids=["bfloat16", "float16"])
def test_steps_below_a_half_precision_spacing_add_up(dtype):
    spacing = float(jnp.finfo(dtype).eps)
    optimizer = lopt.to_optax(lopt.pretrained(step_scale=0.005 * spacing), 200)
    start, grad = (
        jr.uniform(jr.key(0), (6, 8), minval=1.4, maxval=1.6).astype(dtype),
        jr.normal(jr.key(1), (6, 8)),
    )

    def run(param):
        def step(carry, _):
            update, state = optimizer.update(grad.astype(dtype), *carry[::-1])
            return (optax.apply_updates(carry[0], update), state), update

        (param, _), updates = jax.lax.scan(step, (param, optimizer.init(param)), length=200)
        return np.asarray(param, np.float32), updates

    (half, _), (exact, updates) = run(start), run(start.astype(jnp.float32))
    assert abs(updates).max() < spacing / 2 < abs(exact - start).max() / 4
    assert abs(half - exact).max() < 0.55 * spacing


@pytest.mark.heavy
def test_no_device_repeats_anothers_factorisation():
    mesh, optimizer = (
        jax.sharding.Mesh(np.array(jax.devices()[:4]), "x"),
        lopt.to_optax(lopt.pretrained()),
    )
    params, grads = (draw([(16, 16)] * 8, seed) for seed in (0, 1))
    arguments = grads, optimizer.init(params), params
    sharded = jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, P(*["x"][: x.ndim]))), arguments
    )
    update = jax.jit(optimizer.update).lower(*sharded).compile()
    updates, state = update(*sharded)
    expected_updates, expected = jax.jit(optimizer.update)(*arguments)
    assert_close(updates, expected_updates, 1e-4)
    assert_close(state.records, expected.records, 1e-3)
    assert all(x.addressable_data(0).size * 4 == x.size for x in state.records)
    # Each side has 8 bases. A device loops over its own share, and factorises one at a time.
    loops = re.findall(r"while\(.*shard_map.*known_trip_count.:..n.:.(\d+)", update.as_text())
    assert loops == ["2", "2"]
