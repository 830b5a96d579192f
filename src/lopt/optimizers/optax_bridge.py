"""Conversions between optax's optimizers and lopt's, in both directions.

`FromOptax` lets a hand-designed optimizer go wherever a learned one can, and `to_optax` lets a
learned one go into any optax training loop. The two interfaces differ in little more than the names
of keywords: optax's `value` and `value_fn` are `loss` and `loss_fn` here.

Flax cannot save the Equinox modules that lopt's states are made of until it is told how. So the
`init` of a converted optimizer also registers them with `flax.serialization`.
"""

import difflib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jaxtyping import Array, Int, PyTree

from lopt._internal.checks import check_count, suggest
from lopt._internal.trees import as_arrays
from lopt.optimizers.optimizer import AbstractOptimizer, keywords_of, require

AnyOptimizer = AbstractOptimizer | optax.GradientTransformation


_OPTAX_NAMES = {"loss": "value", "loss_fn": "value_fn"}
# Keywords of `to_optax` that go to every `update` as well as to `init`, if `update` names them.
_ALSO_FOR_UPDATE = "num_steps", "predict", "batch_size"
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

    def init(
        self,
        params: PyTree,
        *,
        num_steps: Any = None,
        key: Any = None,
        batch: PyTree = None,
        predict: Any = None,
    ) -> PyTree:
        params = eqx.filter(as_arrays(params), eqx.is_inexact_array)
        if isinstance(self.transformation, _Converted):
            inputs = {"num_steps": num_steps, "key": key, "batch": batch, "predict": predict}
            return self.transformation.init(params, **_without_none(inputs))  # pyright: ignore[reportCallIssue]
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

    Its `update` needs `params`, and takes the loss as optax's `value=`. It passes on the other
    keywords that the optimizer reads. The rest are left for other members of a chain, unless one
    looks like a misspelling.

    It takes the parameters that optax's own optimizers take: Python floats, complex arrays, and in
    `init` the shapes from `jax.eval_shape`. The update of an integer is zero.

    ```python
    optimizer = lopt.to_optax(lopt.pretrained(), num_steps=1000)
    params = grads = {"weight": jnp.ones((3, 4))}
    state = optimizer.init(params)
    updates, state = optimizer.update(grads, state, params)
    params = optax.apply_updates(params, updates)
    ```

    For a complex parameter, pass the conjugate of what `jax.grad` gives, as for optax.
    `optax.inject_hyperparams` can schedule an optimizer's `rate`, `step_scale`, `exp_scale` and
    `weight_decay`, if sizes such as `width` are listed in its `static_args`. `flax.serialization`
    saves the state, if Flax was imported before `init` was called.

    **Arguments:**

    - `optimizer`: Any `AbstractOptimizer`.
    - `num_steps`: The length of the run, for optimizers that plan for it.
    - `**init_extra`: Whatever else `optimizer.init` needs, such as K-FAC's `predict` and `batch`.
        A `predict` or a `batch_size` given here also goes to every `update`. The optimizer's own
        settings go to its constructor, and are refused here.

    **Returns:**

    An optax transformation, which can be chained, masked and pickled.
    """
    if not isinstance(optimizer, AbstractOptimizer):
        raise ValueError(
            "`optimizer` must be an AbstractOptimizer, such as `lopt.pretrained()`, got "
            f"{type(optimizer).__name__}."
        )
    if num_steps is not None and not isinstance(num_steps, Tracer):
        check_count("num_steps", num_steps.item() if isinstance(num_steps, Array) else num_steps)
    _check_init_keywords(optimizer, init_extra)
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
    """The `init` and `update` of one of our optimizers, with optax's signatures.

    They are methods and not closures, so that the transformation can be pickled.
    """

    optimizer: AbstractOptimizer
    init_extra: dict[str, Any]

    def init(self, params: PyTree, **extra: Any) -> PyTree:
        extra |= self.init_extra
        num_steps = inspect.signature(self.optimizer.init).parameters.get("num_steps")
        is_required = num_steps is not None and num_steps.default is num_steps.empty
        if is_required and "num_steps" not in extra:
            require(self.optimizer, "num_steps", None)
        state = self.optimizer.init(as_arrays(params), **extra)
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
        from_init = {name: self.init_extra.get(name) for name in _ALSO_FOR_UPDATE}
        extra = _keywords_for_update(self.optimizer, _without_none(from_init) | extra)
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


def _check_init_keywords(optimizer: AbstractOptimizer, keywords: Iterable[str]) -> None:
    """Refuses a keyword of `to_optax` that would have no effect, and says where it belongs."""
    named = keywords_of(optimizer.init)
    if named is None:
        return
    allowed = [*named[1:], "num_steps", "key", "batch", "predict"]  # The first is `params`.
    kind = type(optimizer).__name__
    for name in keywords:
        if name in allowed:
            continue
        if name in (keywords_of(type(optimizer).__init__) or ()):
            advice = f"Give it to `{kind}` or `lopt.pretrained`, whichever made the optimizer."
        elif name in (keywords_of(optimizer.update) or ()):
            advice = "Give it to `update`."
        elif name in ("learning_rate", "lr"):
            advice = "It has no such setting. To scale its steps, chain `optax.scale` after it."
        else:
            advice = suggest(name, allowed)
        raise TypeError(f"`to_optax` takes no `{name}` for a {kind}. {advice}")


def _keywords_for_update(optimizer: AbstractOptimizer, extra: dict[str, Any]) -> dict[str, Any]:
    """Keeps those of the keywords in `extra` that `optimizer.update` names.

    `optax.chain` passes every keyword to every member, so the others are dropped without an error,
    unless one looks like a misspelling.
    """
    named = keywords_of(optimizer.update)
    if named is None:
        return extra
    keywords = named[3:]  # After `grads`, `state` and `params`.
    for name in extra.keys() - set(keywords):
        meant = difflib.get_close_matches(name, keywords, n=1, cutoff=0.87)
        if meant:
            raise TypeError(f"`update` takes no `{name}`. Did you mean `{meant[0]}`?")
    return {name: value for name, value in extra.items() if name in keywords}


def _map_gradients(function: Callable[[Any, Any], Any], grads: PyTree, other: PyTree) -> PyTree:
    """`jax.tree.map` that also visits the places where `grads` has `None`."""
    return jax.tree.map(function, grads, other, is_leaf=lambda leaf: leaf is None)


def _without_none(extra: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in extra.items() if value is not None}


def _register_with_flax(state: PyTree) -> None:
    """Teaches `flax.serialization` every module in `state`, if the user has imported Flax."""
    serialization = sys.modules.get("flax.serialization")
    if serialization is None:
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
