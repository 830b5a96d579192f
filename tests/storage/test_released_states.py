"""States that a release saved in the middle of training load, and carry on."""

import dataclasses
import functools
import json
import re
import shutil
import warnings
from collections import OrderedDict
from pathlib import Path

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lopt
from lopt.runs.checkpoints import Checkpoints
from lopt.storage.leaves import encode_leaves
from tests.fixtures.states import RUNS, OwnLoop, advance
from tests.fixtures.stored import FIXTURES, VERSIONS

pytestmark = pytest.mark.usefixtures("standard_promotion")


def resume(version, name):
    """The trainer, its loaded state, the file's arrays by path, and the losses that came next."""
    path, (trainer, meta) = FIXTURES / f"v{version}/states/{name}.eqx", RUNS[name]()
    manifest = json.loads(path.with_suffix(".json").read_text())
    with path.open("rb") as file:
        arrays = {leaf["path"]: np.load(file) for leaf in manifest["leaves"]}
    state = lopt.load(path, like=trainer.init(meta, jr.key(0)))
    return trainer, state, arrays, manifest["notes"]["losses"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "first_version"),
    [
        *((name, 1) for name in ("trainer", "pretrained", "kfac", "flax-trainer")),
        *((name, 2) for name in ("pretrained-v2", "soap")),
        *((name, 3) for name in ("default-trainer", "pretrained-v3")),
    ],
)
def test_a_state_gives_the_losses_that_the_release_went_on_to(name, first_version):
    for version in range(first_version, VERSIONS.stop):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            trainer, state, _, losses = resume(version, name)
        assert_allclose(advance(trainer, state, 2)[1], losses, rtol=1e-3)


def test_the_default_outer_optimizer_keeps_all_its_state_and_gains_its_control():
    trainer, state, saved, losses = resume(2, "default-trainer")
    found = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    for path, array in saved.items():
        leaf = found.pop(path)
        assert_array_equal(jr.key_data(leaf) if "key" in str(leaf.dtype) else leaf, array)
    assert found and all(".control" in path for path in found)
    assert_allclose(advance(trainer, state, 2)[1], losses, rtol=0.01)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["delayed-trainer", "batch-norm-trainer"])
def test_meta_training_that_was_carried_wrongly_keeps_all_that_it_learned(name):
    with pytest.warns(UserWarning, match="episodes under way restart"):
        trainer, state, saved, _ = resume(1, name)
    for path, leaf in jax.tree.leaves_with_path(state):
        if ".problems" not in (path := jax.tree_util.keystr(path)):
            assert_array_equal(leaf, saved[path])
    state, metrics = trainer.step(state)
    assert (state.step, metrics["weight"]) == (4, 2)


@pytest.mark.heavy
def test_kfac_keeps_all_but_the_curvature_of_the_layers_that_have_better_blocks_now():
    with pytest.warns(UserWarning, match="Those layers gather their curvature anew"):
        trainer, state, saved, losses = resume(1, "tied-kfac")
    for path, leaf in jax.tree.leaves_with_path(state):
        # The layers are `last`, `scale`, two of `stack`, and `table`.
        if not re.search(r"(statistics|inverses)\[[234]\]", path := jax.tree_util.keystr(path)):
            assert_array_equal(leaf, saved[path])
    state, found = advance(trainer, state, 20)
    assert_allclose(found[0], losses[0], rtol=1e-5)
    assert found[-1] < losses[1] and all(np.isfinite(x).all() for x in jax.tree.leaves(state))


@pytest.mark.heavy
def test_kfac_carries_on_from_a_file_that_equinox_wrote(tmp_path):
    path = Path(shutil.copy(FIXTURES / "v1/states/tied-kfac.eqx", tmp_path))
    losses = json.loads((FIXTURES / "v1/states/tied-kfac.json").read_text())["notes"]["losses"]
    trainer, _ = RUNS["tied-kfac"]()
    with pytest.warns(UserWarning, match="gathers the curvature anew"):
        state = lopt.load(path, like=trainer.init(None, jr.key(0)))
    found = advance(trainer, state, 20)[1]
    assert found[-1] < losses[1] and found[0] == pytest.approx(losses[0])

    # With the blocks that it had, the file needs no migration, and the run is the release's.
    blocks = dict.fromkeys(["['scale']", "['stack']", "['table']"], "generic")
    as_it_was = OwnLoop(dataclasses.replace(trainer.optimizer, blocks=blocks), trainer.task)
    state = eqx.tree_deserialise_leaves(path, as_it_was.init(None, jr.key(0)))
    assert_allclose(advance(as_it_was, state, 2)[1], losses, rtol=1e-4)


@pytest.mark.slow
def test_a_fit_with_kfac_keeps_its_model_and_its_momentum():
    with pytest.warns(UserWarning, match="K-FAC gathers its curvature anew"):
        trainer, state, saved, losses = resume(1, "tied-kfac-fit")
    for index in range(-9, 0):  # The momentum of four leaves, and what `stats` holds.
        assert_array_equal(
            state.descent[index], [x for k, x in saved.items() if "descent" in k][index]
        )
    found = advance(trainer, state, 20)[1]
    assert found[-1] < losses[1] and found[0] == pytest.approx(losses[0])


def test_a_fit_gains_the_leaves_that_were_left_out():
    with pytest.warns(UserWarning, match="carries on with all of its state"):
        trainer, state, _, losses = resume(1, "delayed-fit")
    # The release had held the end of the line at 1. The next update still reads that.
    assert_allclose(advance(trainer, state, 2)[1], losses, rtol=1e-4)


def test_a_fit_whose_statistics_were_trained_keeps_its_model():
    with pytest.warns(UserWarning, match="The model is kept"):
        trainer, state, _, losses = resume(1, "batch-norm-fit")
    assert_allclose(advance(trainer, state, 1)[1], losses[0], rtol=1e-4)


def test_a_run_resumes_from_a_checkpoint_that_needs_migrating(tmp_path):
    for suffix in "eqx", "json":
        shutil.copy(
            FIXTURES / f"v1/states/delayed-fit.{suffix}", tmp_path / f"step-00000003.{suffix}"
        )
    (fitter, meta), warned = RUNS["delayed-fit"](), []
    start = functools.partial(fitter.init, meta, jr.key(0))
    step, data = Checkpoints(tmp_path).newest(eqx.filter_eval_shape(start), warned.append, start)
    assert step == 3 and "carries on with all of its state" in warned[0]
    with pytest.warns(UserWarning):
        assert data == encode_leaves(resume(1, "delayed-fit")[1])


def test_a_template_whose_leaves_are_in_another_order_is_not_taken_for_a_migration():
    trainer, _ = RUNS["tied-kfac"]()
    model, state = trainer.init(None, jr.key(0))
    like = OrderedDict(reversed(model.items())), state
    with pytest.raises(ValueError, match="the leaves are in another order"):
        lopt.load(FIXTURES / "v1/states/tied-kfac.eqx", like=like)


def test_a_state_of_another_run_is_still_refused():
    trainer, _ = RUNS["trainer"]()
    like = trainer.init(lopt.LearnableMomentum(), jr.key(0))
    with pytest.raises(ValueError, match="does not fit the template"):
        lopt.load(FIXTURES / "v1/states/trainer.eqx", like=like)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_key_loads_with_its_generator(version):
    path, saved = FIXTURES / f"v{version}/states/key.eqx", jr.key(1, impl="rbg")
    [key] = lopt.load(path, like=[jr.key(0, impl="rbg")])
    assert key.dtype == saved.dtype
    assert_array_equal(jr.key_data(key), jr.key_data(saved))
    if version > 1:
        with pytest.raises(ValueError, match=r"key<rbg>.* where the template has .*key<urbg>"):
            lopt.load(path, like=[jr.key(0, impl="unsafe_rbg")])
