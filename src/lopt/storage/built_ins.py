"""Rebuilds a built-in optimizer from its constructor's arguments, as a template for `load`.

The arguments are read from a module's attributes when it is saved. They are kept only if building
from them gives the same module apart from its weights. A module that was modified after it was
built fails that test.
"""

import functools
import inspect
import json
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
import optax.contrib
from jaxtyping import PyTree

from lopt._internal.checks import check_choice
from lopt._pretrained.auto_soap import AutoSoap
from lopt._pretrained.retired.muon_controller import MuonController
from lopt._pretrained.retired.soap_controller import SoapController
from lopt.kfac.algorithm import KFAC
from lopt.kfac.controller import KFACController
from lopt.kfac.settings import LearnableSchedule
from lopt.optimizers.hyperparameters import Hyperparameters, constructor_arguments
from lopt.optimizers.learned.controllers import AdamController, RateController
from lopt.optimizers.learned.mlp import AdafactorMLPOptimizer, MLPOptimizer
from lopt.optimizers.learned.recurrent import CoordinateRNN, HierarchicalOptimizer
from lopt.optimizers.learned.sgd_and_adam import LearnableAdam, LearnableMomentum, LearnableSGD
from lopt.optimizers.published.celo2 import Celo2
from lopt.optimizers.published.scheduled import Celo, VeLO
from lopt.storage.leaves import is_array, list_leaves

# A name in a file is only ever looked up here, and never imported.
BUILT_INS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        AdafactorMLPOptimizer,
        AdamController,
        AutoSoap,
        Celo,
        Celo2,
        CoordinateRNN,
        HierarchicalOptimizer,
        Hyperparameters,
        KFAC,
        KFACController,
        LearnableAdam,
        LearnableMomentum,
        LearnableSGD,
        MLPOptimizer,
        MuonController,
        RateController,
        SoapController,
        VeLO,
    )
}


def find_arguments(module: PyTree) -> dict[str, Any] | None:
    """The arguments, as JSON data, from which `rebuild` gets all of `module` but its weights."""
    name = type(module).__name__
    if type(module) is not BUILT_INS.get(name):
        return None
    if isinstance(module, Hyperparameters):
        given = constructor_arguments(module)
    else:
        names = [key for key in _parameters(name) if key != "key" and hasattr(module, key)]
        given = {key: getattr(module, key) for key in names}
    # A constructor takes the first value of a weight either as a number or as an array.
    for learned in ("number", "array"):
        try:
            arguments = {key: _encode(value, learned) for key, value in given.items()}
            if _same_but_for_weights(rebuild(name, arguments), module):
                return arguments
        except (TypeError, ValueError):
            continue
    return None


def rebuild(name: str, arguments: dict[str, Any]) -> PyTree:
    """A template, with shapes in place of arrays. Nothing is drawn or allocated."""
    if name not in BUILT_INS:
        raise ValueError(f"{name!r} is not a built-in optimizer")
    return _rebuild(name, json.dumps(arguments), jax.config.values["jax_enable_x64"])


@functools.lru_cache(maxsize=16)
def _rebuild(name: str, arguments: str, x64: bool) -> PyTree:
    """The arguments come as JSON so that they can be hashed. `x64` is only for the cache key."""

    def construct() -> PyTree:
        key = {"key": jr.key(0)} if "key" in _parameters(name) else {}
        given = {field: _decode(value) for field, value in json.loads(arguments).items()}
        return BUILT_INS[name](**given, **key)

    return eqx.filter_eval_shape(construct)


def _parameters(name: str) -> list[str]:
    return list(inspect.signature(BUILT_INS[name].__init__).parameters)[1:]


def _optax_optimizers() -> dict[str, Any]:
    """By name, the functions of optax that take a rate."""
    contributed = {f"contrib.{name}": x for name, x in vars(optax.contrib).items()}
    return {
        name: function
        for name, function in (vars(optax) | contributed).items()
        if inspect.isfunction(function)
        and "learning_rate" in inspect.signature(function).parameters
    }


def _same_but_for_weights(template: PyTree, module: PyTree) -> bool:
    if list_leaves(template) != list_leaves(module):
        return False
    template_settings = eqx.filter(template, is_array, inverse=True)
    module_settings = eqx.filter(module, is_array, inverse=True)
    return eqx.tree_equal(template_settings, module_settings) is True


def _encode(value: Any, learned: str) -> Any:
    """An argument as JSON data. An array's value is left out, since the file of leaves has it.

    `learned` is `"number"` or `"array"`: the form of the placeholder that `_decode` puts in an
    array's place.
    """
    if is_array(value):
        return {"learned": learned}
    if isinstance(value, LearnableSchedule):
        return {"schedule": [value.num_steps, value.num_knots]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple):
        return [_encode(item, learned) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"table": {key: _encode(item, learned) for key, item in value.items()}}
    for name, function in _optax_optimizers().items():
        if function is value:
            return {"optax": name}
    raise TypeError(f"A {type(value).__name__} has no form in JSON.")


def _decode(value: Any) -> Any:
    """Undoes `_encode`, with a placeholder that any constructor accepts for what is learned."""
    match value:
        case {"learned": learned}:
            return 0.5 if learned == "number" else jnp.full((), 0.5, jnp.float32)
        case {"schedule": [num_steps, num_knots]}:
            return LearnableSchedule(1.0, num_steps, num_knots)
        case {"float": str(text)}:
            return float(text)
        case {"optax": str(name)}:
            check_choice("optimizer", name, _optax_optimizers())
            return _optax_optimizers()[name]
        case {"table": dict(table)}:
            return {key: _decode(item) for key, item in table.items()}
        case list():
            return tuple(_decode(item) for item in value)
    return value
