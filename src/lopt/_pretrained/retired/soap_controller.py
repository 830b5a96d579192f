"""The architecture of `lopt.pretrained("v2")`.

Each leaf is read as a stack of matrices or vectors. For each of those, at each step, the learned
weights choose hyperparameters (`soap_hyperparameters`), `soap_rule` finds a direction under them,
and this file sets the step's length.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from lopt._internal.paths import align_columns
from lopt._internal.trees import select
from lopt._pretrained.retired.soap_hyperparameters import (
    HYPERPARAMETER_RANGES,
    INPUT_RANGES,
    History,
    choose_hyperparameters,
    extend_history,
    init_history,
)
from lopt._pretrained.retired.soap_rule import (
    RuleState,
    init_rule,
    preconditioned_direction,
    rotated_sides,
)
from lopt._pretrained.retired.soap_schedule import RateSchedule, start_schedule
from lopt.features.matrix_stacks import (
    init_stacks,
    layouts_by_index,
    on_automatic_axes,
    stacks_by_path,
    update_stacks,
)
from lopt.features.tensor_layout import TensorLayout, check_axes
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    ScalarSetting,
    array_settings,
    broadcast_mask,
    read_setting,
    require_num_steps,
    static_setting,
)
from lopt.optimizers.soap.eigenbases import Matrix, Scalar

RATE, WARM_UP = 0.028, 20
# A trained convolutional network needs longer steps than a trained transformer can bear.
FINE_TUNING_SCALE, KERNEL_FINE_TUNING_SCALE = 0.03, 0.09


class MatrixState(NamedTuple):
    """What is kept for one matrix or vector."""

    rule: RuleState
    history: History


class SoapControllerState(eqx.Module):
    """The rate's schedule (`timetable`), and the state of each stack of matrices."""

    timetable: RateSchedule
    stacks: list[MatrixState]


@final
class SoapController(AbstractOptimizer):
    """Adam in the gradient's eigenbases, with its rate and decays learned, matrix by matrix.

    This is the architecture of `lopt.pretrained("v2")`. As constructed, its weights are zero and it
    follows a hand-written starting rule of SOAP's family. In a run of N steps, a tensor p moves by
    0.028 √(RMS(p) + 0.01) √(1000 / N) times that direction, with 20 steps of warm-up and a linear
    decay. The weights correct that rule: they map sixteen facts about a tensor and the run to six
    hyperparameters.

    With any weights, it solves noiseless least squares, leaves a tensor without a gradient where it
    is, survives a gradient that is huge or not finite, and does not depend on the loss's scale.

    Past `num_steps`, the steps stay as small as the last one. Without `num_steps` the run is
    open-ended. `update(..., steps_left=n)` then cools it down, so that the nth update from this one
    on is the last. Pass that once, or count it down; `jnp.inf` stands for "not yet".

    ```python
    optimizer = lopt.SoapController()
    params = grads = {"weight": jnp.ones((3, 4))}
    state = optimizer.init(params, num_steps=1000)
    updates, state = optimizer.update(grads, state, params)
    ```

    **Arguments:**

    - `step_scale`: Multiplies every update.
    - `weight_decay`: Decoupled, as in AdamW: each step also subtracts `weight_decay * rate * p`
        from a tensor p, where `rate` is that tensor's own.
    - `mask`: Which leaves decay, as for `optax.adamw`: a pytree of booleans that is a prefix of the
        parameters, or a function that makes one from them. By default, all but the vectors do.
    - `fine_tune`: Whether the model is already trained, and so needs far shorter steps.
    - `axes`: Maps patterns of paths, in which `*` is any text, to a letter for each axis of the
        leaves that they match. `s` stacks independent tensors, `r` is part of the rows, and `c` is
        part of the columns. With no `c` the leaf is a vector, or a stack of them. `summary` shows
        the paths, and how each leaf is read.
    """

    weights: Float[Array, "6 16"]
    step_scale: float | None = eqx.field(static=True)
    weight_decay: float | None = eqx.field(static=True)
    mask: Any
    fine_tune: bool = eqx.field(static=True)
    axes: tuple[tuple[str, str], ...] = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(
        self,
        *,
        step_scale: ScalarSetting = 1.0,
        weight_decay: ScalarSetting = 0.0,
        mask: Any = None,
        fine_tune: bool = False,
        axes: Mapping[str, str] | tuple | None = None,
    ):
        if not isinstance(fine_tune, bool):
            raise ValueError(f"`fine_tune` must be True or False, got {fine_tune!r}.")
        self.weights = jnp.zeros((len(HYPERPARAMETER_RANGES), len(INPUT_RANGES)), jnp.float32)
        self.step_scale = static_setting("step_scale", step_scale)
        self.weight_decay = static_setting("weight_decay", weight_decay, or_zero=True)
        self.mask, self.fine_tune, self.axes = mask, fine_tune, check_axes(axes)
        self.array_settings = array_settings(step_scale=step_scale, weight_decay=weight_decay)

    def init(self, params: PyTree, *, num_steps: Any = None) -> SoapControllerState:
        num_steps = None if num_steps is None else require_num_steps(self, num_steps)
        stacks = init_stacks(_init_matrix, params, dict(self.axes))
        return SoapControllerState(start_schedule(num_steps), stacks)

    @on_automatic_axes
    def update(
        self, grads: PyTree, state: SoapControllerState, params: PyTree, *, steps_left: Any = None
    ) -> tuple[PyTree, SoapControllerState]:
        schedule = state.timetable
        if steps_left is not None:
            schedule = schedule.ending_in(steps_left)
        base_rate = RATE * schedule.remaining() * jax.lax.rsqrt(schedule.horizon / 1000)
        base_rate *= read_setting(self, "step_scale")

        def update_matrix(
            layout: TensorLayout,
            past: MatrixState,
            mean_square: Scalar,
            grad: Matrix,
            decayed: Matrix,
        ) -> tuple[Matrix, MatrixState]:
            scale = jnp.sqrt(mean_square + 1e-35) + 0.01
            hyperparameters = choose_hyperparameters(
                self.weights, layout, scale, past.rule, past.history, schedule
            )
            direction, rule, measurements = preconditioned_direction(
                grad, past.rule, hyperparameters, schedule
            )
            if self.weight_decay != 0 and (self.mask is not None or "c" in layout.letters):
                direction += read_setting(self, "weight_decay") * decayed
            warm_up = jnp.minimum(rule.num_used.astype(jnp.float32) / WARM_UP, 1)
            rate = base_rate * warm_up * jnp.sqrt(scale) * jnp.exp(hyperparameters.rate)
            if self.fine_tune:
                is_kernel = len(layout.letters.replace("s", "")) > 3
                rate *= KERNEL_FINE_TUNING_SCALE if is_kernel else FINE_TUNING_SCALE
            history = extend_history(past.history, hyperparameters, measurements, schedule)
            is_used = rule.num_used > past.rule.num_used
            state = MatrixState(rule, select(is_used, history, past.history))
            return jnp.where(is_used, -rate, 0) * direction, state

        decayed = params if self.mask is None else _apply_mask(self.mask, params)
        updates, stacks = update_stacks(
            update_matrix, state.stacks, grads, params, decayed, axes=dict(self.axes)
        )
        return updates, SoapControllerState(schedule.advance(), stacks)

    def state_by_path(self, state: SoapControllerState, params: PyTree) -> dict[str, PyTree]:
        return stacks_by_path(state.stacks, params, dict(self.axes))

    def summary(self, params: PyTree) -> str:
        """A table of how each leaf is read and why, and of the size of its state.

        **Arguments:**

        - `params`: The parameters, or their shapes from `jax.eval_shape`.
        """
        lines = [("Leaf", "Shape", "Axes", "Read as", "State", "Why")]
        parameters = kept = 0
        for path, layout in layouts_by_index(params, dict(self.axes)).values():
            state = jax.tree.leaves(eqx.filter_eval_shape(_init_matrix, layout))
            size = layout.stack_shape[0] * sum(leaf.size for leaf in state)
            reason = layout.reason + (", a guess" if layout.may_mix_layers else "")
            cells = str(layout.shape), layout.letters, _describe(layout), f"{size:,}", reason
            lines.append((path or "(the array)", *cells))
            parameters += math.prod(layout.shape)
            kept += size
        return (
            f"{align_columns(lines)}\n{parameters:,} parameters. The state has {kept:,} numbers, "
            f"{kept / max(parameters, 1):.2f} for each, in {4 * kept / 1e6:,.1f} MB."
        )


def _init_matrix(layout: TensorLayout) -> MatrixState:
    return MatrixState(init_rule(layout), init_history())


def _describe(layout: TensorLayout) -> str:
    """Such as "4 matrices of 8 by 16, both sides rotated"."""
    count, rows, columns = layout.stack_shape
    if min(rows, columns) == 1:
        return f"{count} {'vector' if count == 1 else 'vectors'} of {rows * columns}"
    one, many = ("table", "tables") if layout.is_table else ("matrix", "matrices")
    left, right = rotated_sides(layout)
    if left and right:
        sides = "both sides"
    elif left or right:
        sides = "rows" if left else "columns"
    else:
        sides = "not"
    return f"{count} {one if count == 1 else many} of {rows} by {columns}, {sides} rotated"


def _apply_mask(mask: Any, params: PyTree) -> PyTree:
    """The parameters, with zeros in place of those that do not decay."""
    arrays = eqx.filter(params, eqx.is_inexact_array)
    return jax.tree.map(
        lambda decays, x: None if x is None else jnp.where(decays, x, 0),
        broadcast_mask(mask, params),
        arrays,
    )
