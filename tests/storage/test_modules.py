"""`lopt.save` and `lopt.load`."""

import inspect
import io
import json
import math
import re
import sys
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt._internal.checks import UserError
from lopt._internal.records import encode_record
from lopt.optimizers.published.celo2 import Celo2
from lopt.optimizers.published.scheduled import Celo, VeLO
from lopt.storage.built_ins import BUILT_INS
from lopt.storage.manifest import VERSION


def filled(make):
    """A module whose weights are NumPy's random numbers, which cost nothing to compile."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jax.device_put(np.asarray(100 * rng.normal(size=leaf.shape), leaf.dtype))

    return jax.tree.map(fill, eqx.filter_eval_shape(make))


def mlp(width=3, **settings):
    return filled(lambda: lopt.MLPOptimizer(width, 1, **settings, key=jr.key(0)))


def rewrite(path, **changes):
    """Changes a manifest as a faulty writer might: with a checksum that matches."""
    record = json.loads(path.with_suffix(".json").read_text()) | changes
    kind, version, _ = (record.pop(name, None) for name in ("format", "version", "checksum"))
    unchecked = inspect.unwrap(encode_record)
    path.with_suffix(".json").write_bytes(unchecked(kind, version, record))


@pytest.fixture
def path(tmp_path):
    lopt.save(tmp_path / "optimizer.eqx", mlp())
    return tmp_path / "optimizer.eqx"


MAKERS = [
    lambda: lopt.Hyperparameters(optax.adam, learning_rate={"*": 0.1}, knots={"learning_rate": 2}),
    lambda: Celo(2, 3, key=jr.key(0)),
    lambda: Celo2(0.1, 0.2, 1, 3, key=jr.key(0)),
    lambda: VeLO(2, 3, 4, 5, key=jr.key(0)),
    lambda: lopt.KFACController(l2=0.1, blocks={"dense": "diagonal"}),
    lambda: lopt.MLPOptimizer(5, 3, 0.25, 0.5, key=jr.key(0)),
    lambda: lopt.AdafactorMLPOptimizer(depth=0, key=jr.key(0)),
    lambda: lopt.LearnableSGD(0.1),
    lambda: lopt.LearnableSGD(0.1, 0.01),
    lambda: lopt.LearnableMomentum(),
    lambda: lopt.LearnableAdam(),
    lambda: lopt.RateController(key=jr.key(0)),
    lambda: lopt.AdamController(key=jr.key(0)),
    lambda: lopt.HierarchicalOptimizer(key=jr.key(0)),
    lambda: lopt.CoordinateRNN(key=jr.key(0)),
    lambda: lopt.MuonController(step_scale=2, weight_decay=0.1),
    lambda: lopt.AutoSoap(fine_tune=False, max_side=64, refresh_every=5),
    lambda: lopt.SoapController(fine_tune=True, weight_decay=0.1, axes={"*a*": "src"}),
    lambda: lopt.KFAC("adaptive", 0.9, 1, max_damping=math.inf, blocks={"*": "diagonal"}),
    lambda: lopt.KFAC(lopt.kfac.LearnableSchedule(0.1, 50, num_knots=3), 0.9, 0.1),
    lambda: lopt.KFAC(jnp.ones((), jnp.float32), 0.9, 0.1, axis_name=("a", "b")),
]


@pytest.mark.parametrize("make", MAKERS)
def test_a_built_in_needs_no_template_and_its_file_is_equinoxs(tmp_path, make):
    module, plain = filled(make), io.BytesIO()
    lopt.save(tmp_path / "new" / "module", module)
    eqx.tree_serialise_leaves(plain, module)
    assert (tmp_path / "new" / "module.eqx").read_bytes() == plain.getvalue()
    assert {file.name for file in (tmp_path / "new").iterdir()} == {"module.eqx", "module.json"}
    loaded = lopt.load(str(tmp_path / "new" / "module"))
    assert jax.tree.structure(loaded) == jax.tree.structure(module)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(module), strict=True):
        assert type(ours) is type(theirs) and np.array_equal(ours, theirs)


def test_built_ins_lists_every_optimizer_with_a_constructor_of_plain_values():
    exports = {name: getattr(lopt, name) for name in lopt.__all__ if name[0].isupper()}
    optimizers = {name for name, x in exports.items() if lopt.AbstractOptimizer in x.__mro__[1:]}
    assert set(BUILT_INS) == {type(eqx.filter_eval_shape(make)).__name__ for make in MAKERS}
    assert set(BUILT_INS) == optimizers - {"FromOptax"} | {"Celo", "Celo2", "VeLO"}


def test_any_pytree_comes_back_bit_for_bit(tmp_path):
    def tree(x):
        return {
            "half": jax.device_put(np.array([x, -0.0, np.nan], jnp.bfloat16)),
            "numpy": [
                np.full((2, 3), x, order="F") * np.arange(3),
                np.float32(x),
                np.zeros((0, 2)),
            ],
            "flags": (jax.device_put(np.array(x > 0)), None, "text", 0.5, True, jax.nn.relu),
            "key": jr.key(x),
        }

    lopt.save(tmp_path / "tree.v1", tree(7))
    loaded = lopt.load(tmp_path / "tree.v1", like=tree(0))
    assert loaded.pop("key") == jr.key(7) and (tmp_path / "tree.v1.json").exists()
    expected = jax.tree.leaves(tree(7) | {"key": None})
    for ours, theirs in zip(jax.tree.leaves(loaded), expected, strict=True):
        assert type(ours) is type(theirs)
        assert ours.tobytes() == theirs.tobytes() if eqx.is_array(ours) else ours == theirs


def test_a_changed_built_in_or_a_namesake_needs_a_template(tmp_path):
    def relu(x):
        return x

    class LearnableSGD(eqx.Module):
        log_rate: jax.Array

    swapped = eqx.tree_at(lambda x: x.mlp.activation, mlp(), relu)
    for module in (swapped, LearnableSGD(jnp.ones(())), lopt.KFAC(rate=relu)):
        lopt.save(tmp_path / "a.eqx", module)
        with pytest.raises(UserError, match="needs a template"):
            lopt.load(tmp_path / "a.eqx")
        assert eqx.tree_equal(lopt.load(tmp_path / "a.eqx", like=module), module)


def test_a_file_without_a_manifest_is_still_checked(tmp_path):
    path, one, two = tmp_path / "a.eqx", np.zeros(1), np.ones(2)
    eqx.tree_serialise_leaves(path, [one, two, 0.5])
    assert lopt.load(path, [one, two * 0, 0.5])[1].tolist() == [1, 1]
    for like, reason in [
        (None, "has no a.json"),
        ([one, two], "more leaves"),
        ([one, two, 0.5, one], "too few leaves"),
        ([two, one, 0.5], r"file has float64\[1\] where the template has `\[0\]` \(float64\[2\]"),
        ([one, two, 0.25], "is 0.5 in the file, and 0.25 in the template"),
    ]:
        with pytest.raises(UserError, match=reason):
            lopt.load(path, like)


@pytest.mark.parametrize(
    ("suffix", "change", "reason"),
    [
        (".eqx", lambda data: data[:-1], "optimizer.eqx is truncated"),
        (".eqx", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "optimizer.eqx was altered"),
        (".eqx", lambda data: data + b"\0", "optimizer.eqx was altered"),
        (".json", lambda data: data[:-9], "optimizer.json is damaged"),
        (".json", lambda data: data.replace(b"0.01", b"0.02"), "optimizer.json was altered"),
        (".json", lambda data: re.sub(rb'(?<="version": )\d+', b"7", data), "format version 7"),
    ],
)
def test_damage_is_refused_by_name(path, suffix, change, reason):
    file = path.with_suffix(suffix)
    file.write_bytes(change(file.read_bytes()))
    for like in (None, mlp()):
        with pytest.raises(UserError, match=reason):
            lopt.load(path, like)


def test_a_manifest_may_be_reformatted(path):
    record = json.loads(path.with_suffix(".json").read_text())
    text = json.dumps(record, indent=8, sort_keys=True).replace("\n", "\r\n")
    path.with_suffix(".json").write_text(text, "utf-8-sig")
    assert lopt.load(path).width == 3


def test_a_newer_format_is_refused(path):
    rewrite(path, version=VERSION + 1)
    with pytest.raises(UserError, match=f"format version {VERSION + 1}.*Upgrade"):
        lopt.load(path)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: mlp(step_scale=0.5), r"`\.step_scale` is 0.01 in the file, and 0.5 in the"),
        (lambda: mlp(4), r"`\.width` is 3 in the file, and 4 in the template"),
        (lambda: eqx.tree_at(lambda x: x.mlp.activation, mlp(), jnp.tanh), "is relu in.*and tanh"),
        (lambda: mlp().mlp, "the class is MLPOptimizer in the file, and MLP in the template"),
    ],
)
def test_a_template_with_other_settings_is_refused(path, make, reason):
    with pytest.raises(UserError, match=reason):
        lopt.load(path, like=make())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("ba", r"another order: the file has `\.a` .* where the template has `\.b`"),
        ("a", r"the file has the leaf `\.b`"),
        ("abc", r"the template has the leaf `\.c`"),
        ("ac", r"the file has the leaf `\.b`"),
    ],
)
def test_a_class_whose_fields_have_changed_is_refused(tmp_path, fields, reason):
    def rule(names):
        kind = type("Rule", (eqx.Module,), {"__annotations__": dict.fromkeys(names, np.ndarray)})
        return kind(*[np.zeros(2) for _ in names])

    lopt.save(tmp_path / "a.eqx", rule("ab"))
    with pytest.raises(UserError, match=reason):
        lopt.load(tmp_path / "a.eqx", like=rule(fields))


@pytest.mark.parametrize("name", ["this", "os.system", "save", "Trainer"])
def test_only_built_in_optimizers_are_built_from_a_name(path, name):
    rewrite(path, **{"class": name})
    with pytest.raises(UserError, match="is not a built-in optimizer"):
        lopt.load(path)
    assert "this" not in sys.modules


def test_nothing_is_unpickled(tmp_path):
    with (tmp_path / "a.eqx").open("wb") as file:
        np.save(file, np.array([{}], object), allow_pickle=True)
    with mock.patch("pickle.load", side_effect=AssertionError), pytest.raises(UserError):
        lopt.load(tmp_path / "a.eqx", like=np.zeros(1))


@pytest.mark.parametrize(
    "text",
    [
        '{"width": 3}',
        '{"epoch": 1}\n{"epoch": 2}\n',
        '// Mine\n{"width": 3}',
        '{"leaves": 31}',
        "é",
    ],
)
def test_a_json_file_of_the_users_is_not_replaced(text, tmp_path):
    (tmp_path / "model.json").write_bytes(content := text.encode("latin-1"))
    with pytest.raises(UserError, match=r"model\.json is not lopt's"):
        lopt.save(tmp_path / "model.eqx", mlp())
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]


def test_a_manifest_that_was_cut_short_is_replaced(tmp_path):
    lopt.save(tmp_path / "model.eqx", mlp())
    manifest = tmp_path / "model.json"
    manifest.write_bytes(manifest.read_bytes()[:60])
    lopt.save(tmp_path / "model.eqx", mlp())
    lopt.load(tmp_path / "model.eqx")


def test_a_class_is_refused_as_a_template(tmp_path):
    lopt.save(tmp_path / "optimizer.eqx", lopt.LearnableSGD())
    with pytest.raises(UserError, match=r"an instance, such as `LearnableSGD\(...\)`"):
        lopt.load(tmp_path / "optimizer.eqx", like=lopt.LearnableSGD)
