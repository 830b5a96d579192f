"""An unroll bound to its meta-parameters, for the length of one trace."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lopt.estimators import trainable
from lopt.trees import as_real
from lopt.unrolls.base import AbstractUnroll, Scalars
from lopt.unrolls.layout import Layout, array_ids
from lopt.unrolls.purity import check_pure
from lopt.unrolls.schedules import LONGEST


class Particles(NamedTuple):
    """One problem, and the states of its members along a leading axis, as packed arrays."""

    problem: list[Array]
    states: list[Array]


class System:
    """Starts and steps the *members* of one problem: an antithetic pair, or `meta` alone.

    The members differ only in their weights. They are given the same problem and the same keys, so
    whatever depends on those alone, such as a batch, is computed once.

    `weights` is the trainable part of `meta` as one real vector. With `check`, an unroll that is
    not pure is refused, at the cost of tracing it once more.
    """

    def __init__(
        self,
        unroll: AbstractUnroll,
        meta: PyTree,
        mask: trainable.Mask,
        outer_step: Int[Array, ""],
        *,
        check: bool = False,
    ):
        self.unroll, self.outer_step = unroll, outer_step
        weights, self._frozen = trainable.partition(meta, mask)
        self.weights, self.unravel = trainable.ravel(weights)
        name = f"{type(unroll).__name__}, or a task or an optimizer that it runs,"
        trace = partial(check_pure, name) if check else eqx.filter_eval_shape
        self._problem, self._state, self.scalar_names = self._probe(weights, trace)

    def noise(self, sigma: float, key: PRNGKeyArray) -> Float[Array, " size"]:
        """A draw from N(0, sigma^2 I)."""
        return sigma * jr.normal(key, self.weights.shape, self.weights.dtype)

    def pair(self, noise: Float[Array, " size"]) -> PyTree:
        """The members `weights + noise` and `weights - noise`."""
        return jax.vmap(self.unravel)(jnp.stack([self.weights + noise, self.weights - noise]))

    def alone(self, weights: Float[Array, " size"]) -> PyTree:
        """The one member `weights`."""
        return jax.vmap(self.unravel)(weights[None])

    def blank(self, num_members: int) -> Particles:
        """Zeros in the shape of what `start` returns."""
        return Particles(self._problem.zeros(), self._state.zeros(num_members))

    def draw_length(self, key: PRNGKeyArray) -> Int[Array, ""]:
        """The length of an episode; if it is endless, one that is never reached."""
        length = self.unroll.schedule.sample(self.outer_step, key)
        return jnp.asarray(LONGEST if length is None else length, jnp.int32)

    def start(self, members: PyTree, length: Int[Array, ""], key: PRNGKeyArray) -> Particles:
        """Draws a problem, and starts each member on it."""
        problem_key, state_key = jr.split(key)
        problem = self.unroll.sample(problem_key)

        def start_member(weights: PyTree) -> list[Array]:
            return self._state.pack(self._init(weights, problem, length, state_key))

        return Particles(self._problem.pack(problem), jax.vmap(start_member)(members))

    def step(
        self, members: PyTree, particles: Particles, key: PRNGKeyArray
    ) -> tuple[Particles, Float[Array, " members"], dict[str, Float[Array, " members"]]]:
        """Steps each member, giving its loss and the scalars that it reports."""
        problem = self._problem.unpack(particles.problem)

        def step_member(weights: PyTree, arrays: list[Array]) -> PyTree:
            state, loss, scalars = self._step(weights, problem, self._state.unpack(arrays), key)
            return self._state.pack(state), loss, scalars

        states, losses, scalars = jax.vmap(step_member)(members, particles.states)
        return Particles(particles.problem, states), losses, scalars

    def _init(self, weights: PyTree, problem: PyTree, length: Array, key: PRNGKeyArray) -> PyTree:
        endless = self.unroll.schedule.max_length is None
        meta = eqx.combine(weights, self._frozen)
        return self.unroll.init(meta, problem, None if endless else length, key)

    def _step(
        self, weights: PyTree, problem: PyTree, state: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Array, Scalars]:
        result = self.unroll.step(eqx.combine(weights, self._frozen), problem, state, key)
        name = f"{type(self.unroll).__name__}.step"
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise ValueError(f"{name} must return (state, loss) or (state, loss, scalars).")
        state, loss, scalars = result if len(result) == 3 else (*result, {})

        def as_scalar(label: str, value: ArrayLike) -> Array:
            if jnp.shape(value) != ():
                raise ValueError(f"{name} must give a scalar as {label}, got {jnp.shape(value)}.")
            return as_real(f"What {name} gave as {label}", value).astype(self.weights.dtype)

        scalars = {label: as_scalar(repr(label), value) for label, value in scalars.items()}
        return state, as_scalar("its loss", loss), scalars

    def _probe(
        self, weights: PyTree, trace: Callable[[Callable[[], PyTree]], object]
    ) -> tuple[Layout, Layout, list[str]]:
        """Traces the unroll, for the layouts of problem and state and the names it reports."""
        found, names, shared = [], [], array_ids((self.unroll, self._frozen))

        def probe() -> PyTree:
            key = jr.key(0)
            problem = self.unroll.sample(key)
            # New tracers, so that whatever is made from the weights is known to vary.
            varying = jax.lax.optimization_barrier(weights)
            first = self._init(varying, problem, self.draw_length(key), key)
            results = []

            def step(state: PyTree) -> PyTree:
                state, loss, scalars = self._step(varying, problem, state, key)
                names[:] = scalars
                results.append((state, loss, scalars))
                return state

            found.append((Layout.of(problem, shared), Layout.of(first, shared, step)))
            return problem, first, results

        trace(probe)
        return *found[0], names
