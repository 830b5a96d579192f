"""Estimators that run a whole episode at every call, and reduce its curve to a meta-loss.

Nothing is truncated, so they have no bias towards short horizons and keep no state, but each
estimate costs an episode. The loop always has the schedule's `max_length` steps, since its length
must be static, and it skips those past the end of a shorter episode.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Literal, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from lopt._internal.attributes import DefaultVar
from lopt._internal.checks import check_choice
from lopt._internal.trees import as_real, select
from lopt.estimators.bound_unroll import BoundUnroll, Particles
from lopt.estimators.estimate import Trace
from lopt.estimators.estimator import (
    AbstractProblemEstimator,
    ProblemOutcome,
    Remat,
    backpropagate,
    check_noise,
    check_remat,
    rematerialise,
)
from lopt.estimators.sigma import Sigma
from lopt.parallel.problems import any_in_block
from lopt.parallel.read_ahead import ReadAhead
from lopt.unrolls.unroll import AbstractUnroll

MetaLoss = Literal["mean", "final", "min"] | Callable[..., Array]


class _CurveSummary(NamedTuple):
    """Running statistics of each particle's loss curve, which take constant memory.

    The meta-losses `"mean"`, `"final"` and `"min"` are computed from these, without the curve.
    """

    total: Float[Array, " particles"]
    first: Float[Array, " particles"]
    final: Float[Array, " particles"]
    minimum: Float[Array, " particles"]
    has_diverged: Bool[Array, " particles"]
    steps_before_divergence: Int[Array, ""]

    def add(self, step: Array, losses: Array, divergence_loss: float | None) -> "_CurveSummary":
        """Takes in one step. A particle that has diverged scores `divergence_loss`, or NaN."""
        has_diverged = self.has_diverged | ~jnp.isfinite(losses)
        penalty = jnp.nan if divergence_loss is None else divergence_loss
        losses = jnp.where(has_diverged, penalty, losses)
        return _CurveSummary(
            total=self.total + losses,
            first=jnp.where(step == 0, losses, self.first),
            final=losses,
            # Step 1 overwrites step 0, which `"min"` leaves out. A comparison with NaN is false,
            # which passes over the steps that diverged.
            minimum=jnp.where((step <= 1) | (losses < self.minimum), losses, self.minimum),
            has_diverged=has_diverged,
            steps_before_divergence=jnp.where(
                jnp.any(has_diverged), self.steps_before_divergence, step + 1
            ),
        )


class _EpisodeCarry(NamedTuple):
    """What the loop over an episode updates. `scalar_totals` sums what the unroll reports."""

    particles: Particles
    summary: _CurveSummary
    scalar_totals: dict[str, Array]


class AbstractEpisodeEstimator(AbstractProblemEstimator):
    """An estimator whose calls run a whole new episode of each problem.

    A subclass must have the fields `unroll` and `num_tasks`. It may have `meta_loss` and
    `relative`, which then act as they do for `FullES`. Its `estimate_problem` calls `run_episode`,
    and it keeps no state.
    """

    meta_loss = DefaultVar[MetaLoss]("mean")
    relative = DefaultVar(False)

    def __check_init__(self) -> None:
        if not callable(self.meta_loss):
            check_choice("meta_loss", self.meta_loss, ["mean", "final", "min"])
        # An `unroll` of the wrong kind is the base class's to refuse, and that check comes later.
        if isinstance(self.unroll, AbstractUnroll) and self.unroll.schedule.max_length is None:
            raise ValueError(
                f"{type(self).__name__} runs whole episodes, so the `schedule` of `unroll` cannot "
                "be endless. Use a windowed estimator, such as PES."
            )

    def init_problem(self, bound: BoundUnroll) -> None:
        return None

    def run_episode(
        self,
        bound: BoundUnroll,
        particle_weights: PyTree,
        key: PRNGKeyArray,
        *,
        stop_at: Int[Array, ""] | None = None,
        remat: Remat = False,
    ) -> ProblemOutcome:
        """Draws a problem, and runs one episode of it.

        **Arguments:**

        - `bound`: As `estimate_problem` was given it.
        - `particle_weights`: What `bound.pair` or `bound.single` gave.
        - `key`: Decides the problem, its length and its batches.
        - `stop_at`: The number of steps to take, if not all.
        - `remat`: As for `TruncatedBackprop`.

        **Returns:**

        The `ProblemOutcome`, with each particle's meta-loss as its `loss`.
        """
        length_key, start_key, key = jr.split(key, 3)
        length = bound.draw_length(length_key)
        particles = bound.start(particle_weights, length, start_key)
        end = length if stop_at is None else stop_at
        steps = jnp.arange(bound.unroll.schedule.max_length or 0, dtype=jnp.int32)

        def step_particles(weights_and_particles: PyTree, step: Array) -> PyTree:
            weights, particles = weights_and_particles
            return bound.step(weights, particles, jr.fold_in(key, step))

        # `reader.step` computes `step_particles`, and `reader.feed` runs the loop over `steps`.
        # If the data is on the host, they fetch the batches of many steps at once.
        reader = ReadAhead(step_particles, (particle_weights, particles), steps, bound.unroll)

        def take_step(step: Array, batches: list[Array], carry: _EpisodeCarry) -> _EpisodeCarry:
            # A finished episode is still stepped if it is vectorised with a longer one. Whatever
            # comes of that, NaN included, must reach neither its result nor its gradient.
            inputs = particle_weights, carry.particles
            inputs = select(step < end, inputs, lax.stop_gradient(inputs))
            particles, losses, scalars = reader.step(inputs, step, batches)
            scalar_totals = jax.tree.map(jnp.add, carry.scalar_totals, scalars)
            summary = carry.summary.add(step, losses, self.divergence_loss)
            return select(step < end, _EpisodeCarry(particles, summary, scalar_totals), carry)

        def skip_step(step: Array, batches: list[Array], carry: _EpisodeCarry) -> _EpisodeCarry:
            return carry

        def is_needed(step: Array) -> Array:
            """Whether any of the episodes that are vectorised together is still running."""
            return any_in_block(step < end)

        # The step is counted in the carry, so that `steps` takes no memory where nothing uses it.
        def body(step_and_carry: PyTree, step_and_batches: PyTree) -> PyTree:
            step, carry = step_and_carry
            _, batches = step_and_batches
            carry = lax.cond(is_needed(step), take_step, skip_step, step, batches, carry)
            return (step + 1, carry), carry.summary.final

        zero = jnp.zeros((), jnp.int32)
        num_particles = len(jax.tree.leaves(particle_weights)[0])
        zeros = jnp.zeros(num_particles, bound.weights.dtype)
        empty_summary = _CurveSummary(
            total=zeros,
            first=zeros,
            final=zeros,
            minimum=zeros,
            has_diverged=zeros.astype(bool),
            steps_before_divergence=zero,
        )
        carry = _EpisodeCarry(particles, empty_summary, dict.fromkeys(bound.scalar_names, zeros))
        scan = functools.partial(lax.scan, rematerialise(body, remat))
        (_, carry), curves = reader.feed(scan, (zero, carry), is_needed)
        summary, totals = carry.summary, carry.scalar_totals

        num_steps = end.astype(zeros.dtype)
        return ProblemOutcome(
            loss=self._meta_loss(summary, curves, end),
            usable=jnp.asarray(True),
            diverged=jnp.any(summary.has_diverged),
            episodes_ended=jnp.ones((), jnp.int32),
            scalars={name: jnp.mean(total) / num_steps for name, total in totals.items()},
            trace=Trace(
                losses=jnp.where((steps < end)[:, None], curves, jnp.nan),
                steps=jnp.where(steps < end, steps, -1),
                ends=steps == end - 1,
                problem=bound.drawn_problem(particles),
            ),
            steps_before_divergence=summary.steps_before_divergence,
        )

    def _meta_loss(
        self, summary: _CurveSummary, curves: Float[Array, "steps particles"], length: Array
    ) -> Float[Array, " particles"]:
        """Each particle's meta-loss: a named one from `summary`, or the user's from `curves`."""
        meta_loss = self.meta_loss
        if callable(meta_loss):
            takes_length = "length" in inspect.signature(meta_loss).parameters
            extra = {"length": length} if takes_length else {}
            losses: Any = jax.vmap(lambda curve: meta_loss(curve, **extra), in_axes=1)(curves)
            losses = as_real("What `meta_loss` gave", losses)
            if losses.ndim != 1:
                raise ValueError(f"`meta_loss` must return a scalar, got shape {losses.shape[1:]}.")
        else:
            mean = summary.total / length.astype(curves.dtype)
            losses = {"mean": mean, "final": summary.final, "min": summary.minimum}[meta_loss]
        # The absolute value, since dividing by a negative loss would turn descent into ascent.
        return losses / jnp.abs(summary.first) if self.relative else losses


@final
class FullES(AbstractEpisodeEstimator):
    """Evolution strategies over whole episodes: unbiased, for any function of the loss curve.

    With ε ~ N(0, σ² I), and D the meta-loss under θ + ε less that under θ - ε, the estimate is
    ε D / (2σ²).

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    estimator = lopt.FullES(unroll, num_tasks=16, meta_loss="final")
    ```

    **Arguments:**

    - `unroll`, `num_tasks`, `sigma`, `divergence_loss`, `trace`: As for `PES`, with the episode as
        the window.
    - `meta_loss`: `"mean"`; `"final"`; `"min"`, the least loss after the first step and before any
        divergence; or a function of the curve. A curve has the schedule's `max_length`, and repeats
        a shorter episode's final loss. A function with a `length` parameter is given that too.
    - `relative`: Divide the meta-loss by the absolute value of the first step's loss.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    sigma: Sigma = 0.03
    meta_loss: MetaLoss = eqx.field(static=True, default="mean")
    relative: bool = eqx.field(static=True, default=False)
    divergence_loss: float | None = eqx.field(static=True, default=None)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_noise(self.sigma, self.divergence_loss)

    def estimate_problem(
        self, bound: BoundUnroll, state: None, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, None]:
        noise_key, key = jr.split(key)
        sigma = bound.sigma(self.sigma)
        noise = bound.noise(sigma, noise_key)
        outcome = self.run_episode(bound, bound.pair(noise), key)
        plus, minus = outcome.loss
        return noise * (plus - minus) / (2 * sigma**2), outcome, None


@final
class FullBackprop(AbstractEpisodeEstimator):
    """Reverse mode through whole episodes: the exact gradient of each one's meta-loss.

    Through a long or chaotic episode that gradient can be too noisy to use, where the ES family's
    smoothed one is not. A problem whose meta-loss or gradient is not finite is left out.

    ```python
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(20))
    estimator = lopt.FullBackprop(unroll, num_tasks=4)
    ```

    **Arguments:**

    - `unroll`, `num_tasks`, `meta_loss`, `relative`, `trace`: As for `FullES`, but without pairs.
    - `remat`: As for `TruncatedBackprop`.
    """

    unroll: AbstractUnroll
    _: KW_ONLY
    num_tasks: int = eqx.field(static=True)
    meta_loss: MetaLoss = eqx.field(static=True, default="mean")
    relative: bool = eqx.field(static=True, default=False)
    remat: Remat = eqx.field(static=True, default=True)
    trace: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        check_remat(self.remat)

    def estimate_problem(
        self, bound: BoundUnroll, state: None, key: PRNGKeyArray
    ) -> tuple[Float[Array, " size"], ProblemOutcome, None]:
        # An episode that diverges still has a minimum, but backpropagating through the steps that
        # diverged would give zero times infinity. So a first pass finds the step to stop before.
        first_pass, stop_at = None, None
        if self.meta_loss == "min":
            first_pass = self.run_episode(bound, bound.single(bound.weights), key)
            stop_at = first_pass.steps_before_divergence

        def meta_loss(weights: Array) -> tuple[Array, ProblemOutcome]:
            particle_weights = bound.single(weights)
            outcome = self.run_episode(
                bound, particle_weights, key, stop_at=stop_at, remat=self.remat
            )
            return outcome.loss[0], outcome

        grad, outcome = backpropagate(meta_loss, bound.weights)
        # Only the first pass ran the whole episode, so only its outcome shows a divergence.
        if first_pass is not None:
            outcome = first_pass
        return grad, outcome, None
