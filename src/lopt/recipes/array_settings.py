"""Turns a trainer's floats, such as `sigma` and the outer rate, into arrays where it can.

An array in a trainer is an argument of its compiled step, whereas a float is compiled into it. So
the runs of a sweep that differ only in these values share one program. Every run is built this way,
so that a run of a sweep has the same program when it is resumed by itself.
"""

from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import equinox as eqx
import jax
import optax
from jax.tree_util import Partial

from lopt.recipes.conversion import takes_scalar_array
from lopt.training.outer_optimizer import default_outer_optimizer


def for_module(
    constructor: Any, parameters: Mapping[str, Parameter], arguments: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of an Equinox module, with an array for each float that may be one."""
    if not (isinstance(constructor, type) and issubclass(constructor, eqx.Module)):
        return arguments
    floats = [name for name, x in arguments.items() if type(x) is float and name in parameters]
    accepted = [name for name in floats if takes_scalar_array(parameters[name].annotation)]
    return arguments | {name: jax.device_put(arguments[name]) for name in accepted}


def for_outer_optimizer(built: Any, constructor: Any, arguments: dict[str, Any]) -> Any:
    """Rebuilds an outer optimizer so that its rate is a leaf of the pytree, and not in a closure.

    `built` is returned as it is unless it is optax's or the default one, with a float for its rate.
    """
    if constructor is default_outer_optimizer:
        rate_name = "step_scale"
    elif getattr(constructor, "__module__", "").startswith("optax."):
        rate_name = "learning_rate"
    else:
        return built
    if type(arguments.get(rate_name)) is not float:
        return built
    settings = arguments | {rate_name: jax.device_put(arguments[rate_name])}
    init = Partial(_init, constructor, settings)
    update = Partial(_update, constructor, settings)
    return optax.GradientTransformationExtraArgs(init, update)


def _init(constructor: Callable[..., Any], settings: dict[str, Any], params: Any) -> Any:
    return constructor(**settings).init(params)


def _update(
    constructor: Callable[..., Any], settings: dict[str, Any], *arguments: Any, **extra: Any
) -> Any:
    return optax.with_extra_args_support(constructor(**settings)).update(*arguments, **extra)
