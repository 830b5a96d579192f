"""The interface of estimators, and the part of it that the built-in ones share."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from lopt.checks import check_count
from lopt.estimators.estimate import Estimate, Trace
from lopt.estimators.system import System
from lopt.estimators.trainable import Mask, partition, ravel, trainable_mask
from lopt.problems import map_problems
from lopt.trees import all_finite
from lopt.unrolls.base import AbstractUnroll
from lopt.unrolls.keys import as_threefry
from lopt.unrolls.purity import HOST_DATA_ADVICE


class AbstractEstimator(eqx.Module):
    """Estimates the gradient of a mean loss per step in `meta`, which is any pytree.

    Both methods are pure. A state is a pytree of plain arrays, with keys kept as key data.
    """

    @abc.abstractmethod
    def init(self, meta: PyTree, key: PRNGKeyArray, trainable: PyTree = None) -> PyTree:
        """Makes the state that precedes the first estimate.

        `trainable` is an Equinox filter spec for the leaves of `meta` that get a gradient. With
        `None`, all its floating-point arrays do.
        """

    @abc.abstractmethod
    def estimate(
        self, meta: PyTree, state: PyTree, outer_step: Int[ArrayLike, ""], key: PRNGKeyArray
    ) -> tuple[Estimate, PyTree]:
        """Advances every problem, and returns the estimate and the next state."""


class Observed(NamedTuple):
    """What was seen of one problem during one call."""

    loss: Float[Array, " members"]
    usable: Bool[Array, ""]
    diverged: Bool[Array, ""]
    episodes_ended: Int[Array, ""]
    scalars: dict[str, Float[Array, ""]]
    trace: Trace | None


class ProblemsState(eqx.Module):
    """The state of a built-in estimator. The arrays of `problems` have one row for each."""

    problems: PyTree
    seed: UInt32[Array, ""]
    mask: Mask = eqx.field(static=True)


class AbstractProblemEstimator(AbstractEstimator):
    """Averages an estimate, written for one problem, over `num_tasks` independent ones."""

    unroll: eqx.AbstractVar[AbstractUnroll]
    num_tasks: eqx.AbstractVar[int]
    trace: eqx.AbstractVar[bool]

    def __check_init__(self) -> None:
        check_count("num_tasks", self.num_tasks)
        if not isinstance(self.unroll, AbstractUnroll):
            raise ValueError(
                f"`unroll` must be an AbstractUnroll, got a {type(self.unroll).__name__}. "
                "To train on a task, pass `lopt.InnerTraining(task, schedule)`."
            )

    @abc.abstractmethod
    def init_problem(self, system: System) -> PyTree:
        """What one problem keeps between calls."""

    @abc.abstractmethod
    def estimate_problem(
        self, system: System, state: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], Observed, PyTree]:
        """One problem's gradient, what was seen of it, and its next state."""

    def init(self, meta: PyTree, key: PRNGKeyArray, trainable: PyTree = None) -> ProblemsState:
        return _init(self, meta, key, trainable_mask(meta, trainable))

    def estimate(
        self, meta: PyTree, state: ProblemsState, outer_step: Int[ArrayLike, ""], key: PRNGKeyArray
    ) -> tuple[Estimate, ProblemsState]:
        try:
            return _estimate(self, meta, state, jnp.asarray(outer_step, jnp.int32), key)
        except NotImplementedError as error:
            if "IO effect" not in str(error):
                raise
            raise ValueError(
                f"A task or an unroll cannot use `io_callback` here. {HOST_DATA_ADVICE}"
            ) from error


@eqx.filter_jit
def _init(
    estimator: AbstractProblemEstimator, meta: PyTree, key: PRNGKeyArray, mask: Mask
) -> ProblemsState:
    system = System(estimator.unroll, meta, mask, jnp.zeros((), jnp.int32), check=True)
    one = estimator.init_problem(system)
    problems = jax.tree.map(lambda x: jnp.broadcast_to(x, (estimator.num_tasks, *x.shape)), one)
    return ProblemsState(problems, jr.bits(key, (), jnp.uint32), mask)


@eqx.filter_jit
def _estimate(
    estimator: AbstractProblemEstimator,
    meta: PyTree,
    state: ProblemsState,
    outer_step: Int[Array, ""],
    key: PRNGKeyArray,
) -> tuple[Estimate, ProblemsState]:
    def prepare(shared: PyTree) -> PyTree:
        estimator, meta, outer_step = shared
        system = System(estimator.unroll, meta, state.mask, outer_step)

        def run(problem: PyTree) -> PyTree:
            grad, observed, problem_state = estimator.estimate_problem(system, *problem)
            trace = observed.trace if estimator.trace else None
            return _summands(grad, observed), (problem_state, trace)

        return run

    # A problem's key depends on its index among all problems, and not on the device it is on.
    key = jr.fold_in(as_threefry(key), state.seed + outer_step.astype(jnp.uint32))
    keys = jr.split(key, estimator.num_tasks)
    (means, counts), (problems, trace) = map_problems(
        prepare,
        (estimator, meta, outer_step),
        (state.problems, keys),
        vectorise=bool(jax.tree.leaves(state.problems)),
    )
    weight = means["grad"][1]
    grad = means.pop("grad")[0] / jnp.maximum(weight, 1)
    metrics = {name: total / count for name, (total, count) in means.items()}
    metrics |= {name: count.astype(jnp.int32) for name, count in counts.items()}
    unravel = ravel(partition(meta, state.mask)[0])[1]
    estimate = Estimate(unravel(grad), metrics.pop("loss"), weight, metrics, trace)
    return estimate, ProblemsState(problems, state.seed, state.mask)


def _summands(grad: Array, observed: Observed) -> tuple[dict[str, PyTree], dict[str, Array]]:
    """One problem's terms of the means, each with its weight, and of the counts."""
    counts = {"diverged": observed.diverged, "episodes_ended": observed.episodes_ended}
    means = {"grad": grad, "loss": jnp.mean(observed.loss)}
    if len(observed.loss) == 2:
        means["loss_difference"] = jnp.abs(observed.loss[0] - observed.loss[1])
    if taken := set(observed.scalars) & {*counts, *means, "weight", "grad_norm", "best_loss"}:
        raise ValueError(f"An unroll cannot report {min(taken)!r}: lopt reports that itself.")
    usable = observed.usable & all_finite((grad, observed.loss))
    counts["diverged"] |= ~usable

    def weigh(value: Array) -> tuple[Array, Array]:
        counted = usable & all_finite(value)
        return jnp.where(counted, value, 0), counted.astype(grad.dtype)

    return (
        {name: weigh(value) for name, value in (means | observed.scalars).items()},
        {name: count.astype(grad.dtype) for name, count in counts.items()},
    )
