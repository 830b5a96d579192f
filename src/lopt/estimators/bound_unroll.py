"""An unroll bound to its meta-parameters: what an estimator starts and steps.

An estimator works on the trainable part of `meta` as one real vector. This module makes that
vector, perturbs it, and runs the unroll under it.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lopt._internal.trees import as_real
from lopt.estimators.sigma import Sigma, has_schedule, sigma_at
from lopt.unrolls.carry import CarryLayout, array_ids
from lopt.unrolls.purity import check_pure
from lopt.unrolls.unroll import ENDLESS_LENGTH, AbstractUnroll, Scalars

TrainableMask = tuple[bool, ...]


def trainable_mask(meta: PyTree, trainable: PyTree) -> TrainableMask:
    """One flag for each leaf of `meta`, from an Equinox filter spec. Only floats are trained."""
    try:
        chosen = eqx.filter(meta, True if trainable is None else trainable, replace=False)
    except ValueError as error:
        raise ValueError(f"`trainable` is not a filter spec that fits `meta`: {error}") from error
    mask = tuple(eqx.is_inexact_array(leaf) for leaf in jax.tree.leaves(chosen))
    if not any(mask):
        raise ValueError(
            f"`meta` ({type(meta).__name__}) has nothing to train. Meta-parameters are its "
            "floating-point arrays (not Python numbers) that `trainable` selects."
        )
    for path, leaf in jax.tree.leaves_with_path(chosen):
        if eqx.is_inexact_array(leaf) and jnp.finfo(leaf.dtype).bits < 32:
            raise ValueError(
                f"`meta{jax.tree_util.keystr(path)}` is {leaf.dtype}, which would round away the "
                "noise and the steps of meta-training. Keep it in float32, and cast it to "
                f"{leaf.dtype} where it is used."
            )
    return mask


def partition_meta(meta: PyTree, mask: TrainableMask) -> tuple[PyTree, PyTree]:
    """The trained leaves of `meta` and the others, each with `None` in the other's places."""
    structure = jax.tree.structure(meta)
    if structure.num_leaves != len(mask):
        raise ValueError(
            f"`meta` has {structure.num_leaves} leaves, but the state was made for {len(mask)}."
        )
    return eqx.partition(meta, structure.unflatten(mask))


def ravel_weights(weights: PyTree) -> tuple[Float[Array, " size"], Callable[[Array], PyTree]]:
    """The weights as one real vector, in float32 or wider, and the function that undoes that.

    A complex weight gives its real and its imaginary part, so each gets noise of its own. A
    gradient in the vector then unravels to the direction of ascent, which is what optax expects.
    """
    has_64_bits = any(jnp.finfo(leaf.dtype).bits == 64 for leaf in jax.tree.leaves(weights))
    dtype = jnp.float64 if has_64_bits else jnp.float32

    def to_real(leaf: Array) -> Array:
        parts = jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf
        return jnp.asarray(parts, dtype)

    def from_real(parts: Array, like: Array) -> Array:
        leaf = jax.lax.complex(parts[0], parts[1]) if jnp.iscomplexobj(like) else parts
        return leaf.astype(like.dtype)

    vector, unravel = ravel_pytree(jax.tree.map(to_real, weights))
    return vector, lambda vector: jax.tree.map(from_real, unravel(vector), weights)


def global_norm(tree: PyTree) -> Float[Array, ""]:
    """The Euclidean norm of all of a pytree's arrays."""
    vector, _ = ravel_weights(tree)
    return jnp.linalg.norm(vector)


class Particles(NamedTuple):
    """One problem and the states of its particles, packed by their `CarryLayout`s.

    The arrays of `states` have the particles on their leading axis.
    """

    problem: list[Array]
    states: list[Array]


class BoundUnroll:
    """An unroll together with `meta`, as the methods of an estimator are given it.

    A *particle* is one set of weights, with the state that the unroll has under them. An ES
    estimator gives each problem two, an antithetic pair, and backpropagation gives it one. A
    problem's particles get the same task and the same keys, so whatever depends on those alone,
    such as a batch, is computed once.

    A `BoundUnroll` holds tracers, so it is valid only during the call that it is passed to.

    **Attributes:**

    - `weights`: The leaves of `meta` that `trainable` selects, as one real vector. The others are
        held fixed. A gradient in this vector is what an estimator has to produce.
    - `unroll`, `outer_step`: The unroll, and the number of outer steps taken.
    - `phase`: A number from 0 to 1. It is uniformly random, but evenly spaced among the problems.
    """

    phase: Float[Array, ""]

    def __init__(
        self,
        unroll: AbstractUnroll,
        meta: PyTree,
        mask: TrainableMask,
        outer_step: Int[Array, ""],
        *,
        check: bool = False,
    ):
        self.unroll, self.outer_step = unroll, outer_step
        self._meta = meta
        self._trained, self._frozen = partition_meta(meta, mask)
        self.weights, self._unravel = ravel_weights(self._trained)
        # With `check`, an impure unroll is refused, at the cost of tracing it once more.
        name = f"{type(unroll).__name__}, or a task or an optimizer that it runs,"
        trace = partial(check_pure, name) if check else eqx.filter_eval_shape
        self._problem_layout, self._state_layout, self.scalar_names = self._find_layouts(trace)

    def at_phase(self, phase: Float[Array, ""]) -> "BoundUnroll":
        """The same unroll, for the problem that has this `phase`."""
        bound = copy.copy(self)
        bound.phase = phase
        return bound

    def sigma(self, sigma: Sigma, outer_step: Int[ArrayLike, ""] | None = None) -> Any:
        """Works out σ from any of the forms that `PES` takes it in.

        **Arguments:**

        - `sigma`: A number, a schedule, or those by the names of the parts of `meta`.
        - `outer_step`: The step at which to read a schedule. By default, the present one.

        **Returns:**

        A scalar, or a vector like `weights`.
        """
        step = self.outer_step if outer_step is None else jnp.asarray(outer_step, jnp.int32)
        value = sigma_at(sigma, self._meta, self._trained, step)
        if isinstance(value, int | float):
            return value
        is_scalar = eqx.is_array(value) and value.ndim == 0
        if not is_scalar:
            value, _ = ravel_weights(value)
        return jnp.asarray(value, self.weights.dtype)

    def has_schedule(self, sigma: Sigma) -> bool:
        """Whether `sigma` changes with the outer step."""
        return has_schedule(sigma, self._meta)

    def noise(self, sigma: Any, key: PRNGKeyArray) -> Float[Array, " size"]:
        """Draws a perturbation of the weights.

        **Arguments:**

        - `sigma`: σ, the standard deviation: a number, or what the method `sigma` gave.
        - `key`: The randomness of the draw.

        **Returns:**

        A draw from N(0, σ² I), shaped like `weights`.
        """
        return sigma * jr.normal(key, self.weights.shape, self.weights.dtype)

    def pair(self, noise: Float[Array, " size"]) -> PyTree:
        """Makes the weights of an antithetic pair of particles.

        **Arguments:**

        - `noise`: The perturbation, shaped like `weights`.

        **Returns:**

        The trained part of `meta` at `weights + noise` and at `weights - noise`, stacked on a
        leading axis, as `advance` and `run_episode` take it.
        """
        return jax.vmap(self._unravel)(jnp.stack([self.weights + noise, self.weights - noise]))

    def single(self, weights: Float[Array, " size"]) -> PyTree:
        """Makes the weights of a lone particle.

        **Arguments:**

        - `weights`: A vector like `self.weights`, in which the result may be differentiated.

        **Returns:**

        The trained part of `meta` with a leading axis of 1, as `advance` and `run_episode` take it.
        """
        return jax.vmap(self._unravel)(weights[None])

    def blank(self, num_particles: int) -> Particles:
        """Zeros in the shape of what `start` returns."""
        return Particles(self._problem_layout.zeros(), self._state_layout.zeros(num_particles))

    def drawn_problem(self, particles: Particles) -> PyTree:
        """The problem of some particles, with `None` for all that is the same in every draw."""
        layout = self._problem_layout
        arrays_by_index = dict(zip(layout.slots, particles.problem, strict=True))
        leaves = [arrays_by_index.get(index) for index in range(len(layout.leaves))]
        return layout.structure.unflatten(leaves)

    def draw_length(self, key: PRNGKeyArray) -> Int[Array, ""]:
        """The length of an episode; if it is endless, one that is never reached."""
        length = self.unroll.schedule.sample(self.outer_step, key)
        return jnp.asarray(ENDLESS_LENGTH if length is None else length, jnp.int32)

    def start(
        self, particle_weights: PyTree, length: Int[Array, ""], key: PRNGKeyArray
    ) -> Particles:
        """Draws a problem, and starts each particle on it."""
        problem_key, state_key = jr.split(key)
        problem = self.unroll.sample(problem_key)

        def start_particle(weights: PyTree) -> list[Array]:
            return self._state_layout.pack(self._init(weights, problem, length, state_key))

        packed_problem = self._problem_layout.pack(problem)
        return Particles(packed_problem, jax.vmap(start_particle)(particle_weights))

    def step(
        self, particle_weights: PyTree, particles: Particles, key: PRNGKeyArray
    ) -> tuple[Particles, Float[Array, " particles"], dict[str, Float[Array, " particles"]]]:
        """Steps each particle, giving its loss and the scalars that it reports."""
        problem = self._problem_layout.unpack(particles.problem)

        def step_particle(weights: PyTree, arrays: list[Array]) -> PyTree:
            state = self._state_layout.unpack(arrays)
            state, loss, scalars = self._step(weights, problem, state, key)
            return self._state_layout.pack(state), loss, scalars

        states, losses, scalars = jax.vmap(step_particle)(particle_weights, particles.states)
        return Particles(particles.problem, states), losses, scalars

    def _init(self, weights: PyTree, problem: PyTree, length: Array, key: PRNGKeyArray) -> PyTree:
        """Calls the unroll's `init` for one particle, whose trained leaves are `weights`."""
        endless = self.unroll.schedule.max_length is None
        meta = eqx.combine(weights, self._frozen)
        return self.unroll.init(meta, problem, None if endless else length, key)

    def _step(
        self, weights: PyTree, problem: PyTree, state: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Array, Scalars]:
        """Calls the unroll's `step` for one particle, and checks what it returns.

        The loss and the reported scalars are cast to the dtype of `self.weights`.
        """
        result = self.unroll.step(eqx.combine(weights, self._frozen), problem, state, key)
        name = f"{type(self.unroll).__name__}.step"
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise ValueError(f"{name} must return (state, loss) or (state, loss, scalars).")
        state, loss = result[:2]
        scalars = result[2] if len(result) == 3 else {}

        def as_scalar(label: str, value: ArrayLike) -> Array:
            if jnp.shape(value) != ():
                raise ValueError(f"{name} must give a scalar as {label}, got {jnp.shape(value)}.")
            return as_real(f"What {name} gave as {label}", value).astype(self.weights.dtype)

        scalars = {label: as_scalar(repr(label), value) for label, value in scalars.items()}
        return state, as_scalar("its loss", loss), scalars

    def _find_layouts(
        self, trace: Callable[[Callable[[], PyTree]], object]
    ) -> tuple[CarryLayout, CarryLayout, list[str]]:
        """Finds the layouts of the unroll's problem and state, and the names of its scalars.

        `trace` traces a function without running it. A traced function can return only arrays, so
        the findings are collected in lists.
        """
        layouts, scalar_names = [], []
        shared = array_ids((self.unroll, self._frozen))

        def start_and_step() -> PyTree:
            key = jr.key(0)
            problem = self.unroll.sample(key)
            # New tracers, so that whatever is made from the weights is known to vary.
            weights = jax.lax.optimization_barrier(self._trained)
            first_state = self._init(weights, problem, self.draw_length(key), key)
            step_results = []

            def step(state: PyTree) -> PyTree:
                state, loss, scalars = self._step(weights, problem, state, key)
                scalar_names[:] = scalars.keys()
                step_results.append((state, loss, scalars))
                return state

            problem_layout = CarryLayout.of(problem, shared)
            state_layout = CarryLayout.of(first_state, shared, step)
            layouts.append((problem_layout, state_layout))
            # Everything is returned, so that `check_pure` compares all of it.
            return problem, first_state, step_results

        trace(start_and_step)
        problem_layout, state_layout = layouts[0]
        return problem_layout, state_layout, scalar_names
