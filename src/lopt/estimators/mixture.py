"""An estimator made of many, of which each outer step runs only a few.

The target is the mean of the members' estimates gᵢ by shares wᵢ. Member i is run with a chance πᵢ
that is proportional to its share but at most 1, and that adds up to `per_step` over the members.
The estimate is then Horvitz and Thompson's,

    g = Σ wᵢ gᵢ / πᵢ    over the members that ran,

whose mean is the target. With such chances the coefficients wᵢ / πᵢ add up to 1 in every draw, so
dividing by their sum changes nothing, until a problem diverges and is to be left out.

Members that differ only in their arrays' values form a *group*, whose code is compiled once. A loop
runs it for each of a few *slots*, which the group's chosen members fill.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray, PyTree, UInt32

from lopt._internal.checks import check_choice, check_count, check_positive
from lopt._internal.trees import all_finite, as_threefry
from lopt.estimators.bound_unroll import global_norm
from lopt.estimators.estimate import Estimate
from lopt.estimators.estimator import AbstractEstimator, Estimators, name_estimators
from lopt.parallel.host_reads import raising_read_errors

# `MEMBER/was_run` says whether a member ran. `without_members` finds the members by this suffix.
_WAS_RUN = "/was_run"
# A member's arrays are copied into its slot at every step, so a larger one gets its own group.
_MAX_GROUPED_BYTES = 2**26


class MixtureState(eqx.Module):
    """The state of a `Mixture`.

    **Attributes:**

    - `members`: Each member's state.
    - `sizes`: For `balance`, two numbers for each member: a decaying sum of its gradients' norms,
        and a decaying count of them. Their ratio is its average norm.
    - `seed`: Folded into every call's key, as an `AbstractProblemEstimator`'s is.
    """

    members: tuple[PyTree, ...]
    sizes: tuple[Float[Array, "2"], ...]
    seed: UInt32[Array, ""]


@final
class Mixture(AbstractEstimator):
    """Runs a random few of its member estimators at each outer step. The rest keep their state.

    Its mean is that of running them all, and a step costs what the chosen members cost. Members
    that have the same shapes and settings are compiled once. A member's metrics are reported as
    `MEMBER/loss` and so on, with `MEMBER/was_run`; at a step that does not run it, its means are
    NaN and its counts 0.

    ```python
    members = {
        name: lopt.NRES(lopt.InnerTraining(task, schedule), num_tasks=8, window=20)
        for name, task in tasks.items()
    }
    trainer = lopt.Trainer({"all": lopt.Mixture(members, per_step=4)}, optax.adam(3e-3))
    ```

    Every member keeps its state in memory. A member's episodes wait while others run, so `meta`
    moves further within one of them than it otherwise would. Members whose data is on the host, or
    is over 64 MB, are each compiled by themselves. With `balance`, the result is no longer the
    gradient of the plain mean loss.

    **Arguments:**

    - `estimators`: The members: a list, or a dictionary whose keys name them in the metrics.
    - `per_step`: How many members a step runs. With more than there are, it runs them all.
    - `weights`: Each member's share of the objective, in a list or by name. Twice the share
        is run twice as often, up to every step. By default it is the member's `num_tasks`, as in a
        `Trainer`, or 1 if it has none.
    - `balance`: Divide each member's gradient by its own usual norm, so that members count by their
        `weights` and not by the scales of their losses.
    """

    estimators: tuple[AbstractEstimator, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    shares: tuple[float, ...] = eqx.field(static=True)
    chances: tuple[float, ...] = eqx.field(static=True)
    balance: bool = eqx.field(static=True)

    def __init__(
        self,
        estimators: Estimators,
        per_step: int = 4,
        weights: Sequence[float | int] | Mapping[str, float | int] | Any = None,
        balance: bool = False,
    ):
        check_count("per_step", per_step)
        named = name_estimators(estimators)
        self.names = tuple(named)
        self.estimators = tuple(named.values())
        self.balance = balance
        shares = _as_shares(weights, named)
        self.shares = tuple(shares.tolist())
        self.chances = tuple(_inclusion_probabilities(shares, per_step).tolist())

    @property
    def num_tasks(self) -> int:
        """The number of problems in all the members. A `Trainer` weighs the mixture by it."""
        return sum(member.num_tasks or 1 for member in self.estimators)

    @property
    def calls_per_episode(self) -> int:
        # A member advances only when it is chosen, so its episodes last longer by 1 / chance.
        return max(
            math.ceil(member.calls_per_episode / chance)
            for member, chance in zip(self.estimators, self.chances, strict=True)
            if chance > 0
        )

    def init(self, meta: PyTree, key: PRNGKeyArray, trainable: PyTree = None) -> MixtureState:
        seed_key, *keys = jr.split(key, 1 + len(self.estimators))
        members = zip(self.estimators, keys, strict=True)
        states = tuple(member.init(meta, key, trainable=trainable) for member, key in members)
        sizes = tuple(jnp.zeros(2, jnp.float32) for _ in states)
        return MixtureState(states, sizes, jr.bits(seed_key, (), jnp.uint32))

    def estimate(
        self, meta: PyTree, state: MixtureState, outer_step: Int[ArrayLike, ""], key: PRNGKeyArray
    ) -> tuple[Estimate, MixtureState]:
        return self._estimate(meta, state, jnp.asarray(outer_step, jnp.int32), key)

    @raising_read_errors
    @eqx.filter_jit
    def _estimate(
        self, meta: PyTree, state: MixtureState, outer_step: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Estimate, MixtureState]:
        key = jr.fold_in(as_threefry(key), state.seed + outer_step.astype(jnp.uint32))
        keys = jr.split(key, 1 + len(self.estimators))
        is_chosen = _draw_members(jnp.array(self.chances, jnp.float32), keys[-1])

        weighted_estimates, metrics = [], {}
        next_states = {}  # Each member's next state and sizes, by its index.
        for group in _find_groups(self.estimators, state.members):
            indices = np.array(group)
            was_run = is_chosen[indices]
            # Rounding can choose one member more than the chances add up to.
            num_slots = min(len(group), round(sum(self.chances)) + 1)
            # The chosen members fill the slots in order. Both arrays go by positions in `group`.
            [member_of_slot] = jnp.nonzero(was_run, size=num_slots, fill_value=len(group))
            slot_of_member = jnp.cumsum(was_run.astype(jnp.int32)) - 1

            estimates, slot_states = self._run_slots(
                group, member_of_slot, meta, state, outer_step, keys[indices]
            )
            weighted_estimates += self._weigh(group, member_of_slot, estimates)

            group_metrics = _member_metrics(estimates.metrics, was_run, slot_of_member)
            for position, index in enumerate(group):
                for name, values in group_metrics.items():
                    metrics[f"{self.names[index]}/{name}"] = values[position]
                old_state = state.members[index], state.sizes[index]
                next_states[index] = _take_if_run(
                    slot_states, slot_of_member[position], was_run[position], old_state
                )

        mean = Estimate.combine(weighted_estimates)
        estimate = dataclasses.replace(
            mean, metrics=mean.metrics | metrics, calls_per_episode=self.calls_per_episode
        )
        in_order = [next_states[index] for index in sorted(next_states)]
        members, sizes = zip(*in_order, strict=True)
        return estimate, MixtureState(members, sizes, state.seed)

    def _run_slots(
        self,
        group: list[int],
        member_of_slot: Int[Array, " slots"],
        meta: PyTree,
        state: MixtureState,
        outer_step: Int[Array, ""],
        keys: Key[Array, " members"],
    ) -> tuple[Estimate, PyTree]:
        """Runs the member in each slot, and stacks their estimates and their next states and sizes.

        `member_of_slot` holds positions in `group`. An empty slot has `len(group)`, and its results
        are zeros.
        """
        inputs = [(self.estimators[i], state.members[i], state.sizes[i]) for i in group]
        # The members differ only in their arrays. So a `switch` picks one member's arrays, and the
        # first member supplies the rest.
        member_arrays = [eqx.filter(member_inputs, eqx.is_array) for member_inputs in inputs]
        branches = [lambda arrays=arrays: arrays for arrays in member_arrays]

        def run(position: Array) -> tuple[Estimate, PyTree]:
            member, member_state, sizes = eqx.combine(lax.switch(position, branches), inputs[0])
            estimate, member_state = member.estimate(meta, member_state, outer_step, keys[position])
            metrics = summarise(estimate)
            if self.balance:
                estimate, sizes = balance(estimate, sizes)
            estimate = Estimate(estimate.grad, estimate.loss, estimate.weight, metrics)
            return estimate, (member_state, sizes)

        def skip(position: Array) -> tuple[Estimate, PyTree]:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(run, position))

        def run_if_filled(position: Array) -> tuple[Estimate, PyTree]:
            return lax.cond(position < len(group), run, skip, position)

        return lax.map(run_if_filled, member_of_slot)

    def _weigh(
        self, group: list[int], member_of_slot: Int[Array, " slots"], estimates: Estimate
    ) -> list[Estimate]:
        """Unstacks the slots' estimates, and weights each by wᵢ / πᵢ. An empty slot gets 0."""
        coefficients = [self.shares[i] / max(self.chances[i], 1e-30) for i in group]
        coefficients = jnp.array([*coefficients, 0], jnp.float32)[member_of_slot]
        # The weight is scaled by the fraction of the member's problems that counted. If their
        # number is unknown, that fraction is 1 unless none counted.
        num_problems = self.estimators[group[0]].num_tasks or jnp.maximum(estimates.weight, 1e-9)
        weights = self.num_tasks * coefficients * (estimates.weight / num_problems)
        # `summarise` added these three, which are not to be averaged as metrics.
        metrics = {
            name: values
            for name, values in without_members(estimates.metrics).items()
            if name not in ("loss", "grad_norm", "weight")
        }
        stacked = Estimate(estimates.grad, estimates.loss, weights, metrics)
        return [_take(stacked, slot) for slot in range(len(member_of_slot))]


def _find_groups(members: Sequence[AbstractEstimator], states: Sequence[PyTree]) -> list[list[int]]:
    """Groups the indices of the members that would be traced to the same program."""
    groups: dict[Any, list[int]] = {}
    for index, (member, state) in enumerate(zip(members, states, strict=True)):
        leaves, structure = jax.tree.flatten((member, state))
        kinds = tuple(jax.typeof(x) if eqx.is_array(x) else (type(x), x) for x in leaves)
        arrays = filter(eqx.is_array, jax.tree.leaves(member))
        is_large = sum(x.size * x.dtype.itemsize for x in arrays) > _MAX_GROUPED_BYTES
        group_key = index if is_large else (structure, kinds)
        groups.setdefault(group_key, []).append(index)
    return list(groups.values())


def _take(stacked: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], stacked)


def _take_if_run(slot_states: PyTree, slot: Array, was_run: Array, old_state: PyTree) -> PyTree:
    """A member's next state: the one in its slot if it was run, and otherwise its old one."""
    return lax.cond(was_run, lambda: _take(slot_states, slot), lambda: old_state)


def _member_metrics(
    slot_metrics: dict[str, Array],
    is_chosen: Bool[Array, " members"],
    slot_of_member: Int[Array, " members"],
) -> dict[str, Array]:
    """Turns metrics that are stacked by slot into metrics that are stacked by member.

    A member that did not run gets NaN for its means, and 0 for its counts and its weight.
    """

    def by_member(name: str, values: Array) -> Array:
        is_mean = eqx.is_inexact_array(values) and name != "weight"
        idle_value = jnp.nan if is_mean else 0
        was_run = jnp.expand_dims(is_chosen, range(1, values.ndim))
        return jnp.where(was_run, values[slot_of_member], jnp.asarray(idle_value, values.dtype))

    metrics = {name: by_member(name, values) for name, values in slot_metrics.items()}
    return metrics | {_WAS_RUN.removeprefix("/"): is_chosen.astype(jnp.int32)}


def summarise(estimate: Estimate) -> dict[str, Array]:
    """An estimate's metrics, with its `loss`, `grad_norm` and `weight` among them."""
    norm = global_norm(estimate.grad)
    return estimate.metrics | {"loss": estimate.loss, "grad_norm": norm, "weight": estimate.weight}


def balance(estimate: Estimate, sizes: Float[Array, "2"]) -> tuple[Estimate, Float[Array, "2"]]:
    """Divides a gradient by the moving average of its norm, and returns the next `sizes`.

    A better optimizer halves the loss of a regression but takes 2% off a language model's. Left as
    they are, the regressions' gradients would decide everything. The result's norm is capped at 3,
    so that one outlier cannot do so either.
    """
    norm = global_norm(estimate.grad).astype(jnp.float32)
    is_usable = (estimate.weight > 0) & all_finite(norm)
    sizes = jnp.where(is_usable, 0.9 * sizes + jnp.stack([norm, jnp.ones_like(norm)]), sizes)
    average_norm = sizes[0] / jnp.maximum(sizes[1], 1)
    divisor = jnp.maximum(average_norm, norm / 3) + 1e-12
    grad = jax.tree.map(lambda leaf: leaf / divisor.astype(leaf.dtype), estimate.grad)
    return dataclasses.replace(estimate, grad=grad), sizes


def flatten_mixtures(names: Iterable[str], estimators: Iterable[Any]) -> dict[str, Any]:
    """Estimators by name, with each mixture replaced by its members, as `MIXTURE/MEMBER`."""
    found = {}
    for name, estimator in zip(names, estimators, strict=True):
        if isinstance(estimator, Mixture):
            members = flatten_mixtures(estimator.names, estimator.estimators)
            found |= {f"{name}/{member}": value for member, value in members.items()}
        else:
            found[name] = estimator
    return found


def without_members(metrics: Mapping[str, Any], *, only_idle: bool = False) -> dict[str, Any]:
    """Drops the metrics of any mixture's members. With `only_idle`, those that ran keep theirs."""
    dropped_members = set()
    for name in metrics:
        if name.endswith(_WAS_RUN):
            is_kept = only_idle and metrics[name]
            if not is_kept:
                dropped_members.add(name.removesuffix(_WAS_RUN))
    if not dropped_members:
        return dict(metrics)

    def is_dropped(name: str) -> bool:
        prefixes = (name[:end] for end, character in enumerate(name) if character == "/")
        return any(prefix in dropped_members for prefix in prefixes)

    return {name: value for name, value in metrics.items() if not is_dropped(name)}


def _as_shares(weights: Any, members: Mapping[str, AbstractEstimator]) -> np.ndarray:
    """Checks `weights`, puts them in the members' order, and scales them to add up to 1."""
    if weights is None:
        weights = [member.num_tasks or 1 for member in members.values()]
    if isinstance(weights, Mapping):
        for name in weights:
            check_choice("weights", name, members)
        missing = [name for name in members if name not in weights]
        if missing:
            raise ValueError(f"`weights` has no entry for {missing[0]!r}.")
        weights = [weights[name] for name in members]
    if np.shape(weights) != (len(members),):
        raise ValueError(
            f"`weights` must have {len(members)} numbers, one a member, got {weights}."
        )
    for weight in np.asarray(weights).tolist():
        check_positive("weights", weight, or_zero=True)
    if not np.any(weights):
        raise ValueError("`weights` are all zero, so there is nothing to estimate.")
    return np.asarray(weights, float) / np.sum(np.asarray(weights, float))


def _inclusion_probabilities(shares: np.ndarray, per_step: int) -> np.ndarray:
    """Each member's chance πᵢ of being run. They add up to `per_step`, or are all 0 or 1.

    The chances are proportional to `shares`, except that none may exceed 1. Any that do are set
    to 1, and the runs that remain are divided again among the other members.
    """
    is_certain = np.zeros(len(shares), bool)
    while True:
        remaining_share = shares[~is_certain].sum()
        if not remaining_share > 0:
            return is_certain.astype(float)
        remaining_runs = per_step - is_certain.sum()
        chances = np.where(is_certain, 1, shares * remaining_runs / remaining_share)
        if chances.max() <= 1:
            return chances
        is_certain = chances >= 1


def _draw_members(chances: Float[Array, " members"], key: PRNGKeyArray) -> Bool[Array, " members"]:
    """Chooses each member with its own chance, and as many in all as the chances add up to.

    This is systematic sampling: the chances are laid end to end in a random order, and a member is
    chosen if its stretch holds one of the points u, u + 1, u + 2 and so on, for one uniform u.
    """
    order_key, offset_key = jr.split(key)
    order = jr.permutation(order_key, len(chances))
    ends = jnp.cumsum(chances[order]) + jr.uniform(offset_key, (), jnp.float32)
    holds_a_point = jnp.diff(jnp.floor(ends), prepend=jnp.zeros(1, jnp.float32)) > 0
    # Rounding must neither skip a member that is certain nor run one that has no share.
    return (holds_a_point[jnp.argsort(order)] | (chances >= 1)) & (chances > 0)
