"""Whatever a recipe holds, it gives a plan or a clean message."""

import contextlib
import tomllib
import traceback
from pathlib import Path
from unittest import mock

import jax
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import lopt
from lopt._internal.checks import UserError
from lopt.recipes.conversion import WrongTypeError
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.recipes.conftest import RECIPE


def keys_of(node, key=()):
    for name, child in node.items() if isinstance(node, dict) else ():
        yield (*key, name)
        yield from keys_of(child, (*key, name))


SECTIONS = ["seed", "define", "fit", "evaluation", "validation", "checkpoints", "callbacks"]
KEYS = st.sampled_from([*keys_of(tomllib.loads(RECIPE)), *((name,) for name in SECTIONS)])
# No dots or colons in free text, so that it names no file or module to run.
TEXT = st.text(st.characters(codec="utf-8", exclude_characters=".:"), max_size=5)
WORDS = st.sampled_from(["type", "ref", "every", "tasks", "PES", "Quadratics", "optax.sgd", "*"])
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.dates() | WORDS | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS | TEXT, inner, max_size=2),
    max_leaves=4,
)


def is_deliberate(error):
    """Whether a check of lopt's refused the recipe. The builder rewords any other error too."""
    while isinstance(error, UserError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, tomllib.TOMLDecodeError | UnicodeDecodeError):
        return True
    last = traceback.extract_tb(error.__traceback__)[-1]
    ours = last.filename.startswith(str(Path(lopt.__file__).parent)) and "raise" in last.line
    return ours and isinstance(error, ValueError | WrongTypeError)


@pytest.fixture(scope="module")
def attempt(tmp_path_factory):
    file = tmp_path_factory.mktemp("fuzz") / "recipe.toml"

    def attempt(data, overrides=()):
        """Returns the plan, or `None` if it was refused."""
        file.write_bytes(data)
        try:
            plan = build_plan(recipe := read_recipe(file, overrides))
        except UserError as error:
            assert str(error).startswith((str(file), "Cannot set ")) and is_deliberate(error), error
            return None
        assert (plan.steps, plan.seed) == (recipe.table["steps"], recipe.table.get("seed", 0))
        # The outer optimizer is optax's, which checks nothing until it is used.
        weights, outer = jax.ShapeDtypeStruct((), float), plan.trainer.learner.outer_optimizer
        jax.eval_shape(lambda x: outer.update(x, outer.init(x), x), weights)
        return plan

    return attempt


def test_a_sound_recipe_is_built_and_a_crash_is_not_taken_for_a_refusal(attempt):
    assert attempt(RECIPE.encode()) and not attempt(RECIPE.encode(), ["steps=0"])
    for crash in (lambda *_: int("a"), lambda *_: {}["a"]):
        with mock.patch("lopt.recipes.building._call", crash), pytest.raises(AssertionError):
            attempt(RECIPE.encode())


@settings(max_examples=150)
@given(st.integers(0, len(RECIPE)), st.integers(0, 6), st.binary(max_size=6))
def test_a_recipe_with_damaged_bytes_is_built_or_cleanly_refused(attempt, start, length, insert):
    data = RECIPE.encode()
    attempt(data[:start] + insert + data[start + length :])


@pytest.mark.slow
@settings(max_examples=300)
@given(KEYS, st.none() | VALUES)
def test_any_value_at_any_key_is_built_or_cleanly_refused(attempt, key, value):
    table = node = tomllib.loads(RECIPE)
    for name in key[:-1]:
        node = node[name]
    with contextlib.suppress(KeyError):
        del node[key[-1]]
    if value is not None:
        node[key[-1]] = value
    attempt(tomli_w.dumps(table).encode())


@pytest.mark.heavy
@settings(max_examples=200)
@given(
    KEYS,
    st.lists(WORDS | TEXT, max_size=2),
    TEXT | VALUES.map(lambda value: tomli_w.dumps({"x": [value]})[5:].strip()[:-1].strip(", \n")),
)
def test_any_override_is_built_or_cleanly_refused(attempt, key, more, value):
    attempt(RECIPE.encode(), [f"{'.'.join([*key, *more])}={value}"])
