"""What every estimator is, and the base that averages one over many problems.

`AbstractProblemEstimator` takes an estimate that is written for one problem. It spreads the
problems over the devices, leaves out those that diverge, and averages the rest. `_estimate`, near
the end of this file, does that.

A *problem* is one of the `num_tasks` inner runs that go on side by side. An *episode* is such a run
from its start to its reset, and a *particle* is a copy of it under one set of weights.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from lopt._internal.attributes import DefaultVar
from lopt._internal.checks import check_count
from lopt._internal.trees import all_finite, as_threefry
from lopt.estimators.bound_unroll import (
    BoundUnroll,
    TrainableMask,
    partition_meta,
    ravel_weights,
    trainable_mask,
)
from lopt.estimators.estimate import Estimate, Trace
from lopt.estimators.sigma import check_sigma
from lopt.parallel.host_reads import raising_read_errors
from lopt.parallel.problems import map_problems, split_on_every_device
from lopt.unrolls.unroll import AbstractUnroll

Remat = bool | Callable[[Callable[..., Any]], Callable[..., Any]]


def rematerialise(step: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    """Wraps the body of a scan in `jax.checkpoint` if `remat` is true, or in `remat` itself."""
    if callable(remat):
        return remat(step)
    return jax.checkpoint(step, prevent_cse=False) if remat else step  # pyright: ignore[reportPrivateImportUsage]


def backpropagate(
    objective: Callable[[Array], tuple[Array, PyTree]], weights: Array
) -> tuple[Array, PyTree]:
    """Computes `jax.grad(objective, has_aux=True)(weights)`, and raises if it is always zero.

    If the objective does not depend differentiably on the weights, JAX gives zeros, and
    meta-training would silently stand still. To detect that, the weights go through an identity
    function whose backward rule is handed a `SymbolicZero` in just that case.
    """
    has_gradient = []

    @jax.custom_vjp
    def identity(weights: Array) -> Array:
        return weights

    def forward(weights: Any) -> tuple[Any, None]:
        # With `symbolic_zeros`, JAX wraps each argument of this rule, and `value` is the array.
        return weights.value, None

    def backward(_: None, grad: Any) -> tuple[Any]:
        has_gradient.append(not isinstance(grad, SymbolicZero))
        return (grad,)

    identity.defvjp(forward, backward, symbolic_zeros=True)
    result = jax.grad(lambda weights: objective(identity(weights)), has_aux=True)(weights)
    if not any(has_gradient):
        raise ValueError(
            "The meta-loss has no gradient in `meta`, so backpropagation cannot train it. That is "
            "so of accuracy, of a count, and of whatever is rounded or behind `stop_gradient`. Use "
            "an ES estimator, such as NRES or FullES, or lower a smooth loss."
        )
    return result


def check_remat(remat: object) -> None:
    """Refuses a `remat` that is neither a flag nor a function."""
    if not (isinstance(remat, bool) or callable(remat)):
        raise ValueError(f"`remat` must be a flag or a wrapper like jax.checkpoint, got {remat!r}.")


def check_noise(sigma: Any, divergence_loss: float | None) -> None:
    """Refuses a `sigma` that is not positive, and a `divergence_loss` that is not finite."""
    check_sigma(sigma)
    if divergence_loss is not None and not math.isfinite(divergence_loss):
        raise ValueError(f"`divergence_loss` must be finite or None, got {divergence_loss!r}.")


class AbstractEstimator(eqx.Module):
    """Estimates the gradient of a mean loss per step in `meta`, which is any pytree.

    Both methods are pure. A state is a pytree of plain arrays, with keys kept as key data. To write
    an estimator, start from `AbstractWindowEstimator` or `AbstractEpisodeEstimator`, which do most
    of the work. Subclass this one to wrap another estimator, or if there is no unroll.

    If episodes differ in length, an estimator with a window weighs every step alike, and one that
    runs whole episodes weighs every episode alike.

    **Attributes:**

    - `unroll`: What it estimates the gradient of. A recipe's comparison takes its tasks from this.
    - `num_tasks`: How many problems a call averages over.

    Each is `None` unless the subclass has a field or a property of that name.
    """

    unroll = DefaultVar[AbstractUnroll | None](None)
    num_tasks = DefaultVar[int | None](None)

    @property
    def calls_per_episode(self) -> int:
        """How many calls of `estimate` the longest episode lasts. It is 1 if none has an end."""
        return 1

    @abc.abstractmethod
    def init(self, meta: PyTree, key: PRNGKeyArray, trainable: PyTree = None) -> PyTree:
        """Makes the state that precedes the first estimate.

        **Arguments:**

        - `meta`: What is being learned.
        - `key`: Seeds the state.
        - `trainable`: An Equinox filter spec for the leaves of `meta` that get a gradient. With
            `None`, all its floating-point arrays do.

        **Returns:**

        The state.
        """

    @abc.abstractmethod
    def estimate(
        self, meta: PyTree, state: PyTree, outer_step: Int[ArrayLike, ""], key: PRNGKeyArray
    ) -> tuple[Estimate, PyTree]:
        """Advances every problem.

        **Arguments:**

        - `meta`: The point at which to estimate the gradient.
        - `state`: What `init` or the last call returned.
        - `outer_step`: The number of outer steps taken, which a curriculum of lengths follows.
        - `key`: The randomness of this call.

        **Returns:**

        An `Estimate`, and the next state.
        """


Estimators = AbstractEstimator | Sequence[AbstractEstimator] | Mapping[str, AbstractEstimator]


def name_estimators(estimators: Any) -> dict[str, AbstractEstimator]:
    """Keeps the names of a mapping, and names any other estimators by their index."""
    if not isinstance(estimators, Mapping):
        listed = estimators if isinstance(estimators, Sequence) else [estimators]
        estimators = {str(index): estimator for index, estimator in enumerate(listed)}
    if not estimators or not all(isinstance(e, AbstractEstimator) for e in estimators.values()):
        kinds = [type(estimator).__name__ for estimator in estimators.values()]
        raise ValueError(f"`estimators` must be one or more estimators, got {kinds}.")
    return dict(estimators)


class ProblemOutcome(NamedTuple):
    """One problem's loss, divergence and metrics, over a window or an episode.

    **Attributes:**

    - `loss`: Each particle's mean loss per step, or its meta-loss.
    - `usable`: Whether the problem counts in the estimate. Whatever this says, a problem whose
        gradient or loss is not finite is left out.
    - `diverged`: Whether any loss was not finite. With a `divergence_loss` it is still usable.
    - `episodes_ended`: How many episodes reached their last step.
    - `scalars`: The means of what the unroll reported.
    - `trace`: The loss of every step.
    - `steps_before_divergence`: For a whole episode, how many steps had finite losses.
    """

    loss: Float[Array, " particles"]
    usable: Bool[Array, ""]
    diverged: Bool[Array, ""]
    episodes_ended: Int[Array, ""]
    scalars: dict[str, Float[Array, ""]]
    trace: Trace | None
    steps_before_divergence: Int[Array, ""] | None = None


class ProblemsState(eqx.Module):
    """The state of an `AbstractProblemEstimator`.

    **Attributes:**

    - `problems`: What each problem keeps between calls, with the problems on the leading axis.
    - `seed`: Drawn by `init` and folded into every call's key, so that two states that are stepped
        with the same keys still draw different problems.
    - `mask`: Which leaves of `meta` are trained.
    """

    problems: PyTree
    seed: UInt32[Array, ""]
    mask: TrainableMask = eqx.field(static=True)


class AbstractProblemEstimator(AbstractEstimator):
    """Averages an estimate, which a subclass writes for one problem, over `num_tasks` of them.

    It spreads the problems over the devices, gives each a key that does not depend on its device,
    leaves out those that diverge, and confines the gradient to the leaves that `trainable` selects.

    A subclass must have the fields `unroll` and `num_tasks`. It may have the fields `trace` and
    `divergence_loss`, which then act as they do for `PES`.
    """

    unroll: eqx.AbstractVar[AbstractUnroll]
    num_tasks: eqx.AbstractVar[int]
    trace = DefaultVar(False)
    divergence_loss = DefaultVar[float | None](None)

    def __check_init__(self) -> None:
        check_count("num_tasks", self.num_tasks)
        if not isinstance(self.unroll, AbstractUnroll):
            raise ValueError(
                f"`unroll` must be an AbstractUnroll, got a {type(self.unroll).__name__}. "
                "To train on a task, pass `lopt.InnerTraining(task, schedule)`."
            )

    @abc.abstractmethod
    def init_problem(self, bound: BoundUnroll) -> PyTree:
        """Makes what one problem keeps between calls.

        **Arguments:**

        - `bound`: The unroll, with the trainable weights as one vector.

        **Returns:**

        A pytree of plain arrays, or `None`. Every problem starts from a copy of it.
        """

    @abc.abstractmethod
    def estimate_problem(
        self, bound: BoundUnroll, state: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, PyTree]:
        """Advances one problem.

        **Arguments:**

        - `bound`: The unroll, with the trainable weights as one vector.
        - `state`: What `init_problem` or the last call returned for this problem.
        - `key`: This problem's own randomness, for this call.

        **Returns:**

        The gradient in `bound.weights`, the `ProblemOutcome` of the steps taken, and the next
        state.
        """

    def init(self, meta: PyTree, key: PRNGKeyArray, trainable: PyTree = None) -> ProblemsState:
        return _init(self, meta, key, trainable_mask(meta, trainable))

    def estimate(
        self, meta: PyTree, state: ProblemsState, outer_step: Int[ArrayLike, ""], key: PRNGKeyArray
    ) -> tuple[Estimate, ProblemsState]:
        return _estimate(self, meta, state, jnp.asarray(outer_step, jnp.int32), key)


@eqx.filter_jit
def _init(
    estimator: AbstractProblemEstimator, meta: PyTree, key: PRNGKeyArray, mask: TrainableMask
) -> ProblemsState:
    """Gives every problem the same placeholder state. Episodes start in the first estimate."""
    bound = BoundUnroll(estimator.unroll, meta, mask, jnp.zeros((), jnp.int32), check=True)
    blank = estimator.init_problem(bound)
    problems = jax.tree.map(lambda x: jnp.broadcast_to(x, (estimator.num_tasks, *x.shape)), blank)
    return ProblemsState(problems, jr.bits(key, (), jnp.uint32), mask)


@raising_read_errors
@eqx.filter_jit
def _estimate(
    estimator: AbstractProblemEstimator,
    meta: PyTree,
    state: ProblemsState,
    outer_step: Int[Array, ""],
    key: PRNGKeyArray,
) -> tuple[Estimate, ProblemsState]:
    """Runs `estimate_problem` on every problem, and averages over those that are usable."""

    def make_run(shared: PyTree) -> PyTree:
        """Builds the function that one device applies to each of its problems."""
        # These are the device's own copies of the arguments of the same names.
        estimator, meta, outer_step = shared
        bound = BoundUnroll(estimator.unroll, meta, state.mask, outer_step)

        def run(problem: PyTree) -> PyTree:
            problem_state, key, phase = problem
            grad, outcome, problem_state = estimator.estimate_problem(
                bound.at_phase(phase), problem_state, key
            )
            trace = outcome.trace if estimator.trace else None
            # `map_problems` sums the first item over the problems, and stacks the second.
            return _summands(grad, outcome), (problem_state, trace)

        return run

    # A problem's key depends on its index among all problems, and not on the device it is on.
    key = jr.fold_in(as_threefry(key), state.seed + outer_step.astype(jnp.uint32))
    keys = split_on_every_device(key, estimator.num_tasks)
    # The phases are evenly spaced from 0 to 1, with one random offset. `stagger` uses them.
    evenly_spaced = jnp.arange(estimator.num_tasks, dtype=jnp.float32) / estimator.num_tasks
    offset = state.seed.astype(jnp.float32) / 2.0**32
    phases = (evenly_spaced + offset) % 1

    # An estimator that keeps no state gives no hint of how much memory one problem takes.
    keeps_state = bool(jax.tree.leaves(state.problems))
    (sums, counts), (problem_states, trace) = map_problems(
        make_run,
        shared=(estimator, meta, outer_step),
        problems=(state.problems, keys, phases),
        vectorise=keeps_state,
    )

    # If no problem is usable, the gradient is zero and the other means are NaN.
    grad_sum, num_usable = sums.pop("grad")
    grad = grad_sum / jnp.maximum(num_usable, 1)
    metrics = {name: total / count for name, (total, count) in sums.items()}
    metrics |= {name: count.astype(jnp.int32) for name, count in counts.items()}
    loss = metrics.pop("loss")

    # The gradient is one vector so far. The estimate has it in the shape of `meta`.
    trained, _ = partition_meta(meta, state.mask)
    _, unravel = ravel_weights(trained)
    estimate = Estimate(
        grad=unravel(grad),
        loss=loss,
        weight=num_usable,
        metrics=metrics,
        trace=trace,
        calls_per_episode=estimator.calls_per_episode,
    )
    return estimate, ProblemsState(problem_states, state.seed, state.mask)


def _summands(grad: Array, outcome: ProblemOutcome) -> tuple[dict[str, PyTree], dict[str, Array]]:
    """What one problem adds to the sums over all problems, as two dictionaries.

    The first holds what is to be averaged: the gradient, the loss and the unroll's scalars. Each
    is a pair `(value, 1)`, or `(0, 0)` if it is left out, so that the pairs add up to the numerator
    and the denominator of a mean. The second holds what is only counted. Counts are floats here,
    so that all the sums fit in one exchange between the devices.
    """
    counts = {"diverged": outcome.diverged, "episodes_ended": outcome.episodes_ended}
    averaged = {"grad": grad, "loss": jnp.mean(outcome.loss)}
    is_antithetic_pair = len(outcome.loss) == 2
    if is_antithetic_pair:
        averaged["loss_difference"] = jnp.abs(outcome.loss[0] - outcome.loss[1])

    reserved_names = {*counts, *averaged, "weight", "grad_norm", "best_loss"}
    clashes = set(outcome.scalars) & reserved_names
    if clashes:
        raise ValueError(f"An unroll cannot report {min(clashes)!r}: lopt reports that itself.")
    averaged |= outcome.scalars

    usable = outcome.usable & all_finite((grad, outcome.loss))
    counts["diverged"] |= ~usable

    def with_count(value: Array) -> tuple[Array, Array]:
        is_counted = usable & all_finite(value)
        return jnp.where(is_counted, value, 0), is_counted.astype(grad.dtype)

    return (
        {name: with_count(value) for name, value in averaged.items()},
        {name: count.astype(grad.dtype) for name, count in counts.items()},
    )
