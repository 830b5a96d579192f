"""What has weight zero is absent: a padded batch gives the statistics of the plain one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import lopt
from lopt.kfac.curvature.estimation import MODES
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.shards import BatchShards
from tests.devices import first_devices
from tests.kfac.curvature import models, test_curvature
from tests.kfac.curvature.helpers import assert_close, dense, kfac, statistics, train
from tests.kfac.curvature.models import KEY, Case, drawn, linear, normal, tokens
from tests.marks import slow_except

pytestmark = pytest.mark.usefixtures("x64")

ADAPTIVE = {"rate": "adaptive", "momentum": "adaptive", "adapt_damping": True}


def pad(array, filler, axis, count=2):
    widths = [(0, count * (i == axis)) for i in range(np.ndim(array))]
    return np.pad(array, widths, constant_values=filler)


def scale_passes(found, factor):
    return [(inputs, factor * np.asarray(passes)) for inputs, passes in found]


def last_position_only():
    """Most rows reach no output. Without padding they count, so with it they must too."""
    return Case(linear(4, 2), lambda f, x: jax.vmap(f)(x)[-1], normal(3, 5, 4), "Kb")


@pytest.mark.parametrize(
    "make",
    slow_except(
        [last_position_only, models.convolution],
        [last_position_only, *models.CASES],
    ),
)
def test_padded_examples_only_rescale_the_pass_statistics(make):
    case = make()

    def predict(params, batch, key):
        z = case.outputs(params, batch[0])
        return lopt.Normal(z, batch[1], 1.0, weight=jnp.expand_dims(batch[2], range(1, z.ndim)))

    x, y = case.batch
    padded = pad(x, 1, 0), pad(y, np.nan, 0), pad(np.ones(3), 0, 0)
    expected = statistics(case.params, case.predict, case.batch, "fisher_empirical")
    found = statistics(case.params, predict, padded, "fisher_empirical")
    assert_close(found, scale_passes(expected, 3 / 5))


@pytest.mark.heavy
@pytest.mark.parametrize("mode", slow_except(["ggn_exact"], MODES))
def test_every_mode_and_likelihood_leaves_padded_examples_out(mode):
    """JAX draws the same numbers for the first examples however many follow."""

    def predict(params, batch, key):
        z, weight = test_curvature.heads(params, batch[0]), batch[4]
        return (
            lopt.Categorical(z[:, :3], batch[1], weight=weight),
            lopt.Bernoulli(z[:, 3], batch[2], weight=weight),
            lopt.Normal(z[:, 4], batch[3], z[:, 5], weight=weight),
        )

    params, batch = test_curvature.three_heads()
    fillers = 3, -100, np.inf, np.nan, 0
    padded = [pad(x, filler, 0) for x, filler in zip((*batch, np.ones(2)), fillers, strict=True)]
    expected = statistics(params, test_curvature.predict_heads, batch, mode)
    assert_close(statistics(params, predict, padded, mode), scale_passes(expected, 1 / 2))


# Each of these returns parameters, and a function of them, one sequence and its mask.


def tokenwise():
    """An embedding, a norm, a weight that is used twice, and a generic leaf."""

    def apply(p, x, mask):
        def one(token):
            return p[2](jnp.tanh(p[2](p[1](p[0][token])))) * jnp.exp(p[3])

        return jax.vmap(one)(jnp.argmax(x, 1))

    return (normal(4, 3), drawn(lambda key: eqx.nn.LayerNorm(3)), linear(3, 3), normal()), apply


def causal_attention():
    """The first query has one key, so its cotangent cancels."""
    layer = drawn(lambda key: eqx.nn.MultiheadAttention(2, 4, key=key))
    return layer, lambda f, x, mask: f(x, x, x, mask=np.tri(len(x), dtype=bool))


def softmax_with_its_own_derivative():
    """As `causal_attention`, with the form of softmax that is the default from JAX 0.12.2."""
    layer, apply = causal_attention()
    return layer, jax.softmax_custom_jvp(True)(apply)


def additive_key_mask():
    """The padded keys and values reach no output at all."""

    def apply(p, x, mask):
        scores = (x @ p[0]) @ (x @ p[1]).T + jnp.where(mask, 0.0, -1e9)[None]
        return jax.jit(jax.nn.softmax)(scores) @ (x @ p[2])

    return [normal(4, 2, seed=seed) for seed in range(3)], apply


def masked_convolution():
    def apply(p, x, mask):
        hidden = p[0][jnp.argmax(x, 1)] * mask[:, None].astype(float)
        return p[1](hidden.T).T

    return (normal(4, 2), drawn(lambda key: eqx.nn.Conv1d(2, 3, 3, padding=1, key=key))), apply


def masked_recurrence():
    """It runs backwards, so the padding comes first and only the mask keeps it out."""

    def apply(cell, x, mask):
        def advance(h, inputs):
            return (jnp.where(inputs[1], cell(inputs[0], h), h),) * 2

        return lax.scan(advance, jnp.zeros(3), (x, mask), reverse=True)[1]

    return drawn(lambda key: eqx.nn.GRUCell(4, 3, key=key)), apply


def scanned_layers():
    def apply(weights, x, mask):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0]

    return normal(2, 4, 4), apply


def dead_units():
    """With one unit to a layer, most of the real rows have a cotangent of zero."""

    def apply(p, x, mask):
        a, b, c, d = (x @ w for w in p)
        gated = c * (c > 0).astype(float)
        return jax.nn.relu(a) + jnp.where(b > 0, b, 0) + gated + jnp.tanh(1e3 * d)

    return [normal(4, 1, seed=seed) for seed in range(4)], apply


def head_at_zero():
    return [normal(4, 3), jnp.zeros((3, 2))], lambda p, x, mask: jnp.tanh(x @ p[0]) @ p[1]


def complex_signal():
    def apply(w, x, mask):
        return jnp.abs(jnp.fft.fft(x) @ w.astype(complex))

    return normal(4, 2), apply


def on_sequences(apply):
    def predict(params, batch, key):
        x, y, mask = batch
        z = jax.vmap(apply, (None, 0, 0))(params, x, mask)
        return lopt.Bernoulli(z, jnp.broadcast_to(y[..., None], z.shape), weight=mask[..., None])

    return predict


@pytest.mark.heavy
@pytest.mark.parametrize(
    "make",
    slow_except(
        [tokenwise, causal_attention, dead_units, head_at_zero],
        [
            tokenwise,
            causal_attention,
            softmax_with_its_own_derivative,
            additive_key_mask,
            masked_convolution,
            masked_recurrence,
            scanned_layers,
            dead_units,
            head_at_zero,
            complex_signal,
        ],
    ),
)
def test_padded_positions_change_no_statistic(make):
    params, apply = make()
    plain = normal(3, 4, 4), np.asarray(tokens(3, 4, size=2), float), np.ones((3, 4), bool)
    padded = [pad(x, filler, 1) for x, filler in zip(plain, (3, np.nan, False), strict=True)]
    found, expected = (
        statistics(params, on_sequences(apply), batch, "fisher_empirical")
        for batch in (padded, plain)
    )
    assert_close(found, expected)


def test_padding_that_reaches_a_weighted_output_is_present():
    def predict(p, batch, key):
        # The batch and the positions are one axis for the first layer.
        h = (batch[0].reshape(-1, 4) @ p[0]).reshape(len(batch[0]), -1, 2)
        window = h + jnp.pad(h[:, 1:], ((0, 0), (0, 1), (0, 0)))
        return lopt.Normal(window @ p[1], weight=batch[1][..., None])

    x, lengths = np.asarray(normal(3, 5, 4)), np.array([[1], [3], [5]])
    w, mask = np.asarray(normal(4, 2)), np.arange(5) < lengths
    (first, _), (second, _) = statistics([w, normal(2, 2)], predict, (x, mask), "fisher_exact")
    reached, window = x[np.arange(5) <= lengths], ((x + pad(x[:, 1:], 0, 1, 1)) @ w)[mask]
    assert_close((first, second), (reached.T @ reached / 11, window.T @ window / 9))


def regression(w, batch, key):
    """Two heads, which form one stack."""
    z = jnp.einsum("bhi,hio->bho", batch[0], w)
    return lopt.Normal(jnp.tanh(z), batch[1], weight=batch[2][..., None])


def regression_data():
    return normal(2, 3, 2), (normal(5, 4, 2, 3), normal(5, 4, 2, 2), np.ones((5, 4, 2)))


@pytest.mark.heavy
def test_a_head_or_a_batch_with_no_weight_leaves_its_statistics_alone():
    w, (x, y, weight) = regression_data()
    weight[1:, :, 1], weight[2:] = 0, 0
    optimizer = kfac(adapt_damping=True, curvature_ema=1)
    _, state, stats = train(optimizer, w, regression, (x, y, weight))
    rows = np.asarray(x[:2, :, 0]).reshape(8, 3), np.asarray(x[0, :, 1])
    assert_close(dense(state.average.statistics[0][0]), [a.T @ a / len(a) for a in rows])
    assert state.average.weight == 2
    assert_close(stats.damping, np.full(5, 0.1))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "how", slow_except(["shard_map"], ["one device", "shard_map", "vmap", "auto", "explicit"])
)
def test_an_adaptive_run_with_padded_examples_equals_the_plain_one(how):
    """With weights of B/n the mean is over the n real examples. One shard holds none of them."""
    w, batches = regression_data()
    settings = ADAPTIVE | {"mode": "fisher_exact"}
    expected = train(kfac(**settings), w, regression, batches)[:2]
    x, y, weight = batches
    padded = pad(x, 3, 1, 4), pad(y, np.nan, 1, 4), pad(2 * weight, 0, 1, 4)

    def run(w, batches):
        optimizer = kfac(**settings, axis_name="data")

        def advance(carry, batch):
            grads = jax.grad(lambda w: lax.pmean(regression(w, batch, KEY).loss(), "data"))(
                carry[0]
            )
            updates, state = optimizer.update(grads, *carry[::-1], predict=regression, batch=batch)
            return (carry[0] + updates, state), None

        state = optimizer.init(w, predict=regression, batch=[x[0] for x in batches])
        return lax.scan(advance, (w, state), batches)[0]

    types = (AxisType.Explicit if how == "explicit" else AxisType.Auto,)
    mesh = Mesh(first_devices(2), ("data",), axis_types=types)
    whole, split = PartitionSpec(), PartitionSpec(None, "data")
    if how == "one device":
        found = train(kfac(**settings), w, regression, padded)[:2]
    elif how == "shard_map":
        mapped = jax.shard_map(run, mesh=mesh, in_specs=(whole, split), out_specs=whole)
        found = jax.jit(mapped)(w, padded)
    elif how == "vmap":
        halves = [np.stack(np.split(x, 2, 1)) for x in padded]
        found = jax.jit(jax.vmap(run, (None, 0), axis_name="data"))(w, halves)
        found = jax.tree.map(lambda x: np.asarray(x)[1], found)
    else:
        sharded = jax.device_put(padded, NamedSharding(mesh, split))
        w = jax.device_put(w, NamedSharding(mesh, whole))
        with jax.set_mesh(mesh):
            found = train(kfac(**settings), w, regression, sharded)[:2]
    assert_close(found, expected, 1e-9)


@pytest.mark.slow
def test_the_gradient_of_a_padded_run_in_its_rate_equals_that_of_the_plain_one():
    w, (x, y, weight) = regression_data()

    @jax.jit
    @jax.grad
    def slope(rate, batches):
        return jnp.sum(train(kfac(rate=rate, mode="fisher_exact"), w, regression, batches)[0] ** 2)

    padded = pad(x, 3, 1, 4), pad(y, np.nan, 1, 4), pad(2 * weight, 0, 1, 4)
    assert_close(slope(0.1, padded), slope(0.1, (x, y, weight)))


@pytest.mark.parametrize(("weight", "expected"), [(1.0, False), (0.25, False), (0.0, True)])
def test_a_fixed_weight_compiles_no_search_for_padding(weight, expected):
    def predict(w, x, key):
        return lopt.Categorical(x @ w, weight=weight), lopt.Normal(x @ w)

    model = TracedModel(normal(3, 2), predict, normal(4, 3), KEY, None, BatchShards())
    assert model.may_have_padding == expected
