"""Users' data, named in a recipe."""

import numpy as np
import pytest

from lopt._internal.checks import UserError
from lopt.datasets import from_arrays, from_text
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.datasets.helpers import assert_same

X, Y = [[1.5, 2], [3, 4], [5, 6]], ["a", "b", "a"]


@pytest.fixture
def data_of(tmp_path):
    """Builds a recipe that lies beside its files, and not in the working directory."""
    (tmp_path / "mes données.csv").write_text("Kind;x;y\na;1,5;2\nb;3;4\na;5;6\n")
    (tmp_path / "bad.csv").write_text("x,y\n1,a\n,b\n3,a\n")
    (tmp_path / "book.txt").write_text("Call and answer. " * 30)
    np.savez(tmp_path / "both.npz", x=X, y=Y)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)

    def data_of(data, task="SoftmaxRegression"):
        (tmp_path / "recipe.toml").write_text(
            'steps = 1\nmeta = { type = "optax.sgd", learning_rate = 0.1 }\n'
            f'[fit.task]\ntype = "{task}"\n[fit.task.data]\n{data}',
            encoding="utf-8",
        )
        return build_plan(read_recipe(str(tmp_path / "recipe.toml"))).trainer.task.data

    return data_of


@pytest.mark.parametrize(
    "data",
    [
        f'type = "datasets.from_arrays"\nx = {X}\ny = {Y}',
        'type = "datasets.from_file"\npath = "mes données.csv"\ntarget = "kind"',
        'type = "datasets.from_file"\npath = "both.npz"',
        'type = "datasets.from_file"\npath = "x.npy"\ntarget_file = "y.npy"',
    ],
)
def test_a_recipe_reads_tables_and_arrays(data_of, data):
    assert_same(data_of(data + "\nvalid = 0\nseed = 3"), from_arrays(X, Y, valid=0, seed=3))


def test_a_recipe_reads_text(data_of, tmp_path):
    data = data_of('type = "datasets.from_text"\npath = "book.txt"', "CharGRU")
    assert_same(data, from_text(tmp_path / "book.txt"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('type = "datasets.from_file"\npath = "bad.csv"', r"Line 3, column 1 \('x'\) is empty"),
        ('type = "datasets.from_file"\npath = "bda.csv"', r"Did you mean 'bad\.csv'"),
        ('type = "datasets.load"\nname = "digit"', "Did you mean 'digits'"),
        ('type = "datasets.load"\nname = "mnist"\nfolder = "."', "does not hold mnist"),
    ],
)
def test_bad_data_is_reported_with_the_recipe_and_its_key(data_of, data, message):
    with pytest.raises(UserError, match=rf"(?s)recipe\.toml.*fit\.task\.data.*{message}"):
        data_of(data)
