"""Advances one problem by a window of steps, restarting its episodes as they end.

An episode may end anywhere in a window, and several may end in one. The restart takes no step of
its own: it happens just before the next step, under that step's weights.

The `lax.scan` in `AbstractWindowEstimator.advance` is the inner loop of meta-training. Each of its
steps calls the unroll's `step` for every particle, through `BoundUnroll.step`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from lopt._internal.attributes import DefaultVar
from lopt._internal.checks import check_count
from lopt._internal.trees import select, side_key
from lopt.estimators.bound_unroll import BoundUnroll, Particles
from lopt.estimators.estimate import Trace
from lopt.estimators.estimator import AbstractProblemEstimator, ProblemOutcome, Remat, rematerialise
from lopt.estimators.final_loss import FinalLosses, check_meta_loss, score_final_losses
from lopt.parallel.problems import any_in_block
from lopt.parallel.read_ahead import ReadAhead


class Episode(NamedTuple):
    """One problem's episode under way.

    **Attributes:**

    - `particles`: The problem, and the state of each of its particles.
    - `step`, `end`: The steps taken, and the number at which the episode is over. Both are 0 before
        the first episode, which is how `stagger` knows it.
    - `seed`: Drawn afresh for each episode, for an estimator whose noise lasts as long as one.
    - `final_losses`: Those of the last episode that ended, if the meta-loss is `"final"`.
    """

    particles: Particles
    step: Int[Array, ""]
    end: Int[Array, ""]
    seed: UInt32[Array, "2"]
    final_losses: FinalLosses | None = None


class WindowSteps(NamedTuple):
    """One problem's losses and restarts at each step of a window, as `advance` returns them.

    **Attributes:**

    - `losses`: Each particle's loss, or `divergence_loss` once it has diverged. If the meta-loss is
        `"final"`, they are instead scores whose mean has the gradient of the final loss.
    - `restarts`: How many episodes have begun in this window, up to and including the step. It is
        0 at the steps of the episode that was already under way.
    - `seeds`: The `seed` of the step's episode.
    - `outcome`: The window's `ProblemOutcome`.
    """

    losses: Float[Array, "steps particles"]
    restarts: Int[Array, " steps"]
    seeds: UInt32[Array, "steps 2"]
    outcome: ProblemOutcome

    @property
    def differences(self) -> Float[Array, " steps"]:
        """The plus particle's losses less the minus particle's."""
        return self.losses[:, 0] - self.losses[:, 1]


class AbstractWindowEstimator(AbstractProblemEstimator):
    """An estimator whose calls advance each problem by `window` steps.

    A subclass must have the fields `unroll`, `num_tasks` and `window`. It may have `stagger` and
    `meta_loss`, which then act as they do for `PES`. Its `init_problem` includes a `blank_episode`,
    and its `estimate_problem` calls `advance`.
    """

    window: eqx.AbstractVar[int]
    stagger = DefaultVar(True)
    meta_loss = DefaultVar("mean")

    def __check_init__(self) -> None:
        check_count("window", self.window)
        check_meta_loss(self.meta_loss, self.unroll)

    @property
    def calls_per_episode(self) -> int:
        return math.ceil((self.unroll.schedule.max_length or 1) / self.window)

    def blank_episode(self, bound: BoundUnroll, num_particles: int) -> Episode:
        """An episode that is over, so that the first step starts one under that step's weights.

        **Arguments:**

        - `bound`: As `init_problem` was given it.
        - `num_particles`: 2 for an antithetic pair, and otherwise 1.

        **Returns:**

        The episode to keep in the problem's state, and to pass to the first `advance`.
        """
        zero = jnp.zeros((), jnp.int32)
        particles = bound.blank(num_particles)
        episode = Episode(particles, step=zero, end=zero, seed=jnp.zeros(2, jnp.uint32))
        if self.meta_loss == "final":
            losses = jnp.zeros(num_particles, bound.weights.dtype)
            episode = episode._replace(final_losses=FinalLosses(losses, jnp.asarray(False)))
        return episode

    def advance(
        self,
        bound: BoundUnroll,
        particle_weights: PyTree | Callable[[UInt32[Array, "2"]], PyTree],
        episode: Episode,
        key: PRNGKeyArray,
        *,
        per_episode: bool = False,
        remat: Remat = False,
    ) -> tuple[WindowSteps, Episode]:
        """Runs one window, restarting episodes as they end.

        An episode that diverges is ended with the window, so that the next window starts another.

        **Arguments:**

        - `bound`: As `estimate_problem` was given it.
        - `particle_weights`: What `bound.pair` or `bound.single` gave.
        - `episode`: What `blank_episode` or the last window returned.
        - `key`: The randomness of the steps and of any restarts.
        - `per_episode`: If true, `particle_weights` is a function that draws them from an episode's
            seed, and it is called again at each restart.
        - `remat`: As for `TruncatedBackprop`.

        **Returns:**

        The `WindowSteps`, and the episode that is under way after them.
        """

        def weights_of(episode_weights: PyTree) -> PyTree:
            """The particles' weights: the episode's own, or those of the whole window."""
            return episode_weights if per_episode else particle_weights

        def step_particles(weights_and_particles: PyTree, key: PRNGKeyArray) -> PyTree:
            weights, particles = weights_and_particles
            return bound.step(weights, particles, key)

        # The final losses are updated once, after the loop, so they stay out of its carry.
        final_losses = episode.final_losses
        episode_weights = particle_weights(episode.seed) if per_episode else None
        carry = _Carry(episode._replace(final_losses=None), episode_weights)
        step_keys = jr.split(key, self.window)
        # `reader.step` computes `step_particles`, and `reader.feed` runs the loop over `step_keys`.
        # If the data is on the host, they fetch the batches of many steps at once.
        example_inputs = weights_of(episode_weights), episode.particles
        reader = ReadAhead(step_particles, example_inputs, step_keys, bound.unroll)

        def restart_if_over(carry: _Carry, key: PRNGKeyArray) -> _Carry:
            """Starts a new episode, and keeps it only if this problem's episode is over."""
            # The second key is unused, but dropping it would change the results of every seed.
            length_key, _, seed_key, start_key = jr.split(side_key(key, "restart"), 4)
            length = bound.draw_length(length_key)
            end = self._end_of_episode(bound, length, is_first=carry.episode.end == 0)
            seed = jr.bits(seed_key, (2,), jnp.uint32)
            episode_weights = particle_weights(seed) if per_episode else None
            particles = bound.start(weights_of(episode_weights), length, start_key)
            new_episode = Episode(particles, step=jnp.zeros_like(end), end=end, seed=seed)
            is_over = carry.episode.step == carry.episode.end
            return select(is_over, _Carry(new_episode, episode_weights), carry)

        def step(carry: _Carry, key_and_batches: PyTree) -> tuple[_Carry, _StepRecord]:
            """Takes one inner step, after a restart if the episode is over."""
            key, batches = key_and_batches
            # The problems of a block are vectorised, so they take one branch together. Most steps
            # restart none of them, and skip the cost of starting an episode.
            is_over = carry.episode.step == carry.episode.end
            carry = lax.cond(
                any_in_block(is_over), restart_if_over, lambda carry, _: carry, carry, key
            )

            episode = carry.episode
            weights = weights_of(carry.episode_weights)
            particles, losses, scalars = reader.step((weights, episode.particles), key, batches)
            stepped = episode._replace(particles=particles, step=episode.step + 1)

            problem = bound.drawn_problem(particles) if self.trace else None
            record = _StepRecord(
                losses=losses,
                step=episode.step,
                is_last=stepped.step == episode.end,
                problem=problem,
                is_first=is_over,
                seed=episode.seed,
                scalars=scalars,
            )
            return carry._replace(episode=stepped), record

        def run_steps(carry: _Carry, keys_and_batches: PyTree) -> tuple[_Carry, PyTree]:
            """This is meta-training's inner loop."""
            return lax.scan(rematerialise(step, remat), carry, keys_and_batches)

        carry, records = reader.feed(run_steps, carry)
        episode = carry.episode

        steps = _summarise_window(records, self.divergence_loss)
        if final_losses is not None:
            scores, outcome, final_losses = score_final_losses(
                bound, steps.losses, steps.outcome, final_losses, key
            )
            steps = steps._replace(losses=scores, outcome=outcome)
        # An episode that diverged is marked as over, so that the next window restarts it.
        end = jnp.where(steps.outcome.diverged, episode.step, episode.end)
        return steps, episode._replace(end=end, final_losses=final_losses)

    def _end_of_episode(
        self, bound: BoundUnroll, length: Int[Array, ""], is_first: Bool[Array, ""]
    ) -> Int[Array, ""]:
        """The step at which an episode stops. `stagger` cuts each problem's first one short."""
        if not self.stagger or bound.unroll.schedule.max_length is None:
            return length
        staggered_end = 1 + (bound.phase * length.astype(jnp.float32)).astype(jnp.int32)
        return jnp.where(is_first, jnp.minimum(staggered_end, length), length)


class _Carry(NamedTuple):
    """The inner loop's carry. `episode_weights` is `None` unless each episode draws its own."""

    episode: Episode
    episode_weights: PyTree


class _StepRecord(NamedTuple):
    """What the inner loop outputs at each step. `lax.scan` stacks these over the window.

    `step`, `is_first` and `is_last` give the step's place in its episode, and `problem` and `seed`
    are that episode's. `losses` and `scalars` have a value for each particle.
    """

    losses: Array
    step: Array
    is_last: Array
    problem: PyTree
    is_first: Array
    seed: Array
    scalars: dict[str, Array]


def _summarise_window(records: _StepRecord, divergence_loss: float | None) -> WindowSteps:
    """Turns a window's stacked records into its `WindowSteps`, and deals with divergence.

    From its first non-finite loss on, a particle's losses become `divergence_loss`. If that is
    `None` they become 0, and the problem is marked unusable.
    """
    trace = Trace(records.losses, records.step, records.is_last, records.problem)
    is_not_finite = ~jnp.isfinite(trace.losses)
    has_diverged = jnp.cumsum(is_not_finite.astype(jnp.int32), axis=0) > 0
    diverged = jnp.any(has_diverged)
    penalty = 0.0 if divergence_loss is None else divergence_loss
    losses = jnp.where(has_diverged, penalty, trace.losses)

    # Restarts after a divergence are not counted. So the rest of the window's penalty goes to the
    # episode that diverged, whose noise caused it.
    any_has_diverged = jnp.any(has_diverged, axis=1)
    diverged_earlier = jnp.pad(any_has_diverged, (1, 0))[:-1]
    is_restart = records.is_first & ~diverged_earlier
    outcome = ProblemOutcome(
        loss=jnp.mean(losses, axis=0),
        usable=~diverged | (divergence_loss is not None),
        diverged=diverged,
        episodes_ended=jnp.sum(trace.ends),
        scalars=jax.tree.map(jnp.mean, records.scalars),
        trace=trace,
    )
    restarts = jnp.cumsum(is_restart.astype(jnp.int32))
    return WindowSteps(losses, restarts, records.seed, outcome)
