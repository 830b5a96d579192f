"""What an estimator sees of the thing being meta-trained.

How long episodes are.
"""

import abc
import math
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_count

LONGEST = 2**31 - 1


class AbstractTruncationSchedule(eqx.Module):
    """Decides how many steps an episode runs. `max_length` is `None` if episodes never end."""

    max_length: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        if self.max_length is not None:
            _check_length("max_length", self.max_length)

    @abc.abstractmethod
    def sample(self, outer_step: Int[Array, ""], key: PRNGKeyArray) -> Int[Array, ""] | None:
        """Draws the length of one episode, between 1 and `max_length` inclusive."""


@final
class ConstantSchedule(AbstractTruncationSchedule):
    """Every episode has `length` steps."""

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
    """Lengths whose logarithm is uniform, from `min_length` to `max_length` inclusive."""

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
    """Lengths that move linearly from `start` to `end` over `outer_steps`, and stay there."""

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
        """There is none."""
        return None

    def sample(self, outer_step: Int[Array, ""], key: PRNGKeyArray) -> None:
        return None


def _check_length(name: str, value: int, minimum: int = 1) -> None:
    check_count(name, value, minimum)
    if value >= LONGEST:
        raise ValueError(f"`{name}` must be below {LONGEST}, got {value}.")


Scalars = dict[str, Shaped[Array, ""]]


class AbstractUnroll(eqx.Module):
    """A system with meta-parameters that is started, stepped, and ends.

    The estimator counts steps and restarts episodes, at lengths drawn from `schedule`. Problems and
    states are any pytrees, and may hold typed keys and leaves that are not arrays. An array of the
    unroll's own that they pass along unchanged, such as a data set, is shared and never copied.
    """

    schedule: eqx.AbstractVar[AbstractTruncationSchedule]

    def __check_init__(self) -> None:
        if not isinstance(self.schedule, AbstractTruncationSchedule):
            raise ValueError(
                "`schedule` must be a truncation schedule, such as `lopt.ConstantSchedule(100)`, "
                f"got {self.schedule!r}."
            )

    def sample(self, key: PRNGKeyArray) -> PyTree:
        """Draws one episode's problem, which both members of a pair share. By default, `None`."""
        return None

    @abc.abstractmethod
    def init(
        self, meta: PyTree, problem: PyTree, length: Int[Array, ""] | None, key: PRNGKeyArray
    ) -> PyTree:
        """Makes the state that starts an episode of `length` steps."""

    @abc.abstractmethod
    def step(
        self, meta: PyTree, problem: PyTree, state: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Float[Array, ""]] | tuple[PyTree, Float[Array, ""], Scalars]:
        """Takes one step.

        **Returns:**

        The next state and the step's loss; a non-finite loss means that the episode has diverged.
        A third item, a dictionary of scalars, is averaged into the estimate's metrics.
        """
