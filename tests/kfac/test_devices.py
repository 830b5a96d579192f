"""Several devices share the inversions and the state, and take the steps that one takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import lopt
from lopt.parallel import backend
from tests.benchmarks.curvature_costs import inversion_work
from tests.devices import first_devices
from tests.kfac.curvature.helpers import assert_close, kfac, step
from tests.kfac.curvature.models import normal, tokens

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.heavy]


def predict(p, batch, key):
    """A layer with a bias, a stack of three layers, and a head."""
    hidden = jnp.tanh(batch[0] @ p[0] + p[1][None])
    hidden = lax.scan(lambda hidden, weight: (jnp.tanh(hidden @ weight), None), hidden, p[2])[0]
    return lopt.Categorical(hidden @ p[3], batch[1])


def make_problem():
    params = [normal(6, 8), normal(8), normal(3, 8, 8) / 3, normal(8, 7)]
    return params, (normal(8, 6), tokens(8, size=7))


@pytest.mark.parametrize("name", ["KFAC", "pretrained"])
def test_a_sharded_state_takes_the_same_steps_and_each_inversion_is_done_once(name, tmp_path):
    optimizer = kfac(inverse_period=2) if name == "KFAC" else lopt.pretrained("kfac")
    (params, batch), mesh = make_problem(), Mesh(first_devices(4), "data")
    take_step = jax.jit(lambda carry, batch: step(optimizer, *carry, predict, batch))
    alone = params, optimizer.init(params, predict=predict, batch=batch)
    first = shared = params, lopt.kfac.shard_state(alone[1], mesh)
    split = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
    for _ in range(6):
        alone, shared = take_step(alone, batch), take_step(shared, split)
    assert_close(shared[0], alone[0], 1e-9)
    assert not np.allclose(shared[0][0], params[0])

    matrices = [x for x in jax.tree.leaves(shared[1]) if x.ndim == 3 and x.shape != (3, 8, 8)]
    assert {x.size // x.addressable_shards[0].data.size for x in matrices} == {4}
    lopt.save(tmp_path / "state.eqx", shared[1])
    assert_close(lopt.load(tmp_path / "state.eqx", like=first[1]), shared[1], 0)
    if backend.on_cpu():
        branches = inversion_work(take_step.lower(alone, split).compile())
        assert sum(branches) == 2 * 7**3 + 8 * 8**3 and max(branches) < 0.3 * sum(branches)


def test_only_a_state_of_kfac_on_automatic_axes_can_be_sharded():
    with pytest.raises(ValueError, match="holds no state of K-FAC"):
        lopt.kfac.shard_state({"w": jnp.ones(3)}, Mesh(first_devices(2), "data"))
    with pytest.raises(ValueError, match="automatic axes"):
        lopt.kfac.shard_state(None, jax.make_mesh((2,), ("data",), devices=first_devices(2)))
