"""Conversions between optax's optimizers and lopt's, in both directions.

`FromOptax` lets a hand-designed optimizer go wherever a learned one can, and `to_optax` lets a
learned one go into any optax training loop. The two interfaces differ in little more than the names
of keywords: optax's `value` and `value_fn` are `loss` and `loss_fn` here.

Flax cannot save the Equinox modules that lopt's states are made of until it is told how. So the
`init` of a converted optimizer also registers them with `flax.serialization`.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jaxtyping import Array, Int, PyTree

from lopt._internal.checks import check_count
from lopt._internal.trees import as_arrays
from lopt.optimizers.optimizer import AbstractOptimizer

AnyOptimizer = AbstractOptimizer | optax.GradientTransformation


_OPTAX_NAMES = {"loss": "value", "loss_fn": "value_fn"}
_OUR_NAMES = {theirs: ours for ours, theirs in _OPTAX_NAMES.items()}


@final
class FromOptax(AbstractOptimizer):
    """Any optax optimizer, as an `AbstractOptimizer` with nothing to meta-train.

    One that takes extra arguments, such as `optax.lbfgs`, gets `value`, `grad` and `value_fn`.

    ```python
    adam = lopt.FromOptax(optax.adam(1e-3))
    params = grads = jnp.ones(3)
    updates, state = adam.update(grads, adam.init(params), params)
    ```

    **Arguments:**

    - `transformation`: For example `optax.adam(1e-3)`.
    """

    transformation: optax.GradientTransformation = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not isinstance(self.transformation, optax.GradientTransformation):
            raise ValueError(
                "`transformation` must be an optax optimizer, such as `optax.adam(1e-3)`, "
                f"got {self.transformation!r}."
            )

    def init(self, params: PyTree, **extra: Any) -> PyTree:
        params = eqx.filter(as_arrays(params), eqx.is_inexact_array)
        if isinstance(self.transformation, _Converted):
            return self.transformation.init(params, **_without_none(extra))  # pyright: ignore[reportCallIssue]
        return self.transformation.init(params)

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        params = eqx.filter(as_arrays(params), eqx.is_inexact_array)
        extra = _without_none(extra)
        extra = {_OPTAX_NAMES.get(name, name): value for name, value in extra.items()}
        transformation = optax.with_extra_args_support(self.transformation)
        # optax relies on JAX's default promotion rules, whichever ones the caller has chosen.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            updates, state = transformation.update(grads, state, params, grad=grads, **extra)
        updates = jax.tree.map(lambda update, param: update.astype(param.dtype), updates, params)
        return updates, state


def to_optax(
    optimizer: AbstractOptimizer, num_steps: int | Int[Array, ""] | None = None, **init_extra: Any
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer for use in an optax training loop.

    Its `update` needs `params`, takes the loss as optax's `value=`, and passes on other keywords.
    It takes the parameters that optax's own optimizers take: Python floats, complex arrays, and in
    `init` the shapes from `jax.eval_shape`. The update of an integer is zero.

    ```python
    optimizer = lopt.to_optax(lopt.pretrained("v2"), num_steps=1000)
    params = grads = {"weight": jnp.ones((3, 4))}
    state = optimizer.init(params)
    updates, state = optimizer.update(grads, state, params)
    params = optax.apply_updates(params, updates)
    ```

    **Arguments:**

    - `optimizer`: Any `AbstractOptimizer`.
    - `num_steps`: The length of the run, for optimizers that plan for it.
    - `**init_extra`: Whatever else `optimizer.init` needs, such as K-FAC's `predict` and `batch`.
        A `predict` given here also goes to every `update`.

    **Returns:**

    An optax transformation, which can be chained, masked and pickled.
    """
    if not isinstance(optimizer, AbstractOptimizer):
        raise ValueError(
            "`optimizer` must be an AbstractOptimizer, such as `lopt.pretrained('v2')`, got "
            f"{type(optimizer).__name__}."
        )
    if num_steps is not None and not isinstance(num_steps, Tracer):
        check_count("num_steps", num_steps.item() if isinstance(num_steps, Array) else num_steps)
    methods = _OptaxMethods(optimizer, _without_none({"num_steps": num_steps}) | init_extra)
    return _Converted(methods.init, methods.update)


def as_optimizer(optimizer: Any) -> AbstractOptimizer:
    """Wraps one of optax's optimizers, and leaves one of ours as it is."""
    if isinstance(optimizer, optax.GradientTransformation):
        return FromOptax(optimizer)
    if not isinstance(optimizer, AbstractOptimizer):
        raise ValueError(
            "`optimizer` must be an AbstractOptimizer or one of optax's, such as "
            f"`optax.adam(1e-3)`, got {type(optimizer).__name__}."
        )
    return optimizer


class _Converted(optax.GradientTransformationExtraArgs):
    """What `to_optax` returns. `FromOptax` knows by this class that `init` takes keywords too."""


@dataclass(frozen=True, eq=False)
class _OptaxMethods:
    """One of our optimizers, called as optax calls its own. Closures could not be pickled."""

    optimizer: AbstractOptimizer
    init_extra: dict[str, Any]

    def init(self, params: PyTree, **extra: Any) -> PyTree:
        state = self.optimizer.init(as_arrays(params), **(extra | self.init_extra))
        _register_with_flax(state)
        return state

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError(
                f"{type(self.optimizer).__name__} needs `params`: call "
                "`update(grads, state, params)`."
            )
        extra = {_OUR_NAMES.get(name, name): value for name, value in extra.items()}
        extra = _without_none({"predict": self.init_extra.get("predict")}) | extra
        params = as_arrays(params)

        def zero_if_integer(grad: Any, param: Any) -> Any:
            is_integer_array = eqx.is_array(param) and param.dtype.kind in "biu"
            is_integer = is_integer_array or isinstance(param, int)
            return jnp.zeros_like(param) if is_integer and grad is not None else None

        # optax updates every leaf that has a gradient. An integer cannot be trained, so it stays.
        zeros = _map_gradients(zero_if_integer, updates, params)
        grads = as_arrays(updates)
        grads = _map_gradients(lambda grad, zero: grad if zero is None else None, grads, zeros)
        updates, state = self.optimizer.update(grads, state, params, **extra)
        return eqx.combine(updates, zeros), state


def _map_gradients(function: Callable[[Any, Any], Any], grads: PyTree, other: PyTree) -> PyTree:
    """`jax.tree.map` that also visits the places where `grads` has `None`."""
    return jax.tree.map(function, grads, other, is_leaf=lambda leaf: leaf is None)


def _without_none(extra: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in extra.items() if value is not None}


def _register_with_flax(state: PyTree) -> None:
    """Teaches `flax.serialization` every module in `state`, if the user has imported Flax."""
    if (serialization := sys.modules.get("flax.serialization")) is None:
        return

    def save(module: eqx.Module) -> dict[str, Any]:
        return serialization.to_state_dict(_dynamic_fields(module)[0])

    def restore(module: eqx.Module, saved: dict[str, Any]) -> eqx.Module:
        fields, structure = _dynamic_fields(module)
        restored = serialization.from_state_dict(fields, saved)
        return structure.unflatten(restored[name] for name in fields)

    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, eqx.Module)):
        if isinstance(node, eqx.Module):
            with suppress(ValueError):  # It is registered already.
                serialization.register_serialization_state(type(node), save, restore)
            _register_with_flax(_dynamic_fields(node)[0])


def _dynamic_fields(module: eqx.Module) -> tuple[dict[str, PyTree], Any]:
    """The fields that are not static, by name, and the structure that holds them."""
    fields, structure = jax.tree.flatten_with_path(module, is_leaf=lambda node: node is not module)
    return {jax.tree_util.keystr(path, simple=True): value for path, value in fields}, structure
