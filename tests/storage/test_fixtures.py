"""Files of every format version still load, and their runs still resume."""

import json
import shutil

import jax.random as jr
import numpy as np
import pytest

import lopt
from lopt._internal.records import encode_record
from lopt.recipes.reading import read_recipe
from lopt.storage.built_ins import BUILT_INS
from lopt.storage.earlier.recipe_defaults import with_earlier_defaults
from lopt.storage.run_files import read_metrics, read_records
from tests.fixtures.stored import FIXTURES, VERSIONS, checkpoint_leaves, third_update
from tests.optimizers.support import assert_close
from tests.runs.processes import Run


@pytest.mark.parametrize("version", VERSIONS)
def test_an_optimizer_loads(version):
    path = FIXTURES / f"v{version}" / "run" / "optimizer.eqx"
    optimizer = lopt.load(path)
    assert (type(optimizer), optimizer.width, optimizer.depth) == (lopt.MLPOptimizer, 2, 1)
    with path.open("rb") as file:
        for layer in optimizer.mlp.layers:
            np.testing.assert_array_equal(layer.weight, np.load(file))
            np.testing.assert_array_equal(layer.bias, np.load(file))


@pytest.mark.heavy
@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_resumes(version, tmp_path):
    saved = FIXTURES / f"v{version}" / "run"
    folder = shutil.copytree(saved, tmp_path / "run")
    output = Run(
        folder / "recipe.toml", "--resume", "--steps", 5, "--set", "evaluation=false"
    ).wait()
    assert "Resuming from step 4." in output and "Warning" not in output
    *old, new = read_metrics(folder / "metrics.jsonl")
    assert old == read_metrics(saved / "metrics.jsonl") and (new["step"], new["weight"]) == (5, 2)
    before, after = (lopt.load(x / "optimizer.eqx").mlp.layers[1].bias for x in (saved, folder))
    # One step of Adam at a rate of 0.01.
    assert 0 < np.abs(np.subtract(after, before)).max() < 0.02


@pytest.mark.heavy
def test_a_run_goes_on_with_the_defaults_that_it_began_with(tmp_path, standard_promotion):
    folder = shutil.copytree(FIXTURES / "v2/run", tmp_path / "old")
    options = {"steps": 6, "devices": 1, "progress": False}
    resumed = lopt.run_recipe(
        folder / "recipe.toml", overrides={"evaluation": False}, resume=True, **options
    )
    then = {"meta.step_scale": 1e-3, "meta.exp_scale": 1e-3, "evaluation": False}
    then["trainer.estimators.quadratics.sigma"] = 0.01
    copy = shutil.copytree(FIXTURES / "v2/run", tmp_path / "copy")
    spelt_out = lopt.run_recipe(copy / "recipe.toml", overrides=then, resume=True, **options)
    assert resumed.meta.step_scale == 1e-3 != lopt.MLPOptimizer(key=jr.key(0)).step_scale
    np.testing.assert_array_equal(*(x.meta.mlp.layers[0].weight for x in (resumed, spelt_out)))


@pytest.mark.heavy
def test_a_run_from_python_resumes_with_its_own_settings_and_weights(tmp_path, standard_promotion):
    folder = shutil.copytree(FIXTURES / "v2/python-run", tmp_path / "run")

    def resume(rate=0.1, sigma=0.01):
        data = lopt.datasets.from_source(
            [(np.float32([x]), np.float32([2 * x])) for x in range(20)]
        )
        task = lopt.tasks.RegressionMLP(data, (2,), 2)
        unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(3))
        trainer = lopt.Trainer(lopt.NRES(unroll, num_tasks=4, window=2, sigma=sigma))
        return lopt.run(trainer, lopt.LearnableAdam(rate), steps=3, folder=folder, resume=True)

    with pytest.raises(ValueError, match=r"sigma was 0.01, and is now 0.02"):
        resume(sigma=0.02)
    with pytest.raises(ValueError, match="other weights"):
        resume(rate=0.2)
    assert resume().step == resume().step == 3


def test_a_stored_recipe_keeps_the_meaning_that_it_had():
    data = {"type": "datasets.from_file", "path": "prices.csv"}
    unroll = {"type": "lopt.InnerTraining", "metric": "accuracy", "tasks": [{"data": data}]}
    stored = {"meta": {"type": "pretrained", "name": "default"}, "unroll": unroll}
    meant = with_earlier_defaults(stored | {"own": {"type": "PES", "sigma": 0.5}})
    assert meant["meta"]["name"] == with_earlier_defaults({"type": "pretrained"})["name"] == "v1"
    assert meant["unroll"]["maximise"] and meant["unroll"]["tasks"][0]["data"]["kind"] == "guess"
    assert meant["own"]["sigma"] == 0.5


@pytest.mark.heavy
def test_a_run_of_a_bundled_recipe_that_has_since_changed_resumes_by_that_name(
    tmp_path, standard_promotion
):
    folder = shutil.copytree(FIXTURES / "v2/run", tmp_path / "run")
    fields = json.loads((folder / "run.json").read_text())
    fields = {name: fields[name] for name in ("recipe", "data", "init")} | {"name": "quickstart"}
    (folder / "run.json").write_bytes(encode_record("lopt.run", 1, fields))
    options = {"steps": 5, "devices": 1, "progress": False, "folder": folder}
    resumed = lopt.run_recipe("quickstart", overrides={"evaluation": False}, resume=True, **options)
    assert (resumed.meta.width, resumed.meta.step_scale) == (2, 1e-3)


def test_setting_an_outer_optimizer_changes_nothing_else_in_a_bundled_recipe():
    plain = read_recipe("quickstart").table
    changed = read_recipe("quickstart", ["trainer.outer_optimizer.type=optax.sgd"]).table
    assert changed["trainer"].pop("outer_optimizer") == {"type": "optax.sgd"} and changed == plain


@pytest.mark.parametrize("version", VERSIONS[2:])
def test_a_sweep_opens(version):
    [row] = lopt.read_runs(FIXTURES / f"v{version}" / "sweep")
    assert (row["status"], row["step"]) == ("finished", 4)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_comparison_opens(version):
    folder = FIXTURES / f"v{version}" / "run"
    (record,), written = (
        read_records([folder]),
        json.loads((folder / "evaluation.json").read_text()),
    )
    assert [x.curves for x in record.comparison.tasks[0].results] == [
        x["curves"] for x in written["tasks"][0]["results"]
    ]


def test_an_earlier_comparison_keeps_its_baselines_test_figures_and_does_not_show_them():
    comparison = lopt.Comparison.load(FIXTURES / "v2/run/evaluation.json")
    learned, adam = comparison.tasks[0].results
    assert learned.test["loss"] and adam.test["loss"]
    assert ["test_loss" in row for row in comparison.rows()] == [True, True, False, False]
    assert "their test figures are left out" in " ".join(str(comparison).split())


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v*/optimizers/*.eqx")), ids=lambda x: x.stem)
def test_a_saved_optimizer_makes_the_update_that_it_made(path):
    recorded = json.loads(path.with_suffix(".json").read_text())["notes"]["update"]
    assert_close(third_update(lopt.load(path)), np.array(recorded), 1e-3)


@pytest.mark.heavy
def test_checkpoints_of_every_kind_keep_their_leaves():
    recorded = json.loads((FIXTURES / f"v{VERSIONS[-1]}" / "checkpoints.json").read_text())
    found = checkpoint_leaves()  # A kind that is new has no record until the next fixture.
    assert {name: found.get(name) for name in recorded} == recorded
    assert set(BUILT_INS) < set(recorded)
