"""What an estimator sees of the thing being meta-trained."""

import abc

import equinox as eqx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt.unrolls.schedules import AbstractTruncationSchedule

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
