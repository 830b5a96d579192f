"""The weights that come with lopt."""

import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt._pretrained.shipped import resolve_weights, shipped_optimizers
from lopt.recipes.reading import read_recipe
from tests.ship import provenance

RELEASED_RECIPE = Path(__file__).parents[1] / "fixtures" / "v1" / "pretrain.toml"
ESTIMATOR = {
    "type": "FullES",
    "num_tasks": 1,
    "unroll": {
        "type": "InnerTraining",
        "tasks": {"type": "tests.evaluation.toys:Bowl"},
        "schedule": {"type": "ConstantSchedule", "length": 2},
    },
}
OFFLINE = """
import sys
NETWORK = "socket.connect", "socket.getaddrinfo"
sys.addaudithook(lambda event, _: event in NETWORK and print(event))
import lopt
assert lopt.pretrained().weights.any() and lopt.pretrained("v2").weights.any()
"""


def test_the_weights_load_offline_and_silently(tmp_path):
    done = subprocess.run([sys.executable, "-c", OFFLINE], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("v1", RELEASED_RECIPE),
        ("v2", "pretrain-v2"),
        ("v3", "pretrain-v3"),
        ("kfac", "pretrain-kfac"),
    ],
)
def test_the_shipped_file_is_small_and_says_what_made_it(name, recipe):
    file = shipped_optimizers()[name]
    assert sum(x.stat().st_size for x in file.parent.iterdir()) < 1e6
    notes = json.loads(file.with_suffix(".json").read_text())["notes"]
    assert notes.pop("compute") and notes == provenance(recipe)


def test_the_bundled_recipe_has_the_tasks_and_settings_that_made_the_shipped_file():
    released, bundled = (read_recipe(recipe).table for recipe in (RELEASED_RECIPE, "pretrain"))
    members = {name: x["estimator"] for name, x in released["trainer"]["estimators"].items()}
    mixture = {"type": "Mixture", "per_step": len(members), "balance": True, "estimators": members}
    released["trainer"]["estimators"] = {"tasks": mixture}
    assert bundled | {"description": ""} == released | {"description": ""}


def test_an_unknown_name_is_refused_with_the_choices():
    with pytest.raises(
        ValueError, match=r"`name` cannot be 'default'\. Choose from: kfac, v1, v2, v3"
    ):
        lopt.pretrained("default")


def test_with_no_name_it_is_the_newest_and_the_first_refuses_settings_that_it_lacks():
    assert eqx.tree_equal(lopt.pretrained(), lopt.pretrained("v3"))
    with pytest.raises(TypeError, match="fine_tune"):
        lopt.pretrained("v1", fine_tune=True)


@pytest.mark.parametrize("mask", [None, True, {"kernel": True, "bias": False}])
def test_it_is_saved_with_its_settings(mask, tmp_path):
    optimizer = lopt.pretrained(weight_decay=0.1, mask=mask, fine_tune=True, axes={"*": "r"})
    lopt.save(tmp_path / "optimizer.eqx", optimizer)
    assert eqx.tree_equal(lopt.load(tmp_path / "optimizer.eqx"), optimizer)


@pytest.mark.parametrize(
    ("given", "name"),
    [("pretrained", "v3"), ("v1", "v1"), ("v2", "v2")],
)
def test_a_name_stands_for_shipped_weights_unless_a_file_has_it(given, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert eqx.tree_equal(lopt.load(resolve_weights(Path(given))), lopt.pretrained(name))
    Path(given).mkdir()
    assert resolve_weights(Path(given)) == Path(given)


@pytest.mark.heavy
def test_a_recipe_starts_from_the_newest():
    overrides = {
        "meta": {"type": "AutoSoap"},
        "trainer.outer_optimizer": {"type": "optax.set_to_zero"},
        "trainer.estimators": {"bowl": ESTIMATOR},
        "evaluation": False,
    }
    result = lopt.run_recipe("learnable-sgd", overrides=overrides, steps=1, init="v3", devices=1)
    assert eqx.tree_equal(result.meta, lopt.pretrained())


class DecoderBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.Conv(16, (3,), padding="CAUSAL")(nn.LayerNorm()(x))
        mask = nn.make_causal_mask(x[..., 0])
        return x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask), None


class TinyDecoder(nn.Module):
    """An embedding, stacked convolutions and attention, and a head that starts at zero."""

    @nn.compact
    def __call__(self, tokens):
        blocks = nn.scan(
            DecoderBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        x, _ = blocks()(nn.Embed(8, 16)(tokens), None)
        return nn.Dense(8, kernel_init=nn.initializers.zeros)(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v1", "v2", "v3"])
def test_the_pretrained_optimizer_trains_a_flax_model(name, standard_promotion):
    model, optimizer = TinyDecoder(), lopt.to_optax(lopt.pretrained(name), num_steps=150)

    def loss(params, key):
        tokens = jr.randint(key, (16, 10), 0, 8)
        logits = model.apply(params, tokens)[:, 2:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, :-2]).mean()

    def step(carry, key):
        value, grads = jax.value_and_grad(loss)(carry[0], key)
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    params = jax.jit(model.init)(jr.key(0), jnp.zeros((1, 10), int))
    losses = jax.lax.scan(step, (params, optimizer.init(params)), jr.split(jr.key(1), 150))[1]
    assert losses[0] == pytest.approx(np.log(8)) and losses[-1] < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v1", "v2"])
def test_the_pretrained_optimizer_beats_its_starting_rule_and_tuned_adam(name, standard_promotion):
    task = lopt.tasks.RegressionMLP(lopt.datasets.load("diabetes"), (24, 24), 64)
    runs = {"num_steps": 400, "num_seeds": 4, "key": jr.key(0)}

    def adam(rate):
        return optax.adam(optax.warmup_cosine_decay_schedule(0.0, rate, 20, 400))

    tuned = lopt.tune(adam, [0.003, 0.01, 0.03, 0.1, 0.3], task, **runs, measure="final")
    ours, start = (
        lopt.evaluate(optimizer, task, **runs).loss[:, -40:].mean()
        for optimizer in (lopt.pretrained(name), type(lopt.pretrained(name))())
    )
    assert not tuned.at_edge and ours < 0.95 * min(start, *tuned.scores)


def test_the_length_of_the_run_is_sent_to_to_optax():
    with pytest.raises(TypeError, match=r"Give it to `lopt\.to_optax`"):
        lopt.pretrained("v2", num_steps=100)
