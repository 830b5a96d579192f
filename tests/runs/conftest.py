import shutil

import pytest

from tests.runs.processes import TOY, Run


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The folder of a whole run of the toy recipe, to be read only."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    Run(TOY / "toy.toml", "--out", folder).wait()
    return folder


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of it, with checkpoints of steps 20, 30 and 40."""
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture
def halfway(finished):
    """That run, as if it had been killed between steps 30 and 40."""
    for file in [*finished.glob("checkpoints/*40.*"), *finished.glob("optimizer.*")]:
        file.unlink()
    return finished
