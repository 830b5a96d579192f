"""Conversions between optax's optimizers and ours."""

from typing import Any, final

import equinox as eqx
import jax
import optax
from jaxtyping import PyTree

from lopt.checks import check_count
from lopt.optimizers.base import AbstractOptimizer

AnyOptimizer = AbstractOptimizer | optax.GradientTransformation


@final
class FromOptax(AbstractOptimizer):
    """Any optax optimizer, as an `AbstractOptimizer` with nothing to meta-train.

    One that takes extra arguments, such as `optax.lbfgs`, gets `value`, `grad` and `value_fn`.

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
        params = eqx.filter(params, eqx.is_inexact_array)
        if isinstance(self.transformation, _Converted):
            return self.transformation.init(params, **_given(extra))  # pyright: ignore[reportCallIssue]
        return self.transformation.init(params)

    def update(
        self, grads: PyTree, state: PyTree, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        params = eqx.filter(params, eqx.is_inexact_array)
        extra = {_OPTAX_NAMES.get(name, name): value for name, value in _given(extra).items()}
        transformation = optax.with_extra_args_support(self.transformation)
        # optax relies on JAX's default promotion rules, whichever ones the caller has chosen.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            updates, state = transformation.update(grads, state, params, grad=grads, **extra)
        return jax.tree.map(lambda u, p: u.astype(p.dtype), updates, params), state


def to_optax(
    optimizer: AbstractOptimizer, num_steps: int | None = None, **init_extra: Any
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer for use in an optax training loop.

    Its `update` needs `params`, takes the loss as optax's `value=`, and passes on other keywords.

    **Arguments:**

    - `optimizer`: Any `AbstractOptimizer`.
    - `num_steps`: The length of the run, for optimizers that plan for it.
    - `**init_extra`: Whatever else `optimizer.init` needs, such as K-FAC's `predict` and `batch`.
        A `predict` given here also goes to every `update`.
    """
    if not isinstance(optimizer, AbstractOptimizer):
        raise ValueError(
            "`optimizer` must be an AbstractOptimizer, such as `lopt.pretrained()`, got "
            f"{type(optimizer).__name__}."
        )
    if num_steps is not None:
        check_count("num_steps", num_steps)
    every_step = _given({"predict": init_extra.get("predict")})

    def init(params: PyTree, **extra: Any) -> PyTree:
        return optimizer.init(params, **(extra | _given({"num_steps": num_steps}) | init_extra))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError(
                f"{type(optimizer).__name__} needs `params`: call `update(grads, state, params)`."
            )
        extra = {_OUR_NAMES.get(name, name): value for name, value in extra.items()}
        return optimizer.update(updates, state, params, **(every_step | extra))

    return _Converted(init, update)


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
    """A transformation whose `init` takes keywords too."""


_OPTAX_NAMES = {"loss": "value", "loss_fn": "value_fn"}
_OUR_NAMES = {theirs: ours for ours, theirs in _OPTAX_NAMES.items()}


def _given(extra: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in extra.items() if value is not None}
