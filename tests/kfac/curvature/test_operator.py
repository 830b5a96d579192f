"""`Curvature` and `ggn_product`, against dense matrices in float64."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import lopt
from lopt.kfac import estimate, ggn_product
from tests.fixtures.stored import FIXTURES
from tests.kfac.curvature import models
from tests.kfac.curvature.helpers import assert_close, flat, kfac
from tests.kfac.curvature.models import KEY, Case, linear, normal, tokens
from tests.kfac.curvature.test_curvature import (
    deep_linear,
    dense_curvature,
    dense_ggn,
    places,
    predict_heads,
    three_heads,
)

pytestmark = pytest.mark.usefixtures("x64")


@eqx.filter_jit
def as_matrix(curvature, params):
    theta, unravel = ravel_pytree(eqx.filter(params, eqx.is_inexact_array))
    return jax.vmap(lambda x: ravel_pytree(curvature.multiply(unravel(x)))[0])(jnp.eye(len(theta)))


def true_blocks(case, loss=lambda z: jnp.sum(z**2) / 2 / len(z)):
    """The dense GGN, with zeros between layers."""
    ggn = dense_ggn(lambda params: case.outputs(params, case.x), loss, case.params)
    blocks = np.zeros_like(ggn)
    for layer in kfac().layers(case.params, predict=case.predict, batch=case.batch):
        index = places(layer, case.params)
        for matrix in index if layer.block.reads == "rows" else index.ravel():
            where = np.ix_(matrix.ravel(), matrix.ravel())
            blocks[where] = ggn[where]
    return blocks


def estimated(case, **options):
    curvature = estimate(case.params, predict=case.predict, batches=[case.batch], **options)
    return np.asarray(as_matrix(curvature, case.params))


@pytest.mark.heavy
def test_every_operation_equals_that_on_the_dense_matrix(monkeypatch):
    case = deep_linear()
    curvature = estimate(case.params, predict=case.predict, batches=[case.batch]).scale(3)
    matrix, v = 3 * true_blocks(case), jax.tree.map(jnp.sin, case.params)
    damped = matrix + 0.3 * np.eye(len(matrix))

    @eqx.filter_jit
    def operations(curvature, damping):
        log_det = jax.value_and_grad(curvature.log_det)(damping)
        return curvature.multiply(v), curvature.solve(v, damping), *log_det, curvature.trace()

    expected = [matrix @ flat(v), np.linalg.solve(damped, flat(v)), np.linalg.slogdet(damped)[1]]
    expected += [np.trace(np.linalg.inv(damped)), np.trace(matrix)]
    assert_close(operations(curvature, jnp.asarray(0.3)), expected)

    def sample_from(noise):
        pieces = iter(jnp.split(noise, [15, 35]))
        monkeypatch.setattr(jr, "normal", lambda key, shape, dtype: next(pieces).reshape(shape))
        return ravel_pytree(curvature.sample(KEY, 0.3))[0]

    root = np.asarray(jax.jit(jax.vmap(sample_from))(jnp.eye(len(matrix))))
    assert_close(root.T @ root, np.linalg.inv(damped))


@pytest.mark.heavy
def test_layers_draw_their_samples_independently():
    case = Case((linear(2, 2), linear(2, 2)), lambda m, x: m[1](m[0](x)), normal(3, 2), "")
    curvature = estimate(case.params, predict=case.predict, batches=[case.batch])
    draw = jax.jit(jax.vmap(lambda key: ravel_pytree(curvature.sample(key, 1.0))[0]))
    expected = np.linalg.inv(true_blocks(case) + np.eye(12))
    assert_close(np.cov(draw(jr.split(KEY, 20_000)).T), expected, 0.03)


def linear_in_parts():
    def apply(p, x):
        x = jnp.concatenate(p[0:2]) @ x + jnp.concatenate(p[2:4])
        first, second = jnp.split(p[5], 2, 1)
        return second.T @ (first @ (p[4][1] @ (p[4][0] @ x)))

    shapes = [(1, 4), (2, 4), (1,), (2,), (3, 3, 3), (2, 6)]
    return Case([normal(*s, seed=i) for i, s in enumerate(shapes)], apply, normal(3, 4), "")


def tied_with_a_silent_lookup():
    # The lookup's own cotangent is zero, which leaves the head's block.
    def apply(table, x):
        return (0 * table[x] + normal(5, 3)[x]) @ table.T

    return Case(normal(5, 3, seed=1), apply, tokens(3, 4, size=5), "")


def tied_with_a_silent_head():
    return Case(
        normal(5, 3), lambda t, x: t[x] @ normal(3, 5) + 0 * t[x] @ t.T, tokens(3, 4, size=5), ""
    )


@pytest.mark.parametrize(
    "make",
    [
        linear_in_parts,
        tied_with_a_silent_lookup,
        tied_with_a_silent_head,
        models.scales_that_meet_the_batch_later,
        models.class_token_and_positions,
    ],
)
def test_the_blocks_of_tied_sliced_and_joined_parameters_are_exact_where_they_can_be(make):
    assert_close(estimated(make()), true_blocks(make()))


def test_a_bias_whose_slice_is_used_elsewhere_keeps_that_curvature():
    params = [normal(4, 3), normal(3)]
    case = Case(params, lambda p, x: jnp.tanh(x @ p[0] + p[1])[1:] + p[1][:2], normal(3, 4), "")
    assert_close(np.diag(estimated(case, blocks="diagonal")), np.diag(true_blocks(case)))


def test_a_batch_that_comes_time_first_is_told_from_its_time_axis():
    case = Case(normal(3), lambda scale, x: jnp.tanh(x * scale[None]).mean(0), normal(4, 5, 3), "")

    def predict(scale, x, key):
        return lopt.Normal(case.outputs(scale, x.swapaxes(0, 1)), variance=1.0)

    found = estimate(case.params, predict=predict, batches=[case.x.swapaxes(0, 1)], strict=True)
    assert_close(as_matrix(found, case.params), true_blocks(case))


@pytest.mark.heavy
def test_positions_have_the_same_block_at_any_length():
    def predict(p, x, key):
        return lopt.Normal(x @ p[0] + p[1][None, : x.shape[1]])

    params, batches = [normal(3, 2), normal(4, 2)], [normal(5, 1, 3), normal(5, 3, 3)]
    found = estimate(params, predict=predict, batches=batches).multiply(params)[1]
    assert_close(found, np.array([[2.0], [1], [1], [0]]) * params[1])


@pytest.mark.heavy
def test_a_tied_block_has_the_partial_traces_of_the_sum_of_its_two_uses():
    tied = Case(normal(5, 3), lambda t, x: jnp.tanh(t[x]) @ t.T, tokens(6, size=5), "")
    apart = tied._replace(params=[tied.params] * 2, apply=lambda p, x: jnp.tanh(p[0][x]) @ p[1].T)
    blocks = estimated(apart, max_factor_size=3)
    found, expected = estimated(tied), blocks[:15, :15] + blocks[15:, 15:]
    for traced in "aiaj->ij", "aibi->ab":
        assert_close(*(np.einsum(traced, x.reshape(5, 3, 5, 3)) for x in (found, expected)))


def pooled():
    def apply(model, x):
        return model[2](jax.vmap(model[1])(model[0](x).T).mean(0))

    convolution = models.drawn(lambda key: eqx.nn.Conv1d(2, 3, 2, key=key))
    return Case((convolution, linear(3, 2), linear(2, 2)), apply, normal(3, 2, 5), "")


@pytest.mark.heavy
def test_reduce_is_exact_for_a_linear_model_that_pools_and_expand_is_not():
    case = pooled()
    assert_close(estimated(case, sharing="reduce"), true_blocks(case))
    assert np.abs(estimated(case) - true_blocks(case)).max() > 0.01


def test_the_summary_says_which_layers_could_not_be_reduced():
    case = models.embedding()
    lines = kfac(sharing="reduce").summary(case.params, predict=case.predict, batch=case.batch)
    assert ["not reduced" in line for line in lines.splitlines()] == [False, True, False, False]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "make", [models.mlp, models.attention, models.tied_embedding, models.stacked_scan]
)
def test_ekfac_is_the_closest_matrix_in_kfacs_basis(make):
    case = make()
    exact, plain = true_blocks(case), estimated(case)
    corrected = estimated(case, correct_eigenvalues=True)
    assert np.linalg.norm(corrected - exact) < np.linalg.norm(plain - exact)
    # What is left is orthogonal to every matrix that has those eigenvectors.
    for matrix in corrected, plain, np.eye(len(exact)), corrected @ plain:
        assert abs(np.sum((exact - corrected) * matrix)) < 1e-9 * max(1, np.abs(matrix).max())
    assert_close(corrected @ plain, plain @ corrected, 1e-8)


def per_token(model, batch, key):
    table, norm, mix = model
    hidden = jnp.tanh(jax.vmap(jax.vmap(lambda x: mix(norm(x))))(table[batch[0]]))
    return lopt.Categorical(hidden @ table.T, batch[0], weight=batch[1])


@pytest.mark.slow
@pytest.mark.parametrize("correct", [False, True])
def test_ragged_and_padded_batches_give_the_curvature_of_one_batch(correct):
    model = normal(4, 3), models.drawn(lambda key: eqx.nn.LayerNorm(3)), linear(3, 3)
    x, mask = tokens(6, 2, size=4), jnp.ones((6, 2)).at[4:, 1].set(0)
    padded = jnp.concatenate([x[:1], x[:2]]), jnp.zeros((3, 2)).at[0].set(1)
    pieces = [(x[4:, :1], mask[4:, :1]), padded, (x[1:4], mask[1:4])]
    found, expected = (
        estimate(model, predict=per_token, batches=batches, correct_eigenvalues=correct)
        for batches in (pieces if correct else iter(pieces), [(x, mask)])
    )
    assert found.num_examples == 6
    assert_close(as_matrix(found, model), as_matrix(expected, model))


@pytest.mark.heavy
def test_a_part_of_the_model_gets_its_own_block_and_leaves_out_the_rest():
    case = deep_linear()
    last = estimate(case.params, predict=case.predict, batches=[case.batch], only="[2]")
    expected = true_blocks(case)[-12:, -12:] @ flat(case.params[2])
    assert last.paths == ("[2].weight", "[2].bias")
    assert_close(last.multiply(case.params), expected)
    assert_close(last.multiply((None, None, case.params[2])), expected)
    assert_close(
        ggn_product(case.params, case.params, predict=case.predict, batch=case.batch, only="[2]"),
        expected,
    )
    moved = eqx.apply_updates(case.params, last.sample(KEY, 1.0))
    assert (flat(moved) != flat(case.params)).tolist() == [False] * 35 + [True] * 12


@pytest.mark.heavy
def test_ggn_product_equals_the_dense_matrix_for_every_likelihood():
    params, batch = three_heads()
    v = jax.tree.map(jnp.cos, params)
    found = ggn_product(params, v, predict=predict_heads, batch=batch)
    assert_close(found, dense_curvature("ggn_exact", params, batch) @ flat(v))


@pytest.mark.heavy
def test_a_saved_curvature_loads_into_one_of_any_batch(tmp_path):
    case = models.mlp()
    saved = estimate(
        case.params, predict=case.predict, batches=[case.batch], correct_eigenvalues=True
    )
    lopt.save(tmp_path / "curvature.eqx", saved)
    like = estimate(case.params, predict=case.predict, batches=[jax.tree.map(jnp.sin, case.batch)])
    loaded = lopt.load(tmp_path / "curvature.eqx", like=like)
    assert_close(loaded.solve(case.params, 0.1), saved.solve(case.params, 0.1), 0)


def test_a_curvature_that_version_2_saved_gives_the_product_that_it_gave():
    case, path = models.mlp(), FIXTURES / "v2" / "states" / "curvature.eqx"
    like = estimate(case.params, predict=case.predict, batches=[jax.tree.map(jnp.sin, case.batch)])
    expected = json.loads(path.with_suffix(".json").read_text())["notes"]["product"]
    assert_close(lopt.load(path, like=like).multiply(case.params), np.array(expected))


@pytest.mark.heavy
def test_a_flax_module_takes_its_own_gradient_for_a_vector(standard_promotion):
    nnx = pytest.importorskip("flax.nnx")
    model, x = nnx.Linear(3, 2, rngs=nnx.Rngs(0), param_dtype=float), normal(5, 3)

    def predict(model, x, key):
        return lopt.Normal(model(x), x[:, :2])

    grads = nnx.grad(lambda model: predict(model, x, None).loss())(model)
    step = estimate(model, predict=predict, batches=[x]).solve(grads, 1e-12)
    nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), step))
    assert predict(model, x, None).loss() == pytest.approx(np.log(np.pi))
    with pytest.raises(ValueError, match="some that are not parameters"):
        estimate(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), predict=predict, batches=[x])


def test_mistakes_get_errors_that_name_them():
    case = models.mlp()
    model, (x, y) = case.params, case.batch

    def make(batches, **options):
        return estimate(model, predict=case.predict, batches=batches, **options)

    curvature = make([(x, y)])
    wider = eqx.tree_at(lambda m: m.layers[1].bias, model, jnp.zeros(3))
    for call, message in [
        (lambda: make([]), "`batches` is empty"),
        (lambda: make([(x, y), (x.at[1, 1].set(jnp.inf), y)]), "Batch 1 gives .* not finite"),
        (lambda: make([(x, y * jnp.nan)]), "Batch 0 gives .* not finite"),
        (lambda: make(iter([(x, y)]), correct_eigenvalues=True), "read only once"),
        (lambda: make([(x, y)], only="layer[1]"), r"Did you mean 'layers\[1\]"),
        (lambda: curvature.multiply(jnp.zeros(37)), r"has no array at `layers\[0\].weight`"),
        (lambda: curvature.multiply(wider), r"has shape \(3,\) at `layers\[1\].bias`"),
        (lambda: curvature.solve(model, 0), "`damping` must be a finite number, above zero"),
        (lambda: curvature.log_det(jnp.asarray(-1.0)), "`damping` must be a finite number"),
        (lambda: curvature.sample(KEY, np.nan), "`damping` must be a finite number"),
        (lambda: curvature.solve(model, np.ones(2)), "`damping` must be one number"),
        (lambda: curvature.scale(-1), "`factor` must be a finite number"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="`damping` must be a finite number"):
        eqx.filter_jit(curvature.log_det)(jnp.zeros(()))
