"""Files of every format version still load, and their runs still resume."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import lopt
from lopt.runs import folder as run_folder
from lopt.runs.metrics import read_metrics
from lopt.storage import manifest
from tests.runs.processes import Run

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = range(1, max(manifest.VERSION, run_folder.VERSION) + 1)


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
    output = Run(folder / "recipe.toml", "--resume", "--steps", 5).wait()
    assert "Resuming from step 4." in output and "Warning" not in output
    *old, new = read_metrics(folder / "metrics.jsonl")
    assert old == read_metrics(saved / "metrics.jsonl") and (new["step"], new["weight"]) == (5, 2)
    before, after = (lopt.load(x / "optimizer.eqx").mlp.layers[1].bias for x in (saved, folder))
    # One step of Adam at a rate of 0.01.
    assert 0 < np.abs(np.subtract(after, before)).max() < 0.02
