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
import functools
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

# Ends the name of the metric that says whether a member ran. It also tells which metrics are its.
_WAS_RUN = "/was_run"
# A member's arrays are copied into its slot at every step, so one with more than this stays apart.
_MOST_GROUPED_BYTES = 2**26


class MixtureState(eqx.Module):
    """The state of a `Mixture`.

    **Attributes:**

    - `members`: Each member's state.
    - `sizes`: For `balance`, each member's decaying sum of its gradients' norms, and their count.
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
        self.names, self.estimators, self.balance = tuple(named), tuple(named.values()), balance
        shares = _as_shares(weights, named)
        self.shares = tuple(shares.tolist())
        self.chances = tuple(_chances(shares, per_step).tolist())

    @property
    def num_tasks(self) -> int:
        """The number of problems in all the members. A `Trainer` weighs the mixture by it."""
        return sum(member.num_tasks or 1 for member in self.estimators)

    @property
    def calls_per_episode(self) -> int:
        members = zip(self.estimators, self.chances, strict=True)
        return max(math.ceil(x.calls_per_episode / chance) for x, chance in members if chance)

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
        weighted, metrics, after = [], {}, {}
        for group in _find_groups(self.estimators, state.members):
            indices = np.array(group)
            chosen = is_chosen[indices]
            # Rounding can choose one member more than the chances add up to.
            num_slots = min(len(group), round(sum(self.chances)) + 1)
            [occupants] = jnp.nonzero(chosen, size=num_slots, fill_value=len(group))
            slots = jnp.cumsum(chosen.astype(jnp.int32)) - 1
            estimates, states = self._run_slots(
                group, occupants, meta, state, outer_step, keys[indices]
            )
            weighted += self._weigh(group, occupants, estimates)
            reports = _member_metrics(estimates.metrics, chosen, slots)
            for place, index in enumerate(group):
                metrics |= {f"{self.names[index]}/{k}": x[place] for k, x in reports.items()}
                before = state.members[index], state.sizes[index]
                take = functools.partial(_take, states, slots[place])
                after[index] = lax.cond(chosen[place], take, lambda before=before: before)
        mean = Estimate.combine(weighted)
        members, sizes = zip(*(after[index] for index in sorted(after)), strict=True)
        estimate = dataclasses.replace(
            mean, metrics=mean.metrics | metrics, calls_per_episode=self.calls_per_episode
        )
        return estimate, MixtureState(members, sizes, state.seed)

    def _run_slots(
        self,
        group: list[int],
        occupants: Int[Array, " slots"],
        meta: PyTree,
        state: MixtureState,
        outer_step: Int[Array, ""],
        keys: Key[Array, " members"],
    ) -> tuple[Estimate, PyTree]:
        """The estimate, and the next state and sizes, of each slot's occupant; stacked.

        An occupant is a place in `group`. One past its end leaves the slot with zeros.
        """
        inputs = [(self.estimators[i], state.members[i], state.sizes[i]) for i in group]
        arrays = [eqx.filter(each, eqx.is_array) for each in inputs]
        branches = [lambda each=each: each for each in arrays]

        def run(place: Array) -> tuple[Estimate, PyTree]:
            member, before, sizes = eqx.combine(lax.switch(place, branches), inputs[0])
            estimate, after = member.estimate(meta, before, outer_step, keys[place])
            metrics = summarise(estimate)
            if self.balance:
                estimate, sizes = balance(estimate, sizes)
            return Estimate(estimate.grad, estimate.loss, estimate.weight, metrics), (after, sizes)

        def skip(place: Array) -> tuple[Estimate, PyTree]:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(run, place))

        return lax.map(lambda place: lax.cond(place < len(group), run, skip, place), occupants)

    def _weigh(
        self, group: list[int], occupants: Int[Array, " slots"], estimates: Estimate
    ) -> list[Estimate]:
        """Each slot's estimate, with its weight in the mixture's. That of an empty one is 0."""
        coefficients = [self.shares[i] / max(self.chances[i], 1e-30) for i in group]
        coefficients = jnp.array([*coefficients, 0], jnp.float32)[occupants]
        # The part of the member's problems that counted, or all if their number is unknown.
        size = self.estimators[group[0]].num_tasks or jnp.maximum(estimates.weight, 1e-9)
        weights = self.num_tasks * coefficients * (estimates.weight / size)
        own = without_members(estimates.metrics)
        own = {name: x for name, x in own.items() if name not in ("loss", "grad_norm", "weight")}
        stacked = Estimate(estimates.grad, estimates.loss, weights, own)
        return [_take(stacked, slot) for slot in range(len(occupants))]


def _find_groups(members: Sequence[AbstractEstimator], states: Sequence[PyTree]) -> list[list[int]]:
    """The members' indices, with those together that would be traced to the same program."""
    groups: dict[Any, list[int]] = {}
    for index, (member, state) in enumerate(zip(members, states, strict=True)):
        leaves, structure = jax.tree.flatten((member, state))
        kinds = tuple(jax.typeof(x) if eqx.is_array(x) else (type(x), x) for x in leaves)
        arrays = filter(eqx.is_array, jax.tree.leaves(member))
        is_large = sum(x.size * x.dtype.itemsize for x in arrays) > _MOST_GROUPED_BYTES
        groups.setdefault(index if is_large else (structure, kinds), []).append(index)
    return list(groups.values())


def _take(stacked: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], stacked)


def _member_metrics(
    of_slots: dict[str, Array], is_chosen: Bool[Array, " members"], slots: Int[Array, " members"]
) -> dict[str, Array]:
    """The metrics of a group's members. One that did not run has NaN for means, and counts of 0."""

    def of_members(name: str, values: Array) -> Array:
        idle = jnp.nan if eqx.is_inexact_array(values) and name != "weight" else 0
        was_run = jnp.expand_dims(is_chosen, range(1, values.ndim))
        return jnp.where(was_run, values[slots], jnp.asarray(idle, values.dtype))

    metrics = {name: of_members(name, values) for name, values in of_slots.items()}
    return metrics | {_WAS_RUN.removeprefix("/"): is_chosen.astype(jnp.int32)}


def summarise(estimate: Estimate) -> dict[str, Array]:
    """An estimate's metrics, with its `loss`, `grad_norm` and `weight` among them."""
    norm = global_norm(estimate.grad)
    return estimate.metrics | {"loss": estimate.loss, "grad_norm": norm, "weight": estimate.weight}


def balance(estimate: Estimate, sizes: Float[Array, "2"]) -> tuple[Estimate, Float[Array, "2"]]:
    """Divides a gradient by the moving average of its norm, and returns the next `sizes`.

    A better optimizer halves the loss of a regression but takes 2% off a language model's. Left as
    they are, the regressions would decide everything. No result is longer than 3, so one outlier
    cannot either.
    """
    norm = global_norm(estimate.grad).astype(jnp.float32)
    is_usable = (estimate.weight > 0) & all_finite(norm)
    sizes = jnp.where(is_usable, 0.9 * sizes + jnp.stack([norm, jnp.ones_like(norm)]), sizes)
    divisor = jnp.maximum(sizes[0] / jnp.maximum(sizes[1], 1), norm / 3) + 1e-12
    grad = jax.tree.map(lambda leaf: leaf / divisor.astype(leaf.dtype), estimate.grad)
    return dataclasses.replace(estimate, grad=grad), sizes


def innermost(names: Iterable[str], estimators: Iterable[Any]) -> dict[str, Any]:
    """Estimators by name, with each mixture replaced by its members, as `MIXTURE/MEMBER`."""
    found = {}
    for name, estimator in zip(names, estimators, strict=True):
        if isinstance(estimator, Mixture):
            members = innermost(estimator.names, estimator.estimators)
            found |= {f"{name}/{member}": value for member, value in members.items()}
        else:
            found[name] = estimator
    return found


def without_members(metrics: Mapping[str, Any], *, only_idle: bool = False) -> dict[str, Any]:
    """`metrics` without those of any mixture's members, or without those of the ones not run."""
    flags = (name for name in metrics if name.endswith(_WAS_RUN))
    members = {flag.removesuffix(_WAS_RUN) for flag in flags if not (only_idle and metrics[flag])}

    def is_a_members(name: str) -> bool:
        return any(name[:end] in members for end, mark in enumerate(name) if mark == "/")

    return {name: x for name, x in metrics.items() if not (members and is_a_members(name))}


def _as_shares(weights: Any, members: Mapping[str, AbstractEstimator]) -> np.ndarray:
    """`weights`, checked, in the members' order, and adding up to 1."""
    if weights is None:
        weights = [member.num_tasks or 1 for member in members.values()]
    if isinstance(weights, Mapping):
        for name in weights:
            check_choice("weights", name, members)
        if missing := [name for name in members if name not in weights]:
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


def _chances(shares: np.ndarray, per_step: int) -> np.ndarray:
    """Chances that add up to `per_step`. Those below 1 are proportional to `shares`."""
    is_certain = np.zeros(len(shares), bool)
    while (rest := shares[~is_certain].sum()) > 0:
        chances = np.where(is_certain, 1, shares * (per_step - is_certain.sum()) / rest)
        if chances.max() <= 1:
            return chances
        is_certain = chances >= 1
    return is_certain.astype(float)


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
