"""Files of every format version still load, and their runs still resume."""

import json
import shutil

import numpy as np
import pytest

import lopt
from lopt.reports.run_files import read_metrics, read_records
from lopt.storage.built_ins import BUILT_INS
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


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v*/optimizers/*.eqx")), ids=lambda x: x.stem)
def test_a_saved_optimizer_makes_the_update_that_it_made(path):
    recorded = json.loads(path.with_suffix(".json").read_text())["notes"]["update"]
    assert_close(third_update(lopt.load(path)), np.array(recorded), 1e-3)


def test_checkpoints_of_every_kind_keep_their_leaves():
    recorded = json.loads((FIXTURES / f"v{VERSIONS[-1]}" / "checkpoints.json").read_text())
    assert checkpoint_leaves() == recorded and set(BUILT_INS) < set(recorded)
