"""Finding the layers of a model, and choosing the block of each."""

from collections import defaultdict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import lopt
from lopt.kfac import Kronecker, Tokens
from lopt.kfac.curvature.layers import parts_of, to_leaves
from lopt.kfac.curvature.signals import squared_gradients, tapped_uses, weight_rows
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.finder.views import IrregularViewError, StridedView
from lopt.kfac.shards import BatchShards
from tests.kfac.curvature import models
from tests.kfac.curvature.helpers import arrays, assert_close, kfac
from tests.kfac.curvature.models import CASES, KEY, Case, normal

pytestmark = pytest.mark.usefixtures("x64")


def layers_of(case, **settings):
    return kfac(**settings).layers(case.params, predict=case.predict, batch=case.batch)


def block_letters(layers):
    found = defaultdict(str)
    for layer in layers:
        for leaf in layer.leaves:
            is_weight = leaf in [part.index for part in parts_of(layer)[0].leaves]
            found[leaf] += type(layer.block).__name__[0] if is_weight else "b"
    return "".join(found[leaf] for leaf in sorted(found))


@pytest.mark.parametrize("make", CASES)
def test_each_leaf_gets_its_block_and_the_signals_match_its_gradients(make):
    check_blocks_and_signals(make())


def check_blocks_and_signals(case, any_blocks=False):
    """Σ g aᵀ is the weight's cotangent, and the squares are those of the examples' gradients."""
    batch = x, v = case.batch
    layers, diagonals = layers_of(case), layers_of(case, blocks="diagonal")
    assert any_blocks or block_letters(layers) == case.blocks
    hash(layers)

    @eqx.filter_jit
    def compare(params):
        def gradient(x, v):
            return arrays(eqx.filter_grad(lambda p: jnp.vdot(case.apply(p, x), v))(params))

        per_example = jax.vmap(gradient)(x, v)
        model = TracedModel(params, case.predict, batch, KEY, None, BatchShards())
        uses = tapped_uses(model, layers + diagonals)
        _, _, records, pullback = model.tap(uses)
        gradients, cotangents = pullback([(v,)])
        records, cotangents = (dict(zip(uses, x, strict=True)) for x in (records, cotangents))

        def from_rows(rows):
            a, _ = rows.inputs(records)
            a = jax.nn.one_hot(a.indices, a.size) if isinstance(a, Tokens) else a
            return jnp.einsum("sro,sri->soi", rows.outputs(cotangents), a)

        pairs = []
        for layer in layers + diagonals:
            if layer.block.reads == "squares":
                signal = squared_gradients(model, layer, records, cotangents)
            elif layer.block.reads == "rows":
                own, *heads = map(from_rows, weight_rows(model, layer))
                signal = own + sum(head.mT for head in heads)
            else:
                signal = layer.join(gradients)
            power = 2 if layer.block.reads == "squares" else 1
            pairs.append((signal, layer.join([jnp.sum(x**power, 0) for x in per_example])))
        # Between them the layers hold every element once, and put it back in its place.
        rejoined = to_leaves(layers, [layer.join(gradients) for layer in layers], gradients)
        return [*pairs, (rejoined, gradients)]

    for found, expected in compare(case.params):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (models.convolution, [(2, 3, 13)]),
        (models.einsum_heads, [(1, 6, 5), (2, 5, 3)]),
        (models.stacked_scan, [(2, 4, 5), (2, 4), (2, 4)]),
        (models.nested_scans, [(2, 3, 3)]),
        (models.ensemble, [(2, 3, 5), (2, 4, 3)]),
    ],
)
def test_groups_heads_and_scanned_layers_form_the_stack(make, shapes):
    assert [layer.shape for layer in layers_of(make())] == shapes


@pytest.mark.parametrize("make", [models.all_sizes_equal, models.norms, models.convolution])
def test_a_batch_of_one_gives_the_same_layers(make):
    case = make()
    assert layers_of(case._replace(x=case.x[:1])) == layers_of(case)


def carried(w, x):
    return lax.scan(lambda w, _: (jnp.tanh(w), w @ x), w, length=2)[1]


@pytest.mark.parametrize(
    ("apply", "reason"),
    [
        (lambda w, x: jnp.exp(w) @ x, "used by `exp`"),
        (lambda w, x: lax.cond(jnp.array(True), lambda: w @ x, lambda: x), "used by `cond`"),
        (carried, "carried by a scan"),
        (lambda w, x: w.T @ jnp.tanh(w @ x), "uses disagree"),
        (lambda w, x: x @ w + w[jnp.argmax(x)], "used as a matrix and as an embedding"),
        (lambda w, x: w[:4] @ x + w[2:] @ x, "parts of it that overlap"),
        (lambda w, x: w[:3] @ x + jnp.exp(w[3:]) @ x, "used by `exp`"),
        (lambda w, x: w[jnp.argmax(w[0] > 0)] @ x, "not known while tracing"),
        (lambda w, x: w[jnp.argmax(x), jnp.argmin(x)], "not by whole rows"),
        (lambda w, x: (1 + w) @ x, "no batch axis"),
        (lambda w, x: w.T.reshape(4, 9) @ jnp.tile(x, 2)[:9], None),
        (lambda w, x: jnp.broadcast_to(w, (2, 6, 6)) @ x, "repeated along an axis"),
        (lambda w, x: x, "does not reach the outputs"),
        (lambda w, x: w, "returns it as it is"),
    ],
)
def test_a_generic_block_says_why(apply, reason):
    case = Case(normal(6, 6), apply, normal(3, 6), "G")
    reason = reason or "reshaped across axes that were transposed"
    line = kfac().summary(case.params, predict=case.predict, batch=case.batch).splitlines()[1]
    assert "Generic" in line
    assert reason in line
    with pytest.raises(ValueError, match=reason):
        layers_of(case, strict=True)


@pytest.mark.parametrize(
    ("outputs", "batch", "reason"),
    [
        (lambda s, x: x.reshape(3, 2, 2) * s, np.ones((3, 4)), "raises TypeError at another batch"),
        (lambda s, x: x.reshape(-1, 2) * s, np.ones((3, 4)), "not one axis of its own"),
        (lambda s, x: jnp.ones((3, 2)) * s, None, "holds no array"),
    ],
)
def test_the_summary_says_why_a_scale_has_no_batch_axis(outputs, batch, reason):
    def predict(scale, x, key):
        return lopt.Normal(outputs(scale, x))

    assert reason in kfac().summary(normal(), predict=predict, batch=batch)


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ("generic", "GbGGGb"),
        ({"dense": "diagonal", "shift": "generic"}, "DbDGDb"),
        ({"[0].weight": "generic"}, "GbDDKb"),
        ({"[2].bias": "diagonal"}, "KbDDKD"),
        ({"*": "generic", "dense": "kronecker", "[2]": "diagonal"}, "KbGGDb"),
        ({"*.weight": "generic", "[0].weight": Kronecker(2)}, "KbGDGb"),
        ("kronecker", "KbGGKb"),
    ],
)
def test_overrides_choose_blocks_by_path_then_kind_then_wildcard(blocks, expected):
    assert block_letters(layers_of(models.all_sizes_equal(), blocks=blocks)) == expected


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"[0].wieght": "generic"}, r"Did you mean '\[0\].weight'"),
        ({"[1].weight": "kronecker"}, "it is a scale, not a weight matrix"),
        ({"dense": "kroneker"}, "Did you mean 'kronecker'"),
    ],
)
def test_an_override_that_cannot_be_met_is_refused(blocks, message):
    with pytest.raises(ValueError, match=message):
        layers_of(models.all_sizes_equal(), blocks=blocks)


def test_the_summary_has_a_line_for_each_leaf():
    case = models.mlp()
    optimizer = kfac(max_factor_size=5, axis_name="unbound here")
    assert optimizer.summary(case.params, predict=case.predict, batch=case.batch).splitlines() == [
        "leaf              block      shape      why",
        "layers[0].weight  Kronecker  (1, 5, 5)  dense",
        "layers[0].bias    Kronecker             the bias of layers[0].weight",
        "layers[1].weight  Kronecker  (1, 2, 6)  dense; A is diagonal, being over 5",
        "layers[1].bias    Kronecker             the bias of layers[1].weight",
    ]


@pytest.mark.heavy
@given(st.data())
def test_a_view_indexes_as_numpy_does(data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
    view, array = StridedView.of(shape), np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for _ in range(3):
        order = data.draw(st.permutations(range(array.ndim)))
        wider = (data.draw(st.integers(1, 2)), *array.transpose(order).shape)
        view = view.transpose(order).broadcast(wider, range(1, len(wider)))
        array = np.broadcast_to(array.transpose(order), wider)
        divisors = [n for n in range(1, array.size + 1) if array.size % n == 0]
        reshaped = array.reshape(data.draw(st.sampled_from(divisors)), -1)
        try:
            view, array = view.reshape(reshaped.shape), reshaped
        except IrregularViewError:
            # Strides would make each index the sum of one for its row and one for its column.
            assert (reshaped != reshaped[:, :1] + reshaped[:1]).any()
    indices = np.zeros((), int)
    for size, stride in (run for axis in view.axes for run in axis):
        indices = np.add.outer(indices, stride * np.arange(size))
    np.testing.assert_array_equal(indices.reshape(view.shape), array)
