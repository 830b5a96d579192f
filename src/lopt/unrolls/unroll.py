"""What an estimator sees of the thing being meta-trained: an unroll, and its schedule.

An unroll says how an episode starts and how it takes a step, and its truncation schedule says how
many steps an episode has. Counting the steps and restarting are left to the estimator, so that any
unroll works with any estimator.
"""

import abc
import math
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_count

# The length that stands for an endless episode. Steps are counted in an int32.
ENDLESS_LENGTH = 2**31 - 1

Scalars = dict[str, Shaped[Array, ""]]


class AbstractTruncationSchedule(eqx.Module):
    """Decides how many steps an episode runs.

    A subclass defines `sample`, and `max_length` as a static field or a property. That is the
    greatest length it can draw, or `None` if episodes never end.
    """

    max_length: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        if self.max_length is not None:
            _check_length("max_length", self.max_length)

    @abc.abstractmethod
    def sample(self, outer_step: Int[Array, ""], key: PRNGKeyArray) -> Int[Array, ""] | None:
        """Draws the length of one episode.

        **Arguments:**

        - `outer_step`: The number of outer steps taken, for a curriculum to follow.
        - `key`: The randomness of the draw.

        **Returns:**

        A length from 1 to `max_length` inclusive, or `None` if episodes never end.
        """


class AbstractUnroll(eqx.Module):
    """A computation that depends on `meta`, and gives a loss at each of its steps.

    The estimator counts steps and restarts episodes, at lengths drawn from `schedule`. Problems and
    states are any pytrees, and may hold typed keys and leaves that are not arrays. An array of the
    unroll's own that they pass along unchanged, such as a data set, is shared and never copied.

    ```python
    class Decay(lopt.AbstractUnroll):
        schedule: lopt.AbstractTruncationSchedule

        def init(self, meta, problem, length, key):
            return jnp.ones(())

        def step(self, meta, problem, state, key):
            state = meta["factor"] * state
            return state, (state - 0.5) ** 2
    ```

    `meta` may hold complex arrays, but the loss must be real. Text and functions in the state must
    not change.
    """

    schedule: eqx.AbstractVar[AbstractTruncationSchedule]

    def __check_init__(self) -> None:
        if not isinstance(self.schedule, AbstractTruncationSchedule):
            raise ValueError(
                "`schedule` must be a truncation schedule, such as `lopt.ConstantSchedule(100)`, "
                f"got {self.schedule!r}."
            )

    def sample(self, key: PRNGKeyArray) -> PyTree:
        """Draws one episode's problem, which both particles of an antithetic pair share.

        **Arguments:**

        - `key`: The randomness of the draw.

        **Returns:**

        Any pytree, such as a task. By default, `None`.
        """
        return None

    @abc.abstractmethod
    def init(
        self, meta: PyTree, problem: PyTree, length: Int[Array, ""] | None, key: PRNGKeyArray
    ) -> PyTree:
        """Starts an episode.

        **Arguments:**

        - `meta`: The particle's meta-parameters. They are perturbed or differentiated here too, so
            a first state that is made from them is learned.
        - `problem`: What `sample` drew.
        - `length`: The episode's number of steps, or `None` if it is endless.
        - `key`: The randomness of the start, which the particles of a problem share.

        **Returns:**

        The first state.
        """

    @abc.abstractmethod
    def step(
        self, meta: PyTree, problem: PyTree, state: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Float[Array, ""]] | tuple[PyTree, Float[Array, ""], Scalars]:
        """Takes one step.

        The state must keep its structure, shapes and dtypes, and all randomness must come from
        `key`.

        **Arguments:**

        - `meta`: The particle's meta-parameters, which may change between the steps of an episode.
        - `problem`: What `sample` drew.
        - `state`: What `init` or the last step returned.
        - `key`: The randomness of this step, which the particles of a problem share.

        **Returns:**

        The next state and the step's loss; a non-finite loss means that the episode has diverged.
        A third item, a dictionary of scalars, is averaged into the estimate's metrics.
        """


@final
class ConstantSchedule(AbstractTruncationSchedule):
    """Gives every episode the same length.

    **Arguments:**

    - `length`: The number of steps in an episode.
    """

    length: int = eqx.field(static=True)

    def __init__(self, length: int):
        _check_length("length", length)
        self.length = length

    @property
    def max_length(self) -> int:
        """The same as `length`."""
        return self.length

    def sample(self, outer_step: Int[Array, ""], key: PRNGKeyArray) -> Int[Array, ""]:
        return jnp.asarray(self.length, jnp.int32)


@final
class LogUniformSchedule(AbstractTruncationSchedule):
    """Draws lengths whose logarithm is uniform, so that every scale of run is trained on.

    **Arguments:**

    - `min_length`, `max_length`: The shortest and the longest episode, both inclusive.
    """

    min_length: int = eqx.field(static=True)
    max_length: int = eqx.field(static=True)

    def __init__(self, min_length: int, max_length: int):
        _check_length("min_length", min_length)
        _check_length("max_length", max_length, minimum=min_length)
        self.min_length, self.max_length = min_length, max_length

    def sample(self, outer_step: Int[Array, ""], key: PRNGKeyArray) -> Int[Array, ""]:
        low, high = math.log(self.min_length), math.log(self.max_length + 1)
        length = jnp.exp(jr.uniform(key, (), jnp.float32, low, high)).astype(jnp.int32)
        return jnp.clip(length, self.min_length, self.max_length)


@final
class CurriculumSchedule(AbstractTruncationSchedule):
    """Moves the length linearly as meta-training goes on, and then keeps it fixed.

    **Arguments:**

    - `start`: The length of the episodes that begin at the first outer step.
    - `end`: The length of those that begin after `outer_steps`.
    - `outer_steps`: The number of outer steps that the change takes.
    """

    start: int = eqx.field(static=True)
    end: int = eqx.field(static=True)
    outer_steps: int = eqx.field(static=True)

    def __init__(self, start: int, end: int, outer_steps: int):
        _check_length("start", start)
        _check_length("end", end)
        check_count("outer_steps", outer_steps)
        self.start, self.end, self.outer_steps = start, end, outer_steps

    @property
    def max_length(self) -> int:
        """The greater of `start` and `end`."""
        return max(self.start, self.end)

    def sample(self, outer_step: Int[Array, ""], key: PRNGKeyArray) -> Int[Array, ""]:
        progress = jnp.minimum(outer_step.astype(jnp.float32) / float(self.outer_steps), 1)
        return self.start + jnp.round(progress * (self.end - self.start)).astype(jnp.int32)


@final
class EndlessSchedule(AbstractTruncationSchedule):
    """One episode that never ends, unless it diverges. The unroll is given `length=None`."""

    @property
    def max_length(self) -> None:
        """`None`, since no length bounds an endless episode."""
        return None

    def sample(self, outer_step: Int[Array, ""], key: PRNGKeyArray) -> None:
        return None


def _check_length(name: str, value: int, minimum: int = 1) -> None:
    check_count(name, value, minimum)
    if value >= ENDLESS_LENGTH:
        raise ValueError(f"`{name}` must be below {ENDLESS_LENGTH}, got {value}.")
