"""Traces the user's `predict` on one batch, as a function of the arrays that K-FAC trains.

`TracedModel` traces `predict` into a graph, finds each parameter's role in it, and replays that
graph for all that K-FAC needs: the layers' inputs and cotangents, the Jacobian, and the loss at
other parameters. The rest of K-FAC sees the model only through it, and sees the parameters only as
a flat list of arrays. `_TrainedParameters` converts between that list and the user's pytrees.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray, PyTree

from lopt._internal.trees import copy_containers
from lopt.curvature.jaxprs.graph import GraphValue, TracedGraph, trace
from lopt.curvature.jaxprs.products import NoBlockError
from lopt.curvature.jaxprs.replay import LeakyEvaluator, NodeEvaluator, bind, replay, tap_zero
from lopt.curvature.jaxprs.roles import LeafRole, batch_axes, find_roles
from lopt.curvature.jaxprs.uses import ParameterUsage, ParameterUse
from lopt.curvature.likelihoods import AbstractLikelihood
from lopt.curvature.shards import BatchShards

_MASK_HINT = (
    "`optax.masked` and `optax.multi_transform` hide from K-FAC the leaves that it does not train, "
    "but `predict` needs their values. Pass the whole tree as `all_params=params`, both to "
    "`lopt.to_optax` and to every `update`."
)


Likelihoods = tuple[AbstractLikelihood, ...]


class TracedModel:
    """A model on one batch. It holds tracers, so it must not outlive the call that made it.

    `leaves` are the model's floating-point arrays, and `paths` and `roles` follow their order.
    `dtype` is the precision that K-FAC works in: that of the widest leaf, and at least float32.
    `may_have_padding` is false if tracing shows that no output has a weight of zero.

    Wherever a method speaks of the *outputs*, it means a list with each likelihood's `outputs()`.
    """

    def __init__(
        self,
        params: PyTree,
        predict: Callable[..., Any],
        batch: PyTree,
        key: PRNGKeyArray,
        batch_size: int | None,
        shards: BatchShards,
        all_params: PyTree = None,
    ):
        self.parameters = _TrainedParameters(params, all_params)
        self.paths, self.leaves = self.parameters.paths, self.parameters.leaves
        self.dtype = jnp.dtype(f"float{8 * max(4, *(x.dtype.itemsize for x in self.leaves))}")
        self.shards = shards
        self._predict, self._batch, self.key, self.batch_size = predict, batch, key, batch_size
        with self.parameters.explaining_gaps():
            self._graph, self._rebuild, self.roles = self._trace(lambda: batch)
        outputs, _, weights = self._rebuild(self._graph.outputs)
        if any(output.is_complex for output in jax.tree.leaves(outputs)):
            raise ValueError(
                "A likelihood's `outputs()` must be real. Return a complex array's real and "
                "imaginary parts as two arrays."
            )
        self._weights = jax.tree.leaves(weights)
        self.may_have_padding = not all(map(self._graph.is_never_zero, self._weights))

    def batch_size_of(self, outputs: PyTree) -> int:
        """The B by which the loss of the likelihood with these outputs is divided."""
        return self.batch_size or len(jax.tree.leaves(outputs)[0])

    def likelihoods(self, leaves: Sequence[Array]) -> Likelihoods:
        """What `predict` returns on this batch when the trained arrays are `leaves`."""
        return self._run(leaves)[1][0]

    def weights(self) -> list[Array]:
        """The weight of every output in the loss, with one array for each leaf of the outputs."""
        return self._evaluate(self._weights)

    def loss(self, likelihoods: Likelihoods) -> Float[Array, ""]:
        """The sum of the likelihoods' mean losses over this shard of the batch."""

        def mean_loss(likelihood: AbstractLikelihood) -> Array:
            z = likelihood.outputs()
            return likelihood.losses(z).sum().astype(self.dtype) / self.batch_size_of(z)

        return jnp.stack([mean_loss(likelihood) for likelihood in likelihoods]).sum()

    def dtype_of(self, use: ParameterUse) -> jnp.dtype:
        """The working precision, made complex if this use's output is."""
        return jnp.dtype(f"complex{16 * self.dtype.itemsize}") if use.is_complex else self.dtype

    def gain(self, use: ParameterUse, dtype: jnp.dtype) -> Inexact[Array, ""] | int:
        """What the leaf has been multiplied by when it reaches this use."""
        if not use.gains:
            return 1
        values, powers = zip(*use.gains, strict=True)
        numbers = self._evaluate(values)
        return math.prod(x.astype(dtype) ** power for x, power in zip(numbers, powers, strict=True))

    def tap(
        self, uses: Sequence[ParameterUse]
    ) -> tuple[list[PyTree], Likelihoods, list[Array], Callable]:
        """Runs the model forwards, so that backward passes can read the cotangent of each use.

        It returns the outputs, the likelihoods, each use's other operand, and a pullback. The
        pullback takes a cotangent on the outputs, and returns those on the leaves and on the uses'
        results. It may be called any number of times.
        """

        def run(leaves: list[Array], zeros: list[Array]) -> tuple[list[PyTree], Any]:
            return self._run(leaves, uses, zeros)

        primals = self.shards.localise(self.leaves), [tap_zero(use) for use in uses]
        outputs, pullback, (likelihoods, records) = eqx.filter_vjp(run, *primals, has_aux=True)
        return outputs, likelihoods, records, pullback

    def leaky_vjp(
        self, leaves: Sequence[Array], uses: Sequence[ParameterUse]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        """Returns the flattened outputs, and a pullback to the uses through leaky activations."""

        def run(zeros: list[Array]) -> list[Array]:
            return jax.tree.leaves(self._run(leaves, uses, zeros, LeakyEvaluator())[0])

        outputs, pullback = jax.vjp(run, [tap_zero(use) for use in uses])
        return outputs, lambda cotangents: pullback(cotangents)[0]

    def linearize(self) -> tuple[list[PyTree], Likelihoods, Callable]:
        """Returns the outputs, the likelihoods, and the Jacobian as a function of a tangent."""
        if self._graph.has_primitive("custom_vjp_call"):
            # Forward mode is not defined for those, so transpose the reverse mode.
            outputs, likelihoods, _, pullback = self.tap([])
            _, transposed = jax.vjp(lambda cotangent: pullback(cotangent)[0], outputs)
            localise = self.shards.localise
            return outputs, likelihoods, lambda tangent: transposed(localise(tangent))[0]

        def jacobian(tangent: list[Array]) -> list[PyTree]:
            return jax.jvp(lambda leaves: self._run(leaves)[0], [self.leaves], [tangent])[1]

        outputs, (likelihoods, _) = self._run(self.leaves)
        return outputs, likelihoods, jacobian

    def batch_axes(self, leaf: int) -> list[int]:
        """For each of a leaf's sites, finds which axis of its rows is the batch.

        It compares with a trace at twice the batch size, since another axis may happen to be as
        long as the batch. It raises `NoBlockError` if there is no such axis.
        """
        size, doubled = self._roles_at_double_batch
        if isinstance(doubled, str):
            raise NoBlockError(doubled)
        return batch_axes(self.roles[leaf], doubled[leaf], size)

    @functools.cached_property
    def _roles_at_double_batch(self) -> tuple[int, list[LeafRole] | str]:
        """The batch's size, and the roles at twice that size or the reason that there are none."""
        leaves, structure = jax.tree.flatten(self._batch, lambda x: isinstance(x, eqx.nn.State))
        shapes = [x.shape for x in leaves if eqx.is_array(x) and x.ndim]
        if not shapes:
            return 0, "`batch` holds no array in which to look for the batch axis"
        size = self.batch_size or shapes[0][0]

        def double(leaf: Any) -> Any:
            if not eqx.is_array(leaf) or size not in leaf.shape[: None if self.batch_size else 1]:
                return leaf
            return jnp.concatenate([leaf, leaf], leaf.shape.index(size))

        try:
            return size, self._trace(lambda: jax.tree.unflatten(structure, map(double, leaves)))[2]
        except Exception as error:
            # It is the user's code, on a batch that it never promised to take.
            return size, f"`predict` raises {type(error).__name__} at another batch size"

    def _trace(
        self, make_batch: Callable[[], PyTree]
    ) -> tuple[TracedGraph, Callable, list[LeafRole]]:
        """Traces `predict`, and returns its graph, a way to rebuild its results, and the roles.

        The batch is made inside the trace, so that a doubled batch is never computed.
        """

        def run(leaves: list[Array]) -> tuple[list[PyTree], Likelihoods, list[PyTree]]:
            # An `eqx.nn.State` can be used only once, so each trace gets its own copy of any.
            predict, data = copy_containers((self._predict, make_batch()))
            params = self.parameters.with_leaves(leaves)
            likelihoods = _as_likelihoods(predict(params, data, self.key))
            weights = [likelihood.weights_of_outputs() for likelihood in likelihoods]
            return [likelihood.outputs() for likelihood in likelihoods], likelihoods, weights

        graph, rebuild = trace(run, self.shards.localise(self.leaves))
        outputs = jax.tree.leaves(rebuild(graph.outputs)[0])
        return graph, rebuild, find_roles(ParameterUsage(graph, outputs))

    def _evaluate(self, values: Sequence[GraphValue]) -> list[Array]:
        """Computes these values of the graph at the model's own leaves, and nothing else."""
        results, _ = replay(self._graph.subgraph(values), self.shards.localise(self.leaves), {})
        return [jnp.asarray(result) for result in results]

    def _run(
        self,
        leaves: Sequence[Array],
        uses: Sequence[ParameterUse] = (),
        zeros: Sequence[Array] = (),
        evaluate: NodeEvaluator = bind,
    ) -> tuple[list[PyTree], tuple[Likelihoods, list[Array]]]:
        """Replays the graph, and returns the outputs, then the likelihoods and the records."""
        taps = dict(zip(uses, zeros, strict=True))
        results, records = replay(self._graph, self.shards.localise(leaves), taps, evaluate)
        outputs, likelihoods, _ = self._rebuild([jnp.asarray(result) for result in results])
        return outputs, (likelihoods, [records[use] for use in uses])


class _TrainedParameters:
    """Takes the user's `params` apart into the arrays that K-FAC trains, and puts them back.

    `leaves` are the floating-point arrays of `params`, and `paths` say where each one is.

    `params` may have *gaps*, where Equinox has put `None` or optax a `MaskedNode`. If `all_params`
    is given, it fills the gaps for `predict`, and what fills them is not trained.
    """

    def __init__(self, params: PyTree, all_params: PyTree = None):
        self._params, self._all_params = params, all_params
        trained, self._static = eqx.partition(params, eqx.is_inexact_array)
        named, self._structure = jax.tree.flatten_with_path(trained)
        self.paths = [_path_name(path) for path, _ in named]
        self.leaves = [jnp.asarray(leaf) for _, leaf in named]
        if not self.leaves:
            raise ValueError(
                "`params` holds no floating-point array, so K-FAC has nothing to train. Python "
                "numbers and `jax.ShapeDtypeStruct`s count only through `lopt.to_optax`."
            )
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            if jnp.iscomplexobj(leaf):
                raise ValueError(
                    f"K-FAC trains real arrays, but `{path}` is {leaf.dtype}. Store its real and "
                    "imaginary parts as two leaves."
                )

    def with_leaves(self, leaves: Sequence[Array]) -> PyTree:
        """What `predict` is called on: a copy of `params` whose trained arrays are `leaves`."""
        params = eqx.combine(jax.tree.unflatten(self._structure, leaves), self._static)
        if self._all_params is None:
            return jax.tree.map(_hide_if_masked, params, is_leaf=_is_gap)
        # A Flax NNX module changes as it runs, so the caller's own must not be handed on.
        whole = copy_containers(self._all_params)
        return jax.tree.map(lambda x, y: y if _is_gap(x) else x, params, whole, is_leaf=_is_gap)

    @contextlib.contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        """Adds advice about the gaps to an error that `predict` raises.

        A gap is not an error in itself, because `predict` may fill it or never read it.
        """
        try:
            yield
        except Exception as error:
            leaves = jax.tree.leaves(self._params, _is_gap) if self._all_params is None else []
            if any(map(_is_masked, leaves)):
                name = type(error).__name__
                raise ValueError(f"`predict` raised {name}. {_MASK_HINT}") from error
            if "NoneType" in str(error) and any(leaf is None for leaf in leaves):
                error.add_note(
                    "K-FAC calls `predict` on the `params` that it is given, and these hold None. "
                    "Pass the whole model, as `params` or as `all_params`."
                )
            raise

    def flatten_gradient(self, grads: PyTree, dtype: jnp.dtype) -> list[Array]:
        """Checks the user's gradient, and returns one array of `dtype` for each of `leaves`."""
        if self._is_aligned(grads):
            grads = jax.tree.map_with_path(_trained_grad, self._params, grads, is_leaf=_is_none)
        arrays = jax.tree.leaves(eqx.filter(grads, eqx.is_inexact_array))
        if [x.shape for x in arrays] != [x.shape for x in self.leaves]:
            raise ValueError(
                "`grads` must have an array of the same shape for each floating-point array of "
                "`params`. To freeze some, or to keep running statistics out, leave them out of "
                "both, and pass the whole model as `all_params` or put them back in `predict`."
            )
        for path, array in zip(self.paths, arrays, strict=True):
            if jnp.iscomplexobj(array):
                raise ValueError(
                    f"`{path}` is real, but its gradient is {array.dtype}. Take the gradient of a "
                    "real loss."
                )
        return [jnp.asarray(x, dtype) for x in arrays]

    def unflatten_updates(self, updates: Sequence[Array], grads: PyTree) -> PyTree:
        """Shapes the updates as `grads` is, like optax: an integer with a gradient gets zero."""
        tree = jax.tree.unflatten(self._structure, updates)
        if not self._is_aligned(grads):
            return tree

        def fill(update: Any, param: Any, grad: Any) -> Any:
            if update is None and eqx.is_array(grad) and eqx.is_array_like(param):
                return jnp.zeros_like(param)
            return update

        return jax.tree.map(fill, tree, self._params, grads, is_leaf=_is_none)

    def _is_aligned(self, grads: PyTree) -> bool:
        """Whether `grads` is the same kind of tree as `params`. Those of Flax NNX are not."""
        return jax.tree.structure(grads, _is_none) == jax.tree.structure(self._params, _is_none)


class _HiddenLeaves(optax.MaskedNode):
    """Stands in for the leaves that optax has masked, and raises an error if it is looped over.

    optax's own placeholder is an empty tuple, so a loop over hidden layers would silently skip them
    all, and K-FAC would estimate the curvature of another model.
    """

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so there is nothing to loop over.")

    def __len__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so they cannot be counted.")


def _hide_if_masked(leaf: Any) -> Any:
    return _HiddenLeaves() if _is_masked(leaf) else leaf


def _trained_grad(path: Any, param: Any, grad: Any) -> Any:
    """The gradient of a trained array, or `None` for any other leaf."""
    if eqx.is_inexact_array(param):
        return jnp.asarray(grad) if isinstance(grad, float) else grad
    if isinstance(param, float) and grad is not None and (eqx.is_array(grad) or grad != param):
        raise ValueError(
            f"`{_path_name(path)}` has a gradient, but it is a Python float, which K-FAC takes "
            "for a setting. Make it an array before `init`, or go through `lopt.to_optax`."
        )
    return None


def _path_name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def _is_none(leaf: Any) -> bool:
    return leaf is None


def _is_masked(leaf: Any) -> bool:
    return isinstance(leaf, optax.MaskedNode)


def _is_gap(leaf: Any) -> bool:
    return leaf is None or _is_masked(leaf)


def _as_likelihoods(result: Any) -> Likelihoods:
    """Checks what `predict` returned, and makes a tuple of it."""
    items = tuple(result) if isinstance(result, tuple | list) else (result,)
    wrong = [type(item).__name__ for item in items if not isinstance(item, AbstractLikelihood)]
    if wrong or not items:
        got = "an array" if any(map(eqx.is_array, items)) else ", ".join(wrong) or "nothing"
        raise ValueError(
            f"`predict` must return a likelihood or a tuple of them, but it returned {got}. Wrap "
            "the model's outputs in `lopt.Categorical(logits, labels)`, `lopt.Bernoulli(logits, "
            "targets)` or `lopt.Normal(mean, targets)`, and do not call `.loss()` on it."
        )
    return items
