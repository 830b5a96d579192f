"""Traces the user's `predict` on one batch, as a function of the arrays that K-FAC trains.

`TracedModel` traces `predict` into a graph, finds each parameter's role in it, and replays that
graph for all that K-FAC needs: the layers' inputs and cotangents, the Jacobian, and the loss at
other parameters. The rest of K-FAC sees the model only through it, and sees the parameters only as
a flat list of arrays. `TrainedParameters` converts between that list and the user's pytrees.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray, PyTree

from lopt._internal.trees import copy_containers
from lopt.kfac.curvature.parameters import TrainedParameters
from lopt.kfac.finder.batch_axis import BatchedSite, find_batch
from lopt.kfac.finder.flow import DataFlow
from lopt.kfac.finder.graph import GraphNode, GraphValue, TracedGraph, trace
from lopt.kfac.finder.parameter_roles import Role, find_roles
from lopt.kfac.finder.parts import Part
from lopt.kfac.finder.products import NoBlockError
from lopt.kfac.finder.replay import (
    LeakyEvaluator,
    NodeEvaluator,
    in_full_precision,
    replay,
    tap_zero,
)
from lopt.kfac.finder.uses import ParameterUsage, ParameterUse
from lopt.kfac.shards import BatchShards
from lopt.likelihoods import AbstractLikelihood

Likelihoods = tuple[AbstractLikelihood, ...]


class TappedPass(NamedTuple):
    """One forward pass of a model, with taps on some of its parameters' uses.

    `records` holds each use's other operand, or `None` for a shift. `pullback` takes a cotangent on
    the `outputs`, and returns two lists: the cotangents on the leaves, and those on the uses'
    results. It may be called any number of times.
    """

    outputs: list[PyTree]
    likelihoods: Likelihoods
    records: list[Array | None]
    pullback: Callable


class TracedModel:
    """A model on one batch. It holds tracers, so it must not outlive the call that made it.

    `leaves` are the model's floating-point arrays, and `paths` follow their order. `roles` and
    `divisions` are as `find_roles` gives them, and `dtype` is the precision that K-FAC works in.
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
        self.parameters = TrainedParameters(params, all_params)
        self.paths, self.leaves = self.parameters.paths, self.parameters.leaves
        self.dtype = self.parameters.dtype
        self.shards = shards
        self._predict = predict
        self.batch = batch
        self.key = key
        self.batch_size = batch_size
        with self.parameters.explaining_gaps():
            self._graph, self._rebuild, usage = self._trace(lambda: batch)
        self._flow = usage.flow
        self.roles, self.divisions = find_roles(usage)
        # `find_batch` makes new uses, which are compared by identity, so its results must be kept.
        self._batched_sites: dict[Part, list[BatchedSite]] = {}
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
        _, (likelihoods, _) = self._run(leaves)
        return likelihoods

    def weights(self) -> list[Array]:
        """The weight of every output in the loss, with one array for each leaf of the outputs."""
        return self._evaluate(self._weights)

    def loss(
        self, likelihoods: Likelihoods, outputs: list[PyTree] | None = None
    ) -> Float[Array, ""]:
        """The sum of the likelihoods' mean losses on this shard, at their own or other outputs."""

        def mean_loss(likelihood: AbstractLikelihood, z: PyTree) -> Array:
            return likelihood.losses(z).sum().astype(self.dtype) / self.batch_size_of(z)

        outputs = outputs or [likelihood.outputs() for likelihood in likelihoods]
        return jnp.stack(list(map(mean_loss, likelihoods, outputs))).sum()

    def rounding_of_products(self, likelihoods: Likelihoods) -> Float[Array, ""]:
        """How much of the loss may be error from the rounding of matrix products.

        Accelerators round a product's operands by default. On a CPU the result is zero.
        `likelihoods` must be those at the model's own leaves.
        """
        _, (exact, _) = self._run(self.leaves, evaluate=in_full_precision)

        def error(rounded: AbstractLikelihood, exact: AbstractLikelihood) -> Array:
            z = rounded.outputs()
            errors = jnp.abs(rounded.losses(z) - exact.losses(exact.outputs()))
            return errors.sum().astype(self.dtype) / self.batch_size_of(z)

        return jnp.stack(list(map(error, likelihoods, exact))).sum()

    def last_leaves(self, size: int | float) -> list[int]:
        """The indices of the leaves that are read last, with at least `size` numbers in all.

        Their gradient costs least, since it goes back through the fewest operations.
        """
        index_of = {value: index for index, value in enumerate(self._graph.inputs)}
        read = (x for node in self._graph.nodes for x in node.inputs if x in self._flow.live)
        order = list(dict.fromkeys(index_of[value] for value in read if value in index_of))
        chosen: list[int] = []
        while order and sum(self.leaves[index].size for index in chosen) < size:
            chosen.append(order.pop())
        return chosen

    def reaches_outputs(self, index: int) -> bool:
        """Whether the outputs have a derivative in the leaf at `index`."""
        return self._graph.inputs[index] in self._flow.live

    def has_primitive(self, name: str) -> bool:
        """Whether the model has an operation of this name."""
        return self._graph.has_primitive(name)

    def is_random(self) -> bool:
        """Whether the outputs depend on random numbers, as they do under dropout."""
        outputs, _, _ = self._rebuild(self._graph.outputs)
        return self._graph.subgraph(jax.tree.leaves(outputs)).has_primitive("random_bits")

    def dtype_of(self, use: ParameterUse) -> jnp.dtype:
        """The working precision, made complex if this use's output is."""
        return jnp.dtype(f"complex{16 * self.dtype.itemsize}") if use.is_complex else self.dtype

    def multiplier(self, use: ParameterUse, dtype: jnp.dtype) -> Inexact[Array, ""] | int:
        """What the leaf has been multiplied by when it reaches this use."""
        if not use.multipliers:
            return 1
        values, powers = zip(*use.multipliers, strict=True)
        numbers = self._evaluate(values)
        return math.prod(x.astype(dtype) ** power for x, power in zip(numbers, powers, strict=True))

    def tap(self, uses: Sequence[ParameterUse]) -> TappedPass:
        """Runs the model forwards, so that backward passes can read the cotangent of each use."""

        def run(leaves: list[Array], zeros: list[Array]) -> tuple[list[PyTree], Any]:
            return self._run(leaves, uses, zeros)

        primals = self.shards.localise(self.leaves), [tap_zero(use) for use in uses]
        outputs, pullback, (likelihoods, records) = eqx.filter_vjp(run, *primals, has_aux=True)
        return TappedPass(outputs, likelihoods, records, pullback)

    def leaky_vjp(
        self, leaves: Sequence[Array], uses: Sequence[ParameterUse]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        """Returns the flattened outputs, and a pullback to the uses through leaky activations."""

        def run(zeros: list[Array]) -> list[Array]:
            outputs, _ = self._run(leaves, uses, zeros, LeakyEvaluator())
            return jax.tree.leaves(outputs)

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
            _, product = jax.jvp(lambda leaves: self._run(leaves)[0], [self.leaves], [tangent])
            return product

        outputs, (likelihoods, _) = self._run(self.leaves)
        return outputs, likelihoods, jacobian

    def find_batch(self, part: Part) -> list[BatchedSite]:
        """Finds the batch at each of a parameter's sites, or raises `NoBlockError`."""
        if part in self._batched_sites:
            return self._batched_sites[part]
        size, doubled = self._at_double_batch
        if isinstance(doubled, str):
            raise NoBlockError(doubled)
        flow, roles = doubled
        doubled_sites = roles[part].sites if part in roles else []
        found = find_batch(self.roles[part].sites, doubled_sites, (self._flow, flow), size)
        return self._batched_sites.setdefault(part, found)

    @functools.cached_property
    def _at_double_batch(self) -> tuple[int, tuple[DataFlow, dict[Part, Role]] | str]:
        """The batch's size, and the trace at twice that size or the reason that there is none.

        The batch is usually the first axis of its arrays, so that axis is doubled first. If the
        outputs' first axis does not grow with it, it was something else, such as time or a graph's
        nodes. The length of the outputs is then taken as the batch's size, and each array is
        doubled along its first axis of that length. A given `batch_size` is used in the same way.
        """
        leaves, structure = jax.tree.flatten(self.batch, lambda x: isinstance(x, eqx.nn.State))
        shapes = [x.shape for x in leaves if eqx.is_array(x) and x.ndim]
        if not shapes:
            return 0, "`batch` holds no array in which to look for the batch axis"
        lengths = [weight.shape[0] for weight in self._weights]
        # Each guess is a size, and the number of leading axes to look in, or `None` for all.
        guesses: list[tuple[int, int | None]] = [(shapes[0][0], 1), (lengths[0], None)]
        if self.batch_size:
            guesses = [(self.batch_size, None)]
        for size, num_axes in guesses:

            def double(leaf: Any, size: int = size, num_axes: int | None = num_axes) -> Any:
                if not eqx.is_array(leaf) or size not in leaf.shape[:num_axes]:
                    return leaf
                return jnp.concatenate([leaf, leaf], leaf.shape.index(size))

            try:
                graph, rebuild, usage = self._trace(
                    lambda: structure.unflatten(map(double, leaves))
                )
            except Exception as error:
                # The user's code need not accept another batch size, and may raise anything.
                return size, f"`predict` raises {type(error).__name__} at another batch size"
            _, _, weights = rebuild(graph.outputs)
            doubled_lengths = [weight.shape[0] for weight in jax.tree.leaves(weights)]
            if self.batch_size or doubled_lengths != lengths:
                roles, _ = find_roles(usage)
                return size, (usage.flow, roles)
        return 0, "it is combined with something that has no batch axis"

    def _trace(
        self, make_batch: Callable[[], PyTree]
    ) -> tuple[TracedGraph, Callable, ParameterUsage]:
        """Traces `predict`, and returns its graph, a way to rebuild its results, and the uses.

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
        outputs, _, _ = rebuild(graph.outputs)
        flow = DataFlow(graph, jax.tree.leaves(outputs))
        return graph, rebuild, ParameterUsage(flow, dict.fromkeys(graph.inputs, ()))

    def _evaluate(self, values: Sequence[GraphValue]) -> list[Array]:
        """Computes these values of the graph at the model's own leaves, and nothing else."""
        results, _ = replay(self._graph.subgraph(values), self.shards.localise(self.leaves), {})
        return [jnp.asarray(result) for result in results]

    def _run(
        self,
        leaves: Sequence[Array],
        uses: Sequence[ParameterUse] = (),
        zeros: Sequence[Array] = (),
        evaluate: NodeEvaluator = GraphNode.bind,
    ) -> tuple[list[PyTree], tuple[Likelihoods, list[Array | None]]]:
        """Replays the graph, and returns the outputs, then the likelihoods and the records."""
        taps = dict(zip(uses, zeros, strict=True))
        results, records = replay(self._graph, self.shards.localise(leaves), taps, evaluate)
        outputs, likelihoods, _ = self._rebuild([jnp.asarray(result) for result in results])
        return outputs, (likelihoods, [records[use] for use in uses])


def _as_likelihoods(result: Any) -> Likelihoods:
    """Checks what `predict` returned, and makes a tuple of it."""
    items = tuple(result) if isinstance(result, tuple | list) else (result,)
    wrong = [type(item).__name__ for item in items if not isinstance(item, AbstractLikelihood)]
    if wrong or not items:
        got = ", ".join(wrong) or "nothing"
        if any(map(eqx.is_array, items)):
            got = "an array"
        raise ValueError(
            f"`predict` must return a likelihood or a tuple of them, but it returned {got}. Wrap "
            "the model's outputs in `lopt.Categorical(logits, labels)`, `lopt.Bernoulli(logits, "
            "targets)` or `lopt.Normal(mean, targets)`, and do not call `.loss()` on it."
        )
    return items
