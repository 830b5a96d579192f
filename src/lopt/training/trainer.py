"""One outer step as one compiled function: every estimator's estimate, then the update.

The `Trainer` decides where arrays lie on the devices and which key each estimator gets. Its
`Learner` makes the update. All that changes is in the `TrainerState`, so a run that is restored
from one goes on exactly as it would have.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jax import lax
from jax.sharding import Mesh, Sharding
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped, UInt32

from lopt._internal.trees import as_key, as_threefry
from lopt.estimators.estimate import Estimate
from lopt.estimators.estimator import AbstractEstimator, Estimators, ProblemsState, name_estimators
from lopt.estimators.mixture import summarise, without_members
from lopt.parallel.host_reads import raising_read_errors
from lopt.parallel.problems import (
    make_mesh,
    place,
    replicate,
    replicated,
    sharded_by_problem,
    use_mesh,
)
from lopt.training.abstract_trainer import AbstractTrainer
from lopt.training.learner import Learner, LearnerState


@final
class TrainerState(eqx.Module):
    """All of meta-training after `step` outer steps. `eqx.tree_serialise_leaves` saves it whole.

    **Attributes:**

    - `meta`: What is being learned.
    - `outer_state`: The outer optimizer's state.
    - `estimator_states`, `best_losses`: One for each estimator.
    - `step`: The number of outer steps taken.
    - `key`: The run's key, as key data.
    """

    meta: PyTree
    outer_state: PyTree
    estimator_states: tuple[PyTree, ...]
    best_losses: Float[Array, " estimators"]
    step: Int[Array, ""]
    key: UInt32[Array, "2"]

    @property
    def weights(self) -> PyTree:
        """What the steps train, which is `meta`."""
        return self.meta


@final
class Trainer(AbstractTrainer):
    """Meta-trains `meta` on the weighted mean of several estimators.

    Problems are sharded over the devices, `meta` and the data are replicated, and only the
    estimates are exchanged. One seed gives one result on any number of devices, up to rounding.

    ```python
    trainer = lopt.Trainer(lopt.PES(unroll, num_tasks=16, window=20))
    state = trainer.init(lopt.LearnableAdam(), jax.random.key(0))
    for _ in range(1000):
        state, metrics = trainer.step(state)
    optimizer = state.meta
    ```

    **Arguments:**

    - `estimators`: One, a list, or a dictionary whose keys name them in the metrics.
    - `outer_optimizer`, `trainable`, `l2`: As for `Learner`.
    - `mesh`: The devices to use, along all its axes. By default, every device there is.
    """

    estimators: tuple[AbstractEstimator, ...]
    learner: Learner
    names: tuple[str, ...] = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)
    section: ClassVar[str] = "trainer"

    def __init__(
        self,
        estimators: Estimators,
        outer_optimizer: optax.GradientTransformation | None = None,
        mesh: Mesh | None = None,
        *,
        trainable: PyTree = None,
        l2: float = 0.0,
    ):
        estimators = name_estimators(estimators)
        self.learner = Learner(outer_optimizer, trainable=trainable, l2=l2)
        self.mesh = make_mesh(jax.devices() if mesh is None else list(mesh.devices.flat))
        self.names = tuple(estimators)
        # Placed here, or the data would be sent to each device again at every step.
        self.estimators = replicate(tuple(estimators.values()), self.mesh)

    def named_estimators(self) -> dict[str, AbstractEstimator]:
        return dict(zip(self.names, self.estimators, strict=True))

    def init(self, meta: PyTree, key: PRNGKeyArray) -> TrainerState:
        """Makes the state that precedes the first step, laid out over the mesh.

        **Arguments:**

        - `meta`: What is to be learned, at its first values.
        - `key`: All the randomness of the run.

        **Returns:**

        A `TrainerState` at step 0.
        """
        return self._init(*replicate((meta, jr.key_data(as_threefry(key))), self.mesh))

    @raising_read_errors
    @eqx.filter_jit
    def step(self, state: TrainerState) -> tuple[TrainerState, dict[str, Shaped[Array, ""]]]:
        """Takes one outer step, leaving `state` usable.

        **Arguments:**

        - `state`: What `init`, `shard` or the last step returned.

        **Returns:**

        The next state, and scalar metrics. `loss`, `grad_norm`, `weight` and the estimates' own
        metrics are there for the whole step, and as `NAME/loss` and so on for each estimator, with
        its `NAME/best_loss` so far. Estimators given in a list are named by their index.
        """
        return self._step(state)[:2]

    @raising_read_errors
    @eqx.filter_jit
    def step_with_gradient(
        self, state: TrainerState
    ) -> tuple[TrainerState, dict[str, Shaped[Array, ""]], PyTree]:
        """Takes the same step as `step`, and also hands back the meta-gradient that it followed.

        **Arguments:**

        - `state`: What `init`, `shard` or the last step returned.

        **Returns:**

        The next state, the metrics, and what the outer optimizer was given: the estimates' weighted
        mean, plus the pull of `l2`. That is shaped like `meta`, with `None` for the leaves that are
        not trained. It is zero if the step was skipped because nothing finite was estimated.
        """
        return self._step(state)

    def _step(self, state: TrainerState) -> tuple[TrainerState, dict[str, Array], PyTree]:
        state = self._lay_out(state, lax.with_sharding_constraint)
        estimates, estimator_states = [], []
        keys = jr.split(jr.fold_in(as_key(state.key), state.step), len(self.estimators))
        with use_mesh(self.mesh):
            for index, estimator in enumerate(self.estimators):
                estimate, estimator_state = estimator.estimate(
                    state.meta, state.estimator_states[index], state.step, keys[index]
                )
                estimates.append(estimate)
                estimator_states.append(estimator_state)
        learned, gradient = self.learner.update_with_gradient(
            LearnerState(state.meta, state.outer_state, state.step), estimates
        )

        losses = jnp.stack([estimate.loss.astype(jnp.float32) for estimate in estimates])
        best = jnp.fmin(state.best_losses, losses)
        metrics = without_members(summarise(Estimate.combine(estimates)))
        for index, name in enumerate(self.names):
            its_metrics = summarise(estimates[index]) | {"best_loss": best[index]}
            its_metrics = {f"{name}/{metric}": value for metric, value in its_metrics.items()}
            if taken := its_metrics.keys() & metrics.keys():
                raise ValueError(f"Two metrics are called {min(taken)!r}. Rename {name!r}.")
            metrics |= its_metrics
        state = self._assemble(learned, estimator_states, best, state.key)
        return state, *lax.with_sharding_constraint((metrics, gradient), replicated(self.mesh))

    def shard(self, state: TrainerState) -> TrainerState:
        """Lays out a state, such as one just loaded from disk, over this trainer's mesh.

        **Arguments:**

        - `state`: A state of this trainer, from any number of devices.

        **Returns:**

        The same values, with the problems cut among the devices and the rest copied to each.
        """
        return self._lay_out(state, place)

    @eqx.filter_jit
    def _init(self, meta: PyTree, seed: Array) -> TrainerState:
        seeds = jr.bits(as_key(seed), (1 + len(self.estimators), 2), jnp.uint32)
        learned = self.learner.init(meta)
        estimator_states = tuple(
            estimator.init(learned.meta, as_key(seeds[1 + index]), trainable=self.learner.trainable)
            for index, estimator in enumerate(self.estimators)
        )
        best = jnp.full(len(self.estimators), jnp.inf, jnp.float32)
        return self._assemble(learned, estimator_states, best, seeds[0])

    def _assemble(
        self, learned: LearnerState, states: Sequence[PyTree], best: Array, seed: Array
    ) -> TrainerState:
        """Puts the learner's state and the estimators' `states` together, laid out on the mesh."""
        meta, outer_state, step = learned.meta, learned.outer_state, learned.step
        state = TrainerState(meta, outer_state, tuple(states), best, step, seed)
        return self._lay_out(state, lax.with_sharding_constraint)

    def _lay_out(
        self, state: TrainerState, put: Callable[[Array, Sharding], Array]
    ) -> TrainerState:
        """Applies `put` to each array, with the sharding that the array is to have."""

        def lay_out(node: PyTree) -> PyTree:
            if isinstance(node, ProblemsState):
                rows = jax.tree.map(
                    lambda x: put(x, sharded_by_problem(self.mesh, len(x))), node.problems
                )
                return ProblemsState(rows, lay_out(node.seed), node.mask)
            return put(node, replicated(self.mesh)) if eqx.is_array(node) else node

        return jax.tree.map(lay_out, state, is_leaf=lambda node: isinstance(node, ProblemsState))
