"""One outer step as one compiled function: every estimator's estimate, then the update.

The `Trainer` decides where arrays lie on the devices and which key each estimator gets. Its
`Learner` makes the update. All that changes is in the `TrainerState`, so a run that is restored
from one goes on exactly as it would have.

With `PES` as the estimator, a step goes through these functions, from the outside in:

1. `Trainer._step` asks each estimator for an estimate of the meta-gradient.
2. `_estimate`, in `estimators/estimator.py`, gives each inner problem a key, and averages the
   gradients that come back.
3. `map_problems`, in `parallel/problems.py`, spreads the problems over the devices.
4. `PES.estimate_problem`, in `estimators/pes.py`, perturbs the weights for one problem, and turns
   the losses under them into a gradient.
5. `advance`, in `estimators/windows.py`, gets those losses from a `lax.scan` over inner steps.

`Trainer._step` then hands the estimates to the `Learner`, in `learner.py`.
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

    | Metric | Meaning |
    |---|---|
    | `loss` | The mean loss per step, after the task's `normalise`. |
    | `grad_norm` | The norm of the estimate, before clipping. |
    | `loss_difference` | The mean difference within a pair. Near zero, `sigma` is too small. |
    | `weight`, `diverged`, `episodes_ended` | How many problems counted, diverged and ended. |
    | `task/...`, `optimizer/...` | What the task's `forward` and the optimizer's `metrics` say. |

    `meta` is trained in float32 or float64, and a leaf in half precision is refused. On a CPU,
    batched LAPACK calls, such as a vmapped `solve`, can deadlock XLA's threads. So those in tasks,
    unrolls and optimizers are run one matrix at a time. Code that you compile yourself is not
    protected in this way.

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
        seed = jr.key_data(as_threefry(key))
        meta, seed = replicate((meta, seed), self.mesh)
        return self._init(meta, seed)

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
        state, metrics, _ = self._step(state)
        return state, metrics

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
        mean, plus the gradient of the `l2` penalty. That is shaped like `meta`, with `None` for the
        leaves that are not trained. It is zero if the step was skipped because nothing finite was
        estimated.
        """
        return self._step(state)

    def _step(self, state: TrainerState) -> tuple[TrainerState, dict[str, Array], PyTree]:
        """Estimates the meta-gradient and updates `meta`. It runs inside its caller's `jit`."""
        state = self._lay_out(state, lax.with_sharding_constraint)

        # The run's key never changes. Each step's keys are derived from it and the step's number.
        step_key = jr.fold_in(as_key(state.key), state.step)
        keys = jr.split(step_key, len(self.estimators))
        estimates, estimator_states = [], []
        with use_mesh(self.mesh):
            for index, estimator in enumerate(self.estimators):
                estimate, estimator_state = estimator.estimate(
                    state.meta, state.estimator_states[index], state.step, keys[index]
                )
                estimates.append(estimate)
                estimator_states.append(estimator_state)

        learner_state = LearnerState(state.meta, state.outer_state, state.step)
        learner_state, gradient = self.learner.update_with_gradient(learner_state, estimates)

        losses = jnp.stack([estimate.loss.astype(jnp.float32) for estimate in estimates])
        # `fmin` ignores NaN, which is the loss of an estimator whose problems all diverged.
        best_losses = jnp.fmin(state.best_losses, losses)
        metrics = self._collect_metrics(estimates, best_losses)

        state = self._make_state(learner_state, estimator_states, best_losses, state.key)
        metrics, gradient = lax.with_sharding_constraint((metrics, gradient), replicated(self.mesh))
        return state, metrics, gradient

    def _collect_metrics(self, estimates: list[Estimate], best_losses: Array) -> dict[str, Array]:
        """The metrics of the combined estimate, and each estimator's own as `NAME/metric`."""
        metrics = without_members(summarise(Estimate.combine(estimates)))
        for index, name in enumerate(self.names):
            own_metrics = summarise(estimates[index]) | {"best_loss": best_losses[index]}
            prefixed = {f"{name}/{metric}": value for metric, value in own_metrics.items()}
            clashes = prefixed.keys() & metrics.keys()
            if clashes:
                raise ValueError(f"Two metrics are called {min(clashes)!r}. Rename {name!r}.")
            metrics |= prefixed
        return metrics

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
        # The first seed becomes the state's key, and each of the others starts one estimator.
        seeds = jr.bits(as_key(seed), (1 + len(self.estimators), 2), jnp.uint32)
        learner_state = self.learner.init(meta)
        trainable = self.learner.trainable
        estimator_states = [
            estimator.init(learner_state.meta, as_key(seeds[1 + index]), trainable=trainable)
            for index, estimator in enumerate(self.estimators)
        ]
        best_losses = jnp.full(len(self.estimators), jnp.inf, jnp.float32)
        return self._make_state(learner_state, estimator_states, best_losses, seeds[0])

    def _make_state(
        self,
        learner_state: LearnerState,
        estimator_states: Sequence[PyTree],
        best_losses: Array,
        seed: Array,
    ) -> TrainerState:
        """Puts a `TrainerState` together from its parts, laid out on the mesh."""
        state = TrainerState(
            meta=learner_state.meta,
            outer_state=learner_state.outer_state,
            estimator_states=tuple(estimator_states),
            best_losses=best_losses,
            step=learner_state.step,
            key=seed,
        )
        return self._lay_out(state, lax.with_sharding_constraint)

    def _lay_out(
        self, state: TrainerState, put: Callable[[Array, Sharding], Array]
    ) -> TrainerState:
        """Shards the problems' states over the devices, and replicates every other array.

        `put(array, sharding)` gives one array its sharding: `lax.with_sharding_constraint` inside
        `jit`, or `place` outside it.
        """

        def shard_by_problem(array: PyTree) -> PyTree:
            return put(array, sharded_by_problem(self.mesh, len(array)))

        def lay_out(node: PyTree) -> PyTree:
            if isinstance(node, ProblemsState):
                problems = jax.tree.map(shard_by_problem, node.problems)
                return ProblemsState(problems, lay_out(node.seed), node.mask)
            return put(node, replicated(self.mesh)) if eqx.is_array(node) else node

        return jax.tree.map(lay_out, state, is_leaf=lambda node: isinstance(node, ProblemsState))
