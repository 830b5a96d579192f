"""The compiled step: what it exchanges, and the sizes that it refuses."""

import re
from unittest import mock

import pytest

from lopt._internal.checks import UserError
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from lopt.runs.compiled import CompiledTrainer
from tests.runs.exchanges import exchanged_bytes
from tests.runs.processes import TOY

pytestmark = pytest.mark.usefixtures("standard_promotion")  # for optax's Adam

DRIFT = "trainer.estimators.drift"


def toy_plan(*overrides, recipe="toy.toml"):
    return build_plan(read_recipe(TOY / recipe, overrides), 2)


@pytest.mark.heavy
def test_the_bytes_exchanged_do_not_depend_on_num_tasks():
    few, many = (CompiledTrainer(toy_plan(f"{DRIFT}.num_tasks={count}")) for count in (2, 64))
    assert exchanged_bytes(few) == exchanged_bytes(many)
    # Three weights, and a few scalars.
    assert 3 * 4 < sum(exchanged_bytes(many)) < 20 * 4

    # More steps than the CPU's devices can queue without a deadlock.
    many.start(toy_plan().meta)
    assert [row["step"] for row in many.advance(300)] == list(range(1, 301))


@pytest.mark.parametrize(
    ("recipe", "setting", "what"),
    [
        ("toy.toml", f"{DRIFT}.num_tasks=1000000000", "The run needs at least 32.0 GB"),
        ("toy.toml", f"{DRIFT}.window=1000000000", "One step needs at least"),
        ("validated.toml", "define.tasks.dim=1000000000", "The run's state needs at least"),
        ("validated.toml", "validation.num_seeds=1000000000", "The validation needs at least 60"),
    ],
)
def test_sizes_that_cannot_fit_are_refused(recipe, setting, what):
    with mock.patch("lopt.runs.compiled.device_capacity", return_value=10**9):  # noqa: SIM117
        with pytest.raises(UserError) as caught:
            CompiledTrainer(toy_plan(setting, recipe=recipe))
    assert what in str(caught.value) and "this machine has 1.0 GB" in str(caught.value)


@pytest.mark.heavy
def test_a_tasks_batched_solves_take_one_matrix_at_a_time_on_every_device():
    solves = toy_plan(f"define.tasks={{type='{TOY / 'toy.py'}:Solves'}}", recipe="validated.toml")
    compiled = CompiledTrainer(solves)
    factorised = re.findall(r"= \(f32\[([\d,]+)\].*lapack_sgetrf", compiled.as_text())
    assert set(factorised) == {"32,32"}
    compiled.start(solves.meta)
    # The model moves little from 1 in one episode.
    assert compiled.advance(1)[0]["loss"] == pytest.approx(1 / 2 + 1 / 4 + 1 / 8, rel=0.03)
