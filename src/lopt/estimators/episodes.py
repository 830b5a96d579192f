"""Runs one problem through a whole episode, and reduces its curve to a meta-loss."""

import inspect
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from lopt.checks import check_choice
from lopt.estimators.base import AbstractProblemEstimator, Observed
from lopt.estimators.estimate import Trace
from lopt.estimators.options import Remat, rematerialise
from lopt.estimators.system import System
from lopt.problems import anywhere
from lopt.trees import as_real, select

MetaLoss = Literal["mean", "final", "min"] | Callable[..., Array]


class _Summary(NamedTuple):
    """What the named meta-losses need of each member's curve, in memory that does not grow."""

    total: Float[Array, " members"]
    first: Float[Array, " members"]
    final: Float[Array, " members"]
    least: Float[Array, " members"]
    lost: Bool[Array, " members"]
    healthy_steps: Int[Array, ""]

    def add(self, step: Array, losses: Array, divergence_loss: float | None) -> "_Summary":
        lost = self.lost | ~jnp.isfinite(losses)
        losses = jnp.where(lost, jnp.nan if divergence_loss is None else divergence_loss, losses)
        return _Summary(
            total=self.total + losses,
            first=jnp.where(step == 0, losses, self.first),
            final=losses,
            # A comparison with NaN is false, which passes over the steps that diverged.
            least=jnp.where((step <= 1) | (losses < self.least), losses, self.least),
            lost=lost,
            healthy_steps=jnp.where(jnp.any(lost), self.healthy_steps, step + 1),
        )


class AbstractEpisodeEstimator(AbstractProblemEstimator):
    """An estimator whose calls run a whole new episode of each problem."""

    meta_loss: eqx.AbstractVar[MetaLoss]
    relative: eqx.AbstractVar[bool]

    def __check_init__(self) -> None:
        if not callable(self.meta_loss):
            check_choice("meta_loss", self.meta_loss, ["mean", "final", "min"])
        # An `unroll` of the wrong kind is the base class's to refuse, and that check comes later.
        schedule = getattr(self.unroll, "schedule", None)
        if schedule is not None and schedule.max_length is None:
            raise ValueError(
                f"{type(self).__name__} runs whole episodes, so the `schedule` of `unroll` cannot "
                "be endless. Use a windowed estimator, such as PES."
            )

    def init_problem(self, system: System) -> None:
        return None

    def run_episode(
        self,
        system: System,
        members: PyTree,
        key: PRNGKeyArray,
        *,
        stop_at: Int[Array, ""] | None = None,
        divergence_loss: float | None = None,
        remat: Remat = False,
    ) -> tuple[Observed, Int[Array, ""]]:
        """Runs an episode, to step `stop_at` if that is given.

        **Returns:**

        What was seen, with each member's meta-loss as its loss, and the number of steps before the
        first that diverged.
        """
        length_key, start_key, key = jr.split(key, 3)
        length = system.draw_length(length_key)
        particles = system.start(members, length, start_key)
        end = length if stop_at is None else stop_at

        def take(step: Array, carry: PyTree) -> PyTree:
            particles, summary, totals = carry
            # Vectorised with a longer episode, a finished one steps on. Whatever comes of that,
            # NaN included, must reach neither its result nor its gradient.
            current, particles = select(
                step < end, (members, particles), lax.stop_gradient((members, particles))
            )
            particles, losses, scalars = system.step(current, particles, jr.fold_in(key, step))
            totals = jax.tree.map(jnp.add, totals, scalars)
            taken = particles, summary.add(step, losses, divergence_loss), totals
            return select(step < end, taken, carry)

        def body(counted: PyTree, _: None) -> PyTree:
            step, carry = counted
            carry = lax.cond(anywhere(step < end), take, lambda _, carry: carry, step, carry)
            return (step + 1, carry), carry[1].final

        zero = jnp.zeros((), jnp.int32)
        zeros = jnp.zeros(len(jax.tree.leaves(members)[0]), system.weights.dtype)
        summary = _Summary(zeros, zeros, zeros, zeros, zeros.astype(bool), zero)
        carry = particles, summary, dict.fromkeys(system.scalar_names, zeros)
        (_, (_, summary, totals)), curves = lax.scan(
            rematerialise(body, remat), (zero, carry), length=system.unroll.schedule.max_length
        )

        steps = jnp.arange(len(curves), dtype=jnp.int32)
        num_steps = end.astype(zeros.dtype)
        observed = Observed(
            loss=self._meta_loss(summary, curves, end),
            usable=jnp.asarray(True),
            diverged=jnp.any(summary.lost),
            episodes_ended=jnp.ones((), jnp.int32),
            scalars={name: jnp.mean(total) / num_steps for name, total in totals.items()},
            trace=Trace(
                jnp.where((steps < end)[:, None], curves, jnp.nan),
                jnp.where(steps < end, steps, -1),
                steps == end - 1,
            ),
        )
        return observed, summary.healthy_steps

    def _meta_loss(
        self, summary: _Summary, curves: Float[Array, "steps members"], length: Int[Array, ""]
    ) -> Float[Array, " members"]:
        if callable(meta_loss := self.meta_loss):
            extra = (
                {"length": length} if "length" in inspect.signature(meta_loss).parameters else {}
            )
            losses = jax.vmap(lambda curve: meta_loss(curve, **extra), in_axes=1)(curves)
            losses = as_real("What `meta_loss` gave", losses)
            if losses.ndim != 1:
                raise ValueError(f"`meta_loss` must return a scalar, got shape {losses.shape[1:]}.")
        else:
            mean = summary.total / length.astype(curves.dtype)
            losses = {"mean": mean, "final": summary.final, "min": summary.least}[meta_loss]
        # By the size of the first loss, since dividing by a negative one would turn descent round.
        return losses / jnp.abs(summary.first) if self.relative else losses
