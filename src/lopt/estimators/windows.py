"""Advances one problem by a window of steps, restarting its episodes as they end."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from lopt.checks import check_count
from lopt.estimators.base import AbstractProblemEstimator, Observed
from lopt.estimators.estimate import Trace
from lopt.estimators.options import Remat, rematerialise
from lopt.estimators.system import Particles, System
from lopt.problems import anywhere
from lopt.trees import select
from lopt.unrolls.keys import side_key


class Episode(NamedTuple):
    """A problem under way. It is over when `step` reaches `end`; both are 0 before the first."""

    particles: Particles
    step: Int[Array, ""]
    end: Int[Array, ""]
    seed: UInt32[Array, "2"]


class Window(NamedTuple):
    """The steps of one window.

    - `losses`: Each member's, after any `divergence_loss`.
    - `restarts`: How many episodes have begun in this window, up to and including this step.
    - `seeds`: The `seed` of the step's episode.
    """

    losses: Float[Array, "steps members"]
    restarts: Int[Array, " steps"]
    seeds: UInt32[Array, "steps 2"]
    observed: Observed

    @property
    def differences(self) -> Float[Array, " steps"]:
        """The plus member's losses less the minus member's."""
        return self.losses[:, 0] - self.losses[:, 1]


def blank_episode(system: System, num_members: int) -> Episode:
    """An episode that is over, so that the first step starts one under that step's noise."""
    zero = jnp.zeros((), jnp.int32)
    return Episode(system.blank(num_members), zero, zero, jnp.zeros(2, jnp.uint32))


class AbstractWindowEstimator(AbstractProblemEstimator):
    """An estimator whose calls advance each problem by `window` steps."""

    window: eqx.AbstractVar[int]
    stagger: eqx.AbstractVar[bool]

    def __check_init__(self) -> None:
        check_count("window", self.window)

    def advance(
        self,
        system: System,
        members: PyTree | Callable[[UInt32[Array, "2"]], PyTree],
        episode: Episode,
        key: PRNGKeyArray,
        *,
        per_episode: bool = False,
        divergence_loss: float | None = None,
        remat: Remat = False,
    ) -> tuple[Window, Episode]:
        """Runs one window.

        With `per_episode`, `members` is a function that draws them from an episode's `seed`.
        """

        def restart(carry: PyTree, key: PRNGKeyArray) -> PyTree:
            episode, _ = carry
            length_key, cut_key, seed_key, start_key = jr.split(side_key(key, "restart"), 4)
            end = length = system.draw_length(length_key)
            if self.stagger and system.unroll.schedule.max_length is not None:
                cut = 1 + jr.bits(cut_key, (), jnp.uint32) % length.astype(jnp.uint32)
                end = jnp.where(episode.end == 0, cut.astype(jnp.int32), length)
            seed = jr.bits(seed_key, (2,), jnp.uint32)
            drawn = members(seed) if per_episode else None
            particles = system.start(drawn if per_episode else members, length, start_key)
            fresh = Episode(particles, jnp.zeros_like(end), end, seed), drawn
            return select(episode.step == episode.end, fresh, carry)

        def step(carry: PyTree, key: PRNGKeyArray) -> PyTree:
            over = carry[0].step == carry[0].end
            episode, drawn = lax.cond(anywhere(over), restart, lambda c, _: c, carry, key)
            current = drawn if per_episode else members
            particles, losses, scalars = system.step(current, episode.particles, key)
            stepped = episode._replace(particles=particles, step=episode.step + 1)
            trace = losses, episode.step, stepped.step == episode.end
            return (stepped, drawn), (trace, over, episode.seed, scalars)

        carry = episode, members(episode.seed) if per_episode else None
        (episode, _), (trace, began, seeds, scalars) = lax.scan(
            rematerialise(step, remat), carry, jr.split(key, self.window)
        )
        window = _score(Trace(*trace), began, seeds, scalars, divergence_loss)
        end = jnp.where(window.observed.diverged, episode.step, episode.end)
        return window, episode._replace(end=end)


def _score(
    trace: Trace,
    began: Bool[Array, " steps"],
    seeds: UInt32[Array, "steps 2"],
    scalars: dict[str, Float[Array, "steps members"]],
    divergence_loss: float | None,
) -> Window:
    lost = jnp.cumsum((~jnp.isfinite(trace.losses)).astype(jnp.int32), axis=0) > 0
    diverged = jnp.any(lost)
    losses = jnp.where(lost, 0.0 if divergence_loss is None else divergence_loss, trace.losses)
    # The rest of the window is charged to the episode that diverged, whose noise is to blame.
    began &= ~jnp.pad(jnp.any(lost, axis=1), (1, 0))[:-1]
    observed = Observed(
        loss=jnp.mean(losses, axis=0),
        usable=~diverged | (divergence_loss is not None),
        diverged=diverged,
        episodes_ended=jnp.sum(trace.ends),
        scalars=jax.tree.map(jnp.mean, scalars),
        trace=trace,
    )
    return Window(losses, jnp.cumsum(began.astype(jnp.int32)), seeds, observed)
