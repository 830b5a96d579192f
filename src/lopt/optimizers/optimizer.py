"""The base class of optimizers, and how the built-in ones keep their hyperparameters.

An optimizer is called as optax's are, but is a pytree whose arrays meta-training can change.
Whatever it reads beyond gradients is a keyword parameter of `init` or `update`. A caller may offer
any of `RUN_INPUTS` to any optimizer, since they are facts about the run and ask for nothing. Every
other keyword is a setting, so a method that does not name it refuses it.

A hyperparameter that is *meta-learned* is stored as a logarithm if it is positive (`as_log`), and
as a logit if it is a decay (`as_logit`), so no meta-update can leave the range in which the rule
makes sense.

A *fixed* setting, such as `step_scale`, is a static field, which meta-training leaves alone. But
`optax.inject_hyperparams` passes it as an array, which a static field cannot hold. The field is
then `None` (`static_setting`), and the optimizer's `array_settings` has the value. `read_setting`
finds it in either place.
"""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Float, Int, PyTree, Shaped

from lopt._internal.checks import check_count, check_positive
from lopt._internal.pickling import AbstractPicklable
from lopt._internal.trees import leaf_paths

ScalarSetting = float | int | Float[Array, ""]
"""A fixed setting: a number, or an array from a schedule."""

InitialValue = float | Float[Array, ""]
"""Where a meta-learned hyperparameter starts. An array lets a sweep compile once."""

RUN_INPUTS = {
    "init": ("num_steps", "key", "batch", "predict", "l2"),
    "update": ("num_steps", "loss", "loss_fn", "key", "batch", "predict", "l2"),
}
"""What meta-training and evaluation offer to each method."""

_Value = TypeVar("_Value")

# How to supply each keyword that an optimizer may need.
_HINTS = {
    "loss": "Pass `loss=` to `update` or to PyTorch's `step`, or `value=` after `to_optax`.",
    "num_steps": "Pass `num_steps=` to `to_optax` or `init`, or meta-train on episodes that end.",
    "predict": "Pass `predict=`, or define `predict` on the task.",
    "batch": "Pass `batch=`.",
    "key": "Pass `key=`.",
}


class AbstractOptimizer(AbstractPicklable):
    """Turns gradients into updates.

    A learned optimizer *is* its weights: its floating-point array leaves are the meta-parameters,
    while Python numbers and static fields are settings.

    `params` is any pytree of arrays and may have `None` leaves. The built-in optimizers also take
    a whole Equinox model. Give each method a keyword parameter for each thing that it reads. The
    keywords that are listed below may be passed to any optimizer, and reach it only if it names
    them. Any other keyword that it does not name is a `TypeError`.

    ```python
    class SignDescent(lopt.AbstractOptimizer):
        log_rate: jax.Array  # An array, so it is meta-learned.

        def init(self, params):
            return None

        def update(self, grads, state, params):
            rate = jnp.exp(self.log_rate)
            return jax.tree.map(lambda grad: -rate * jnp.sign(grad), grads), state
    ```
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Wrap the class's own `init` and `update`, so that they accept every run input.
        for name in RUN_INPUTS.keys() & vars(cls).keys():
            method = getattr(cls, name)
            named = keywords_of(method)
            if named is not None:
                unread = set(RUN_INPUTS[name]) - set(named)
                setattr(cls, name, _without_keywords(method, unread))

    @abc.abstractmethod
    def init(self, params: PyTree) -> PyTree:
        """Makes the state that precedes the first update.

        **Arguments:**

        - `params`: The parameters to be trained.

        It may also take `num_steps`, the length of the run (`None` if it has no end); `key`; a
        `batch`; and `predict(params, batch, key)` if the task defines it.

        **Returns:**

        The state: any pytree. `update` must keep its structure, shapes and dtypes, since a compiled
        loop carries it.
        """

    @abc.abstractmethod
    def update(self, grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        """Computes one update.

        **Arguments:**

        - `grads`: The gradient of the loss at `params`. For a complex parameter it is the conjugate
            of what `jax.grad` gives, as in optax.
        - `state`: What `init` or the last `update` returned.
        - `params`: The current parameters.

        It may also take `loss`, its value at `params`; `loss_fn(params)`, the loss on the same
        batch; `key`; the `batch`; and `predict(params, batch, key)` if the task defines it, with
        the task's `l2` if it has one. `to_optax` also offers its `num_steps` here, which may differ
        from those that a restored state began with.

        **Returns:**

        The updates and the next state. Updates are added to the parameters, as in optax, and have
        their shapes and dtypes.
        """

    def metrics(self, state: PyTree) -> dict[str, Shaped[Array, ""]]:
        """Reports on the last update.

        **Arguments:**

        - `state`: What `update` returned.

        **Returns:**

        Scalars by name. By default there are none.
        """
        return {}

    def state_by_path(self, state: PyTree, params: PyTree) -> dict[str, PyTree]:
        """Finds what the state holds for each parameter.

        By default it looks for parts of the state that are shaped like `params`, as optax's are.
        An optimizer that uses `features.init_tensors` defines it with `features.by_path`.

        **Arguments:**

        - `state`: What `init` or `update` returned.
        - `params`: The parameters.

        **Returns:**

        Each parameter's state, by a path such as `"layers[0].weight"`. By default that is a
        dictionary of arrays, by their own places in the state, such as `"[0].mu"`.
        """
        params = eqx.filter(params, eqx.is_inexact_array)

        def shapes(tree: PyTree) -> list[Any]:
            return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

        def is_like_params(node: PyTree) -> bool:
            has_same_structure = jax.tree.structure(node) == jax.tree.structure(params)
            return has_same_structure and shapes(node) == shapes(params)

        places = leaf_paths(state, is_like_params)
        parts = jax.tree.leaves(state, is_like_params)
        arrays = {
            place: jax.tree.leaves(part)
            for place, part in zip(places, parts, strict=True)
            if is_like_params(part)
        }
        if not arrays:
            raise ValueError(
                f"No part of the state of {type(self).__name__} is shaped like the parameters. If "
                "it is from `init_tensors`, pass it to `lopt.features.by_path`."
            )
        return {
            path: {place: leaves[index] for place, leaves in arrays.items()}
            for index, path in enumerate(leaf_paths(params))
        }


def keywords_of(method: Callable[..., Any]) -> list[str] | None:
    """The names of a method's parameters, or `None` if it takes any keyword."""
    parameters = inspect.signature(method).parameters
    takes_any_keyword = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return None if takes_any_keyword else list(parameters)


def _without_keywords(method: Callable[..., Any], unread: set[str]) -> Callable[..., Any]:
    """Wraps `method` so that it accepts the keywords in `unread`, and ignores them."""

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return method(*arguments, **{k: x for k, x in keywords.items() if k not in unread})

    return call


def require(optimizer: AbstractOptimizer, name: str, value: _Value | None) -> _Value:
    """Returns the keyword's `value`. If that is `None`, an error says how to supply it."""
    if value is None:
        raise ValueError(f"{type(optimizer).__name__} needs `{name}`. {_HINTS[name]}")
    return value


def require_num_steps(optimizer: AbstractOptimizer, num_steps: Any) -> Int[Array, ""]:
    """The length of the run, as an array.

    It must be given. An array's value is not checked, since meta-training traces it.
    """
    require(optimizer, "num_steps", num_steps)
    if not isinstance(num_steps, Array):
        check_count("num_steps", num_steps)
    return jnp.array(num_steps, jnp.int32)


def check_steps_left(steps_left: Any) -> None:
    """Checks that `steps_left` is a single count, or infinity if the end is not yet known."""
    if not hasattr(steps_left, "dtype") and steps_left != jnp.inf:
        check_count("steps_left", steps_left, 0)
    if jnp.ndim(steps_left):
        raise ValueError(f"`steps_left` must be one number, got the shape {jnp.shape(steps_left)}.")


def broadcast_mask(mask: Any, params: PyTree) -> PyTree:
    """A boolean for each leaf of `params`, from a `mask` such as `optax.adamw` takes."""
    # An Equinox model of booleans can be called, but is a mask all the same.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)

    def spread(flag: Any, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda _: False if flag is None else flag, subtree)

    try:
        return jax.tree.map(spread, mask, params, is_leaf=lambda node: node is None)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`mask` must be a pytree of booleans like `params`: {error}") from None


def as_log(name: str, value: float | Array) -> Float[Array, ""]:
    """Checks that the argument called `name` is positive, and returns its logarithm."""
    _check_setting(name, value)
    return jnp.log(jnp.asarray(value, jnp.float32))


def as_logit(name: str, value: float | Array) -> Float[Array, ""]:
    """Checks that the argument called `name` is between 0 and 1, and returns its logit."""
    logarithm = as_log(name, value)
    check_decay(name, value)
    return logarithm - jnp.log(jnp.asarray(1 - value, jnp.float32))


def check_decay(name: str, value: ScalarSetting) -> None:
    """Checks that the argument called `name` is from 0 to below 1, unless it is traced."""
    _check_setting(name, value, or_zero=True)
    if not isinstance(value, Tracer) and value >= 1:
        raise ValueError(f"`{name}` must be below 1, got {_as_number(value)!r}.")


def static_setting(name: str, value: ScalarSetting, *, or_zero: bool = False) -> float | None:
    """A positive setting's value for its static field: `None` if it was given as an array."""
    _check_setting(name, value, or_zero=or_zero)
    return None if isinstance(value, Array) else float(value)


def array_settings(**settings: ScalarSetting) -> dict[str, Float[Array, ""]]:
    """Those of the settings that were given as arrays."""
    return {name: x.astype(jnp.float32) for name, x in settings.items() if isinstance(x, Array)}


def read_setting(optimizer: Any, name: str) -> ScalarSetting:
    """The value of an optimizer's setting, however it was given."""
    return optimizer.array_settings.get(name, getattr(optimizer, name))


def _check_setting(name: str, value: object, *, or_zero: bool = False) -> None:
    # An array may come from a schedule, and a warm-up starts at zero.
    if not isinstance(value, Tracer):
        check_positive(name, _as_number(value), or_zero=or_zero or isinstance(value, Array))


def _as_number(value: object) -> object:
    return value.item() if isinstance(value, Array) and value.ndim == 0 else value
