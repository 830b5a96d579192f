"""The rule as a JAX optimizer: its settings, and its state in the structure of the parameters."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped

from lopt._pretrained import constants, packed_state, rate_schedule, rule
from lopt._pretrained.control import INPUTS
from lopt._pretrained.jax_stacks import Stack, plan_stacks
from lopt._pretrained.jax_step import Tensors, take_step
from lopt._pretrained.moments import summarise
from lopt.features.matrix_stacks import (
    StackPlan,
    layouts_by_index,
    on_automatic_axes,
    warn_of_guesses,
)
from lopt.features.tensor_layout import check_axes
from lopt.features.tensors import STATE_MISMATCH_MESSAGE, as_real_tensors, as_updates
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    ScalarSetting,
    array_settings,
    broadcast_mask,
    check_steps_left,
    read_setting,
    require_num_steps,
    static_setting,
)


class AutoSoapState(NamedTuple):
    """The state of `AutoSoap`. `momentum` and `records` have the structure of the parameters.

    - `timetable`: The rate's schedule, and how far the run has come along it.
    - `totals`: What is records for the whole model.
    - `momentum`: For each leaf, an array of its shape.
    - `records`: The rest of each leaf's state, as `packed_state` packs it. It has one more axis.
    """

    timetable: rate_schedule.RateSchedule
    totals: rule.Totals
    momentum: PyTree
    records: PyTree


@final
class AutoSoap(AbstractOptimizer):
    """Adam in the gradient's eigenbases, which finds its own step size for each tensor.

    This is the architecture of `lopt.pretrained()`. As constructed, its weights are zero and it
    follows a hand-written rule, whose form holds the laws by which a good rate scales. The weights
    correct that rule, from what they see of each tensor and of the run.

    At its first update it tells from the weights whether the model is trained, and which tensors
    in it are new. By its form, it solves noiseless least squares, leaves a tensor without a
    gradient where it is, keeps structural zeros, survives a gradient that is huge or not finite,
    and does not depend on the loss's scale.

    Without `num_steps`, or past them, the run has no end. `update(..., steps_left=n)` cools it
    down, so that the nth update from this one on is the last; `jnp.inf` stands for "not yet".

    ```python
    optimizer = lopt.AutoSoap()
    params = grads = {"weight": jnp.ones((3, 4))}
    state = optimizer.init(params, num_steps=1000)
    updates, state = optimizer.update(grads, state, params)
    ```

    Pass `steps_left` at every step of a compiled loop, and count it down. It counts updates, also
    inside `optax.MultiSteps`.

    In a trained model, the trained tensors take far shorter steps than new ones, and shorter still
    once the model starts to learn its examples by heart. A new head's steps lie between the two.
    Adapters, such as LoRA's, are trained as a small new model is.

    The state is in float32. For bfloat16 and float16 parameters it also keeps the remainder that
    rounding leaves, so that small steps add up. On a mesh, the devices divide the factorisations
    among them.

    **Arguments:**

    - `step_scale`: Multiplies every update.
    - `weight_decay`: Decoupled, as in AdamW, and added to the decay that it chooses: each step also
        subtracts `weight_decay * rate * p` from a tensor p, where `rate` is that tensor's own.
    - `mask`: Which leaves get `weight_decay`, as for `optax.adamw`: a pytree of booleans that is a
        prefix of the parameters, or a function that makes one. By default, all but the vectors do.
    - `fine_tune`: Whether the model is already trained. By default it sees for itself.
    - `axes`: Maps patterns of paths, in which `*` is any text, to a letter for each axis of the
        leaves that they match. `s` stacks independent tensors, `r` is part of the rows, and `c` is
        part of the columns. With no `c` the leaf is a vector, or a stack of them. `summary` shows
        the paths, and how each leaf is read.
    - `max_side`: The longest side that is rotated whole. A longer one is rotated in blocks.
    - `refresh_every`: The number of steps between updates of the eigenvectors. By default it is 7,
        and for a matrix whose sides are at least 256 long it is 19 at first and then 41.
    """

    weights: Float[Array, "hyperparameters inputs"]
    step_scale: float | None = eqx.field(static=True)
    weight_decay: float | None = eqx.field(static=True)
    mask: Any
    fine_tune: bool | None = eqx.field(static=True)
    axes: tuple[tuple[str, str], ...] = eqx.field(static=True)
    max_side: int = eqx.field(static=True)
    refresh_every: int | None = eqx.field(static=True)
    array_settings: dict[str, Float[Array, ""]]

    def __init__(
        self,
        *,
        step_scale: ScalarSetting = 1.0,
        weight_decay: ScalarSetting = 0.0,
        mask: Any = None,
        fine_tune: bool | None = None,
        axes: Mapping[str, str] | tuple | None = None,
        max_side: int = constants.MAX_SIDE,
        refresh_every: int | None = None,
    ):
        rule.check_settings(fine_tune, max_side, refresh_every)
        self.weights = jnp.zeros((len(constants.HYPERPARAMETERS), len(INPUTS)), jnp.float32)
        self.step_scale = static_setting("step_scale", step_scale)
        self.weight_decay = static_setting("weight_decay", weight_decay, or_zero=True)
        self.mask, self.fine_tune, self.axes = mask, fine_tune, check_axes(axes)
        self.max_side, self.refresh_every = max_side, refresh_every
        self.array_settings = array_settings(step_scale=step_scale, weight_decay=weight_decay)

    def init(self, params: PyTree, *, num_steps: Any = None) -> AutoSoapState:
        schedule = rate_schedule.start(jnp)
        if num_steps is not None:
            schedule = rate_schedule.with_length(jnp, schedule, require_num_steps(self, num_steps))
        warn_of_guesses(dict(layouts_by_index(params, dict(self.axes)).values()))
        momentum = {i: jnp.zeros_like(x) for i, x in as_real_tensors(params, params).items()}
        records = {
            i: jnp.stack([momentum[i]] * stack.copies, -1)
            for stack in self._stacks(params)
            for i in stack.indices
        }
        totals = rule.Totals(*(jnp.zeros((), jnp.float32) for _ in rule.Totals._fields))
        return AutoSoapState(
            schedule, totals, _as_tree(momentum, params), _as_tree(records, params)
        )

    @on_automatic_axes
    def update(
        self,
        grads: PyTree,
        state: AutoSoapState,
        params: PyTree,
        *,
        num_steps: Any = None,
        steps_left: Any = None,
    ) -> tuple[PyTree, AutoSoapState]:
        schedule = state.timetable
        if num_steps is not None:
            schedule = rate_schedule.with_length(jnp, schedule, require_num_steps(self, num_steps))
        if steps_left is not None:
            check_steps_left(steps_left)
            schedule = rate_schedule.ending_in(jnp, schedule, steps_left)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            now, schedule = rate_schedule.advance(jnp, schedule)
            updates, state = self._step(grads, state, params, now)
        return as_updates(updates, grads, params), state._replace(timetable=schedule)

    def metrics(self, state: AutoSoapState) -> dict[str, Shaped[Array, ""]]:
        """Reports on the last update.

        - `rate`: The geometric mean of the parameters' rates. `least_rate` and `greatest_rate` are
            the extremes, and `state_by_path` has each tensor's.
        - `skipped_steps`: The number of updates so far in which some gradient was not finite.
        - `trained`: The share of the parameters that it took to be trained already.
        """
        return state.totals.metrics()

    def state_by_path(self, state: AutoSoapState, params: PyTree) -> dict[str, PyTree]:
        """Each tensor's `Progress`, whose arrays have an entry for each of its matrices."""
        records = _by_index(state.records, params)
        paths = layouts_by_index(params, dict(self.axes))
        found = {}
        for stack in self._stacks(params):
            for index in stack.indices:
                packed = packed_state.join(stack.plan._replace(indices=[index]), records)
                found[index] = packed_state.read_progress(packed)
        return {path: found[index] for index, (path, _) in paths.items()}

    def summary(self, params: PyTree) -> str:
        """A table of how each leaf is read and why, and of the size of its state.

        **Arguments:**

        - `params`: The parameters, or their shapes from `jax.eval_shape`. For a Flax NNX model,
            pass `nnx.state(model, nnx.Param)`.
        """
        stacks = {index: stack for stack in self._stacks(params) for index in stack.indices}
        rows = []
        for index, (path, tensor_layout) in layouts_by_index(params, dict(self.axes)).items():
            size = math.prod(tensor_layout.shape) * (1 + stacks[index].copies)
            rows.append((path or "(the array)", tensor_layout, stacks[index].layout, size))
        return summarise(rows)

    def _stacks(self, params: PyTree) -> list[Stack]:
        return plan_stacks(params, dict(self.axes), self.max_side)

    def _step(
        self, grads: PyTree, state: AutoSoapState, params: PyTree, now: rate_schedule.SchedulePoint
    ) -> tuple[dict[int, Array], AutoSoapState]:
        """The updates by leaf index, and the next state. The caller advances the schedule."""
        stacks = self._stacks(params)
        if not stacks:
            return {}, state
        tensors = Tensors(
            grads=as_real_tensors(grads, params, dtype=None),
            params=as_real_tensors(params, params, dtype=None),
            momentum=_by_index(state.momentum, params),
            records=_by_index(state.records, params),
        )
        shapes = {i: (*x.plan.tensor_layout.shape, x.copies) for x in stacks for i in x.indices}
        if shapes != {i: x.shape for i, x in tensors.records.items()}:
            raise ValueError(STATE_MISMATCH_MESSAGE)

        fine_tune = jnp.float32(-1 if self.fine_tune is None else self.fine_tune)
        decays = self._weight_decays(params, stacks)
        settings = rule.Settings(read_setting(self, "step_scale"), decays, fine_tune)
        updates, tensors, totals = take_step(
            self.weights,
            stacks,
            tensors,
            settings,
            state.totals,
            now,
            state.timetable.step,
            self.refresh_every,
        )
        momentum = _as_tree(tensors.momentum, state.momentum)
        records = _as_tree(tensors.records, state.records)
        return updates, AutoSoapState(state.timetable, totals, momentum, records)

    def _weight_decays(self, params: PyTree, stacks: list[Stack]) -> Array | float:
        """The `weight_decay` of each matrix, which is zero where `mask` says so."""
        if self.weight_decay == 0:
            return 0.0
        flags = _by_index(broadcast_mask(self.mask, params), params)

        def for_part(plan: StackPlan) -> Array:
            is_matrix = "c" in plan.tensor_layout.letters
            own = [is_matrix if self.mask is None else flags[index] for index in plan.indices]
            return jnp.tile(jnp.array(own, jnp.float32), plan.tensor_layout.stack_shape[0])

        each = [for_part(part) for stack in stacks for part in stack.parts]
        return read_setting(self, "weight_decay") * jnp.concatenate(each)


def _is_none(node: PyTree) -> bool:
    return node is None


def _by_index(tree: PyTree, params: PyTree) -> dict[int, Any]:
    """The leaves of a tree like `params`, by the indices that `as_real_tensors` gives them."""
    leaves = jax.tree.leaves(tree, _is_none)
    if len(leaves) != len(jax.tree.leaves(params, _is_none)):
        raise ValueError(STATE_MISMATCH_MESSAGE)
    return {index: leaf for index, leaf in enumerate(leaves) if leaf is not None}


def _as_tree(arrays: Mapping[int, Array], like: PyTree) -> PyTree:
    """Undoes `_by_index`, with `None` for a leaf that has no array."""
    structure = jax.tree.structure(like, _is_none)
    return structure.unflatten(arrays.get(index) for index in range(structure.num_leaves))
