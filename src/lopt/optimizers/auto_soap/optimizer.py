"""The rule as a JAX optimizer: its settings, and its state in the structure of the parameters."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from lopt._internal.paths import align_columns
from lopt._internal.trees import replace_if, select
from lopt.features.axes import Reading, check_axes
from lopt.features.tensors import OTHER_PARAMETERS, as_real_tensors, as_updates
from lopt.optimizers.auto_soap import direction, rule, timetable, trained
from lopt.optimizers.auto_soap.arrays import Backend
from lopt.optimizers.auto_soap.control import INPUTS, KNOBS
from lopt.optimizers.auto_soap.layout import (
    LARGEST_STACK,
    MAX_SIDE,
    PROGRESS_SIZE,
    Layout,
    choose_layout,
    read_progress,
)
from lopt.optimizers.matrix_stacks import (
    StackPlan,
    on_automatic_axes,
    plan_stacks,
    read_parameters,
    warn_of_guesses,
)
from lopt.optimizers.optimizer import (
    AbstractOptimizer,
    ScalarSetting,
    array_settings,
    check_steps_left,
    read_setting,
    require_num_steps,
    spread_mask,
    static_setting,
)
from lopt.optimizers.soap.eigenbases import orthonormalise


class AutoSoapState(NamedTuple):
    """`momentum` and `records` have the structure of the parameters.

    A leaf's momentum has the leaf's shape, and its records have one more axis, of at most three.
    """

    timetable: timetable.Timetable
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

    weights: Float[Array, "knobs inputs"]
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
        max_side: int = MAX_SIDE,
        refresh_every: int | None = None,
    ):
        rule.check_settings(fine_tune, max_side, refresh_every)
        self.weights = jnp.zeros((len(KNOBS), len(INPUTS)), jnp.float32)
        self.step_scale = static_setting("step_scale", step_scale)
        self.weight_decay = static_setting("weight_decay", weight_decay, or_zero=True)
        self.mask, self.fine_tune, self.axes = mask, fine_tune, check_axes(axes)
        self.max_side, self.refresh_every = max_side, refresh_every
        self.array_settings = array_settings(step_scale=step_scale, weight_decay=weight_decay)

    def init(self, params: PyTree, *, num_steps: Any = None) -> AutoSoapState:
        plan = timetable.start(jnp)
        if num_steps is not None:
            plan = timetable.with_length(jnp, plan, require_num_steps(self, num_steps))
        readings = read_parameters(params, dict(self.axes))
        warn_of_guesses(dict(readings.values()))
        tensors = as_real_tensors(params, params)
        momentum = {i: jnp.zeros_like(x) for i, x in tensors.items()}
        records = {
            i: jnp.stack([x] * self._layout(readings[i][1]).copies, -1) for i, x in momentum.items()
        }
        totals = rule.Totals(*(jnp.zeros((), jnp.float32) for _ in rule.Totals._fields))
        return AutoSoapState(plan, totals, _as_tree(momentum, params), _as_tree(records, params))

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
        plan = state.timetable
        if num_steps is not None:
            plan = timetable.with_length(jnp, plan, require_num_steps(self, num_steps))
        if steps_left is not None:
            check_steps_left(steps_left)
            plan = timetable.ending_in(jnp, plan, steps_left)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            now, plan = timetable.advance(jnp, plan)
            updates, state = self._step(grads, state, params, now)
        return as_updates(updates, grads, params), state._replace(timetable=plan)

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
        return {
            path: read_progress(StackPlan(reading, [index]).join_records(records))
            for index, (path, reading) in read_parameters(params, dict(self.axes)).items()
        }

    def summary(self, params: PyTree) -> str:
        """A table of how each leaf is read and why, and of the size of its state.

        **Arguments:**

        - `params`: The parameters, or their shapes from `jax.eval_shape`.
        """
        lines, parameters, kept = [("Leaf", "Shape", "Axes", "Read as", "State", "Why")], 0, 0
        for path, reading in read_parameters(params, dict(self.axes)).values():
            layout, count = self._layout(reading), math.prod(reading.shape)
            size, reason = count * (1 + layout.copies), reading.reason
            cells = str(reading.shape), reading.letters, layout.describe(reading.stack_shape[0])
            reason += ", a guess" * reading.may_mix_layers
            lines.append((path or "(the array)", *cells, f"{size:,}", reason))
            parameters, kept = parameters + count, kept + size
        return (
            f"{align_columns(lines)}\n{parameters:,} parameters. The state has {kept:,} numbers, "
            f"{kept / max(parameters, 1):.2f} for each, in {4 * kept / 1e6:,.1f} MB."
        )

    def _layout(self, reading: Reading) -> Layout:
        facts = reading.is_table, reading.rows_are_outputs
        return choose_layout(reading.shape, reading.letters, *facts, self.max_side)

    def _step(
        self, grads: PyTree, state: AutoSoapState, params: PyTree, now: timetable.Moment
    ) -> tuple[dict[int, Array], AutoSoapState]:
        plans = plan_stacks(params, dict(self.axes))
        if not plans:
            return {}, state
        divisions = [_divide(plan) for plan in plans]
        parts = [part for division in divisions for part in division]
        layouts = [self._layout(part.reading) for part in parts]
        tensors, grads = (as_real_tensors(tree, params) for tree in (params, grads))
        momentum, records = (_by_index(tree, params) for tree in (state.momentum, state.records))
        for part, layout in zip(parts, layouts, strict=True):
            shape = *part.reading.shape, layout.copies
            if any(index not in records or records[index].shape != shape for index in part.indices):
                raise ValueError(OTHER_PARAMETERS)
        stacks = [
            (*map(part.join, (grads, tensors, momentum)), part.join_records(records))
            for part in parts
        ]

        measured = [
            rule.Measured(layout, _measure(JAX, layout, *x[:2]), x[3][:, :PROGRESS_SIZE])
            for layout, x in zip(layouts, stacks, strict=True)
        ]
        fine_tune = JAX.array(-1 if self.fine_tune is None else self.fine_tune)
        decays = self._weight_decays(params, parts)
        settings = rule.Settings(read_setting(self, "step_scale"), decays, fine_tune)
        samples = [
            jnp.concatenate([trained.sample(part.join(tensors)) for part in division])
            for division in divisions
        ]
        decided, totals = rule.decide(
            JAX, self.weights, measured, lambda: samples, settings, state.totals, now
        )

        updates, step = {}, state.timetable.step
        for part, layout, stack, own in zip(parts, layouts, stacks, decided, strict=True):
            update, mean, record = _move(JAX, layout, *own, stack)
            updates |= part.split(update)
            momentum |= part.split(mean)
            records |= part.write_records(records, record)
        each_parts_knobs = (knobs for knobs, _ in decided)
        for plan, division in zip(plans, divisions, strict=True):
            knobs = [next(each_parts_knobs) for _ in division]
            self._turn_if_due(plan, knobs, grads, momentum, records, step)
        trees = _as_tree(momentum, state.momentum), _as_tree(records, state.records)
        # The old arrays are never chosen, but the compiler now shards the new ones as they were.
        trees = select(step >= 0, trees, (state.momentum, state.records))
        return updates, AutoSoapState(state.timetable, totals, *trees)

    def _turn_if_due(
        self,
        plan: StackPlan,
        knobs: list[direction.Knobs],
        grads: dict[int, Array],
        momentum: dict[int, Array],
        records: dict[int, Array],
        step: Array,
    ) -> None:
        """Replaces a stack's entries in `momentum` and `records`, given the knobs of its parts.

        A turn is rare, and long to compile. So it takes a stack whole, however large that is.
        """
        layout, count = self._layout(plan.reading), plan.reading.stack_shape[0]
        if not layout.is_rotated:
            return
        is_due, period = direction.plan_turn(layout, step, self.refresh_every)

        def join(*parts: Array) -> Array:
            return jnp.concatenate([x.reshape(count, -1) for x in parts], 1).ravel()

        def turn() -> tuple[dict[int, Array], dict[int, Array]]:
            arrays = plan.join(grads), plan.join(momentum), plan.join_records(records)
            mean, record = direction.turn(JAX, layout, jax.tree.map(join, *knobs), period, arrays)
            return plan.split(mean), plan.write_records(records, record)

        old = tuple({i: x[i] for i in plan.indices} for x in (momentum, records))
        for arrays, new in zip((momentum, records), replace_if(is_due, turn, old), strict=True):
            arrays |= new

    def _weight_decays(self, params: PyTree, plans: list[StackPlan]) -> Array | float:
        """The `weight_decay` of each matrix, which is zero where `mask` says so."""
        if self.weight_decay == 0:
            return 0.0
        flags = _by_index(spread_mask(self.mask, params), params)

        def for_stack(plan: StackPlan) -> Array:
            is_matrix = "c" in plan.reading.letters
            own = [is_matrix if self.mask is None else flags[index] for index in plan.indices]
            return jnp.tile(jnp.array(own, jnp.float32), plan.reading.stack_shape[0])

        return read_setting(self, "weight_decay") * jnp.concatenate([*map(for_stack, plans)])


def _divide(plan: StackPlan) -> list[StackPlan]:
    """The stack in parts of at most `LARGEST_STACK` parameters, or else of one leaf."""
    count, indices = max(LARGEST_STACK // math.prod(plan.reading.shape), 1), plan.indices
    return [StackPlan(plan.reading, indices[i : i + count]) for i in range(0, len(indices), count)]


def _is_none(node: PyTree) -> bool:
    return node is None


def _by_index(tree: PyTree, params: PyTree) -> dict[int, Any]:
    """The leaves of a tree like `params`, by the indices that `as_real_tensors` gives them."""
    leaves = jax.tree.leaves(tree, _is_none)
    if len(leaves) != len(jax.tree.leaves(params, _is_none)):
        raise ValueError(OTHER_PARAMETERS)
    return {index: leaf for index, leaf in enumerate(leaves) if leaf is not None}


def _as_tree(arrays: Mapping[int, Array], like: PyTree) -> PyTree:
    """Undoes `_by_index`, with `None` for a leaf that has no array."""
    structure = jax.tree.structure(like, _is_none)
    return structure.unflatten(arrays.get(index) for index in range(structure.num_leaves))


def _einsum(letters: str, first: Array, second: Array) -> Array:
    """Leaves out the axes of length one, which would keep XLA from its fastest products."""
    operands, result = letters.split("->")
    lengths = dict(zip(operands.replace(",", ""), first.shape + second.shape, strict=True))
    kept = "".join(x for x in letters if lengths.get(x) != 1)
    # An accelerator rounds a product's inputs by default, which would blur small eigenvalues.
    product = jnp.einsum(kept, first.squeeze(), second.squeeze(), precision="highest")
    return product.reshape([lengths[x] for x in result])


def _orthonormalise(matrices: Array) -> Array:
    return jax.vmap(orthonormalise)(matrices.reshape(-1, *matrices.shape[2:])).reshape(
        matrices.shape
    )


JAX = Backend(
    xp=jnp,
    array=lambda values: jnp.asarray(np.asarray(values, np.float32)),
    einsum=_einsum,
    mean_product=lambda first, second: jnp.mean(first * second, (-2, -1)),
    replace_if=replace_if,
    stop_gradient=jax.lax.stop_gradient,
    take_along_axis=jnp.take_along_axis,
    orthonormalise=_orthonormalise,
)
# The parts of a large stack are alike, so each of these is traced once for them all.
_measure, _move = (jax.jit(x, static_argnums=(0, 1)) for x in (direction.measure, direction.move))
