"""Whatever is done to the two files, loading gives the saved weights or a clean message."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lopt
from lopt._internal.checks import UserError
from tests.storage.test_modules import rewrite

SAVED = Path(__file__).parents[1] / "fixtures" / "v1" / "run" / "optimizer.eqx"

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["learned", "float", "table", "path"]), inner, max_size=2)
    ),
    max_leaves=4,
)
SPLICES = st.tuples(st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3))


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    def copy():
        for suffix in (".eqx", ".json"):
            shutil.copy(SAVED.with_suffix(suffix), folder)
        return folder / SAVED.name

    folder = tmp_path_factory.mktemp("fuzz")
    return copy


@pytest.fixture(scope="module")
def original():
    return lopt.load(SAVED)


def splice(path, start, removed, inserted):
    data = path.read_bytes()
    start %= len(data)
    path.write_bytes(data[:start] + inserted + data[start + removed :])


def places(node, place=()):
    if isinstance(node, dict | list):
        for name in node if isinstance(node, dict) else range(len(node)):
            yield (*place, name)
            yield from places(node[name], (*place, name))


def assert_same_weights(loaded, original):
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(original), strict=True):
        assert np.array_equal(ours, theirs)


def is_intact(path):
    """Whether the file says what the saved one does. JSON may differ in its white space."""
    data, saved = path.read_bytes(), SAVED.with_suffix(path.suffix).read_bytes()
    with suppress(ValueError):
        return data == saved or (path.suffix == ".json" and json.loads(data) == json.loads(saved))
    return False


@example(suffix=".json", change=(1, 0, b" "))
@given(suffix=st.sampled_from([".eqx", ".json"]), change=SPLICES)
def test_altered_bytes_never_load_as_other_weights(fresh, original, suffix, change):
    path = fresh()
    splice(path.with_suffix(suffix), *change)
    if is_intact(path.with_suffix(suffix)):
        assert eqx.tree_equal(lopt.load(path), original)
    else:
        with pytest.raises(UserError, match="optimizer"):
            lopt.load(path)


@example(change=(0, 0, b""))
@given(change=SPLICES)
def test_altered_bytes_without_a_manifest_load_or_are_refused(fresh, original, change):
    path = fresh()
    path.with_suffix(".json").unlink()
    splice(path, *change)
    try:
        loaded = lopt.load(path, like=original)
    except UserError:
        assert not is_intact(path)
    else:
        # Altered numbers cannot be noticed, but they must be the ones that NumPy reads.
        with path.open("rb") as file:
            for leaf in jax.tree.leaves(eqx.filter(loaded, eqx.is_array)):
                np.testing.assert_array_equal(leaf, np.load(file), strict=True)


RECORD = json.loads(SAVED.with_suffix(".json").read_text())
ARGUMENTS = [("arguments", name) for name in RECORD["arguments"]]


@pytest.mark.heavy
@settings(max_examples=200)
@given(place=st.sampled_from(list(places(RECORD))) | st.sampled_from(ARGUMENTS), value=VALUES)
@example(place=("notes", "step"), value=5)
@example(place=("arguments", "depth"), value=10**9)
@example(place=("arguments", "width"), value=10**9)
@example(place=("arguments", "width"), value=10**30)
@example(place=("arguments", "step_scale"), value=10**400)
def test_any_value_in_an_intact_manifest_loads_or_is_refused(fresh, original, place, value):
    path, record = fresh(), json.loads(json.dumps(RECORD))
    node = record
    for name in place[:-1]:
        node = node[name]
    node[place[-1]] = value
    rewrite(path, **record)
    for like in (None, original):
        try:
            assert_same_weights(lopt.load(path, like), original)
        except UserError:
            assert place != ("notes", "step"), "A note has no bearing on the weights."
