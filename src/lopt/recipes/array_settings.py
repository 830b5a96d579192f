"""Makes arrays of a trainer's floats where they are accepted, such as `sigma` and the outer rate.

An array in a trainer is an argument of its compiled step, and a float is a part of it. So the runs
of a sweep that differ only in these share one program. It is done for every run, so that a run of a
sweep is the same run when it is resumed by itself.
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
    """An optimizer like the one that was `built`, whose rate is a leaf and not in a closure."""
    is_optaxs = getattr(constructor, "__module__", "").startswith("optax.")
    name = "step_scale" if constructor is default_outer_optimizer else "learning_rate"
    if not (is_optaxs or name == "step_scale") or type(arguments.get(name)) is not float:
        return built
    call = constructor, arguments | {name: jax.device_put(arguments[name])}
    return optax.GradientTransformationExtraArgs(Partial(_init, *call), Partial(_update, *call))


def _init(constructor: Callable[..., Any], settings: dict[str, Any], params: Any) -> Any:
    return constructor(**settings).init(params)


def _update(
    constructor: Callable[..., Any], settings: dict[str, Any], *arguments: Any, **extra: Any
) -> Any:
    return optax.with_extra_args_support(constructor(**settings)).update(*arguments, **extra)
