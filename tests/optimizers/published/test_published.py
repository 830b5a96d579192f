"""Celo2, Celo and VeLO against their authors' code, and the reading of their files."""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import msgpack
import numpy as np
import optax
import pytest

import lopt
from tests.kfac.curvature.models import drawn
from tests.optimizers.published import problem

FOLDER = Path(__file__).parents[2] / "reference" / "published"
every_optimizer = pytest.mark.parametrize("name", ["celo2", "celo", "velo"])


def load(name):
    settings = {"rate": 0.01, "weight_decay": 0.1} if name == "celo2" else {}
    return lopt.load_published(name, FOLDER / f"{name}.state", **settings)


@pytest.mark.heavy
@every_optimizer
def test_it_makes_the_authors_updates_through_optax_after_being_saved(name, tmp_path):
    lopt.save(tmp_path / "saved.eqx", load(name))
    optimizer = lopt.to_optax(lopt.load(tmp_path / "saved.eqx"), problem.NUM_STEPS)
    state, update = jax.jit(optimizer.init)(problem.draw(0, 1)), jax.jit(optimizer.update)
    expected = np.load(FOLDER / f"{name}.npz")
    for step, (params, grads, loss) in enumerate(problem.steps()):
        updates, state = update(grads, state, params, value=loss)
        for key, found in updates.items():
            # The reference is in float64. In float32, 1 - 0.999 alone is out by 1.3e-5 of itself.
            tolerance = min(1e-6, 5e-5 * np.abs(expected[key]).max())
            assert np.abs(found - expected[key][step]).max() < tolerance, key


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["celo2", "celo"])
def test_an_equinox_model_gets_the_updates_of_its_haiku_twin(name):
    def make(key):
        stacked = eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 4, use_bias=False, key=key))
        layers = eqx.nn.Conv1d(2, 3, 4, key=key), eqx.nn.Embedding(4, 3, key=key)
        return (
            *layers,
            stacked(jr.split(key, 2)),
            eqx.nn.ConvTranspose1d(2, 3, 4, use_bias=False, key=key),
        )

    def as_haiku(model):
        return {
            "conv": {"w": model[0].weight.transpose(2, 1, 0), "b": model[0].bias[:, 0]},
            "embed": {"embeddings": model[1].weight},
            "stack": model[2].weight.mT,
            "up": model[3].weight.transpose(2, 0, 1),
        }

    @eqx.filter_jit
    def first_update(params):
        grads = jax.tree.map(jnp.cos, params)
        return optimizer.update(grads, optimizer.init(params, num_steps=20), params, loss=1.0)[0]

    model, optimizer = drawn(make), load(name)
    found, expected = as_haiku(first_update(model)), first_update(as_haiku(model))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-8), found, expected)


@pytest.mark.slow
@every_optimizer
def test_it_can_be_evaluated_and_meta_trained(name, standard_promotion):
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=[4], batch_size=8)
    unroll, start = lopt.InnerTraining(task, lopt.ConstantSchedule(12)), load(name)
    trainer = lopt.Trainer(lopt.FullES(unroll, num_tasks=8, sigma=0.05), optax.adam(0.05))
    before, after = (
        lopt.evaluate(optimizer, task, num_steps=12, num_seeds=8, key=jr.key(0)).loss.mean()
        for optimizer in (start, lopt.run(trainer, start, steps=40).meta)
    )
    assert after < before


@pytest.mark.heavy
def test_a_checkpoint_that_learned_optimization_wrapped_loads_too(tmp_path):
    tree = msgpack.unpackb((FOLDER / "velo.state").read_bytes())
    (path := tmp_path / "params").write_bytes(
        msgpack.packb({"params": tree, "gen_id": "", "step": 3})
    )
    assert eqx.tree_equal(lopt.load_published("velo", path), load("velo"))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


CELO = (FOLDER / "celo.state").read_bytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((CELO[:size], "is truncated") for size in (0, 1, 40, len(CELO) - 1)),
        *((pickle.dumps({"a": Trap()}, protocol), "is a pickle") for protocol in range(6)),
        (b"PK\x03\x04rest", "a zip archive"),
        ((FOLDER / "celo2.state").read_bytes(), "but those of Celo2: pass 'celo2'"),
        ((FOLDER / "velo.state").read_bytes(), "but those of VeLO"),
        (msgpack.packb({"params": {"Dense_0": 1}}), "but another model's"),
        (CELO.replace(b"w0__13", b"w0__14"), "another form of Celo.*w0__13"),
        (CELO.replace(b"float32", b"float64"), "is damaged"),
        (CELO[:-4] + np.float32(np.nan).tobytes(), "weights are not finite"),
        (b"<!DOCTYPE html><html>", "no checkpoint in Flax's format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS's pointer"),
    ],
)
def test_a_wrong_file_gets_an_error_that_says_what_it_is(data, message, tmp_path):
    (path := tmp_path / "theta.state").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        lopt.load_published("celo", path)


def test_a_setting_of_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="Celo has no setting `rate`"):
        lopt.load_published("celo", FOLDER / "celo.state", rate=0.1)


def test_load_sends_a_published_file_to_load_published():
    for like in None, lopt.LearnableSGD():
        with pytest.raises(ValueError, match=r"read it with `lopt\.load_published`"):
            lopt.load(FOLDER / "celo.state", like)


@every_optimizer
@pytest.mark.parametrize("bad_step", [0, 3])
def test_a_step_that_is_not_finite_is_as_good_as_one_with_no_gradient(name, bad_step):
    optimizer = load(name)

    @jax.jit
    def last_update(bad_grad, bad_loss):
        def step(state, t):
            grads = jnp.where(t == bad_step, bad_grad, jnp.cos(params + t))
            loss = jnp.where(t == bad_step, bad_loss, 2.0)
            update, state = optimizer.update(grads, state, params, loss=loss)
            return state, update

        params = jnp.arange(12.0).reshape(3, 4) / 9
        return jax.lax.scan(step, optimizer.init(params, num_steps=50), jnp.arange(12.0))[1]

    found = last_update(np.nan, np.nan)
    assert np.isfinite(found).all()
    # A level loss has no trend, so rounding alone decides the features of the trend.
    assert (
        optax.losses.cosine_similarity(found[-1].ravel(), last_update(0.0, 2.0)[-1].ravel()) > 0.9
    )


def test_the_weights_of_the_base_variant_are_not_run_as_celo2s(tmp_path):
    (folder := tmp_path / "models--amoudgl--celo2-base" / "snapshots" / "0").mkdir(parents=True)
    (folder / "theta.state").write_bytes((FOLDER / "celo2.state").read_bytes())
    with pytest.raises(ValueError, match="is taken for celo2-base"):
        lopt.load_published("celo2", folder / "theta.state")


@pytest.mark.heavy
def test_celo2_gives_adam_the_vectors_and_whatever_has_embed_in_its_path():
    ones = np.ones((3, 4), np.float32)
    params = {"bias": ones[0], "embed_tokens": {"w": ones}, "hidden": ones, "pos_embed": ones}
    optimizer = lopt.load_published("celo2", FOLDER / "celo2.state", rate=1, adam_scale=1)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    is_adams = [np.allclose(x, -0.1 / 0.05**0.5) for x in jax.tree.leaves(updates)]
    assert is_adams == [True, True, False, True]
