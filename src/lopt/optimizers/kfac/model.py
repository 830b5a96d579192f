"""`predict` on one batch, traced as a function of the trained arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from lopt.likelihoods import AbstractLikelihood
from lopt.optimizers.kfac.devices import Shards
from lopt.optimizers.kfac.jaxprs.graph import Graph, trace
from lopt.optimizers.kfac.jaxprs.products import NoBlockError
from lopt.optimizers.kfac.jaxprs.replay import replay, zero_for
from lopt.optimizers.kfac.jaxprs.roles import Role, batch_axes, find_roles
from lopt.optimizers.kfac.jaxprs.uses import Usage, Use

Likelihoods = tuple[AbstractLikelihood, ...]


class Model:
    """A model on one batch. It holds tracers, so it lives only as long as the call that made it.

    `leaves` are its floating-point arrays, and `paths` and `roles` follow their order. Its
    "outputs" are a list with the `outputs()` of each likelihood.
    """

    def __init__(
        self,
        params: PyTree,
        predict: Callable[..., Any],
        batch: PyTree,
        key: PRNGKeyArray,
        batch_size: int | None,
        shards: Shards,
    ):
        trained, self._static = eqx.partition(params, eqx.is_inexact_array)
        named, self.structure = jax.tree.flatten_with_path(trained)
        self.paths = [jax.tree_util.keystr(path).removeprefix(".") for path, _ in named]
        self.leaves = [jnp.asarray(leaf) for _, leaf in named]
        _check_leaves(self.paths, self.leaves)
        self.dtype = jnp.dtype(f"float{8 * max(4, *(x.dtype.itemsize for x in self.leaves))}")
        self.shards = shards
        self._predict, self._batch, self.key, self._batch_size = predict, batch, key, batch_size
        try:
            self._graph, self._rebuild, self.roles = self._trace(lambda: batch)
        except TypeError as error:
            if "NoneType" in str(error) and _has_gaps(params):
                error.add_note(
                    "K-FAC calls `predict` on the `params` that it is given, and these hold None. "
                    "Pass the whole model, not `eqx.filter(model, ...)`."
                )
            raise

    def with_leaves(self, leaves: Sequence[Array]) -> PyTree:
        """The user's `params`, with other values."""
        return eqx.combine(jax.tree.unflatten(self.structure, leaves), self._static)

    def flatten_gradient(self, grads: PyTree) -> list[Array]:
        """One array for each of `leaves`, in the working precision."""
        arrays = jax.tree.leaves(eqx.filter(grads, eqx.is_inexact_array))
        if [x.shape for x in arrays] != [x.shape for x in self.leaves]:
            raise ValueError(
                "`grads` must have an array of the same shape for each floating-point array of "
                "`params`. To freeze some, leave them out of both, and put them back in `predict`."
            )
        return [jnp.asarray(x, self.dtype) for x in arrays]

    def size_of(self, outputs: PyTree) -> int:
        """The B by which the loss of the likelihood with these outputs is divided."""
        return self._batch_size or len(jax.tree.leaves(outputs)[0])

    def likelihoods(self, leaves: Sequence[Array]) -> Likelihoods:
        return self._run(leaves)[1][0]

    def loss(self, likelihoods: Likelihoods) -> Float[Array, ""]:
        pairs = [(each, each.outputs()) for each in likelihoods]
        return jnp.stack(
            [each.losses(z).sum().astype(self.dtype) / self.size_of(z) for each, z in pairs]
        ).sum()

    def gain(self, use: Use) -> Float[Array, ""] | int:
        """What the leaf has been multiplied by when it reaches this use."""
        if not use.gains:
            return 1
        values, powers = zip(*use.gains, strict=True)
        numbers, _ = replay(self._graph.only(values), self.shards.localise(self.leaves), {})
        return math.prod(
            jnp.asarray(x).astype(self.dtype) ** power
            for x, power in zip(numbers, powers, strict=True)
        )

    def tap(self, uses: Sequence[Use]) -> tuple[list[PyTree], Likelihoods, list[Array], Callable]:
        """Returns the outputs, the likelihoods, each use's other operand, and a pullback.

        The pullback takes a cotangent on the outputs to those on the leaves and on the uses.
        """

        def run(leaves: list[Array], zeros: list[Array]) -> tuple[list[PyTree], Any]:
            return self._run(leaves, uses, zeros)

        primals = self.shards.localise(self.leaves), [zero_for(use) for use in uses]
        outputs, pullback, (likelihoods, records) = eqx.filter_vjp(run, *primals, has_aux=True)
        return outputs, likelihoods, records, pullback

    def linearize(self) -> tuple[list[PyTree], Likelihoods, Callable]:
        """Returns the outputs, the likelihoods, and the Jacobian as a function of a tangent."""
        if self._graph.holds("custom_vjp_call"):
            # Forward mode is not defined for those, so transpose the reverse mode.
            outputs, likelihoods, _, pullback = self.tap([])
            _, transposed = jax.vjp(lambda cotangent: pullback(cotangent)[0], outputs)
            return (
                outputs,
                likelihoods,
                lambda tangent: transposed(self.shards.localise(tangent))[0],
            )

        def jacobian(tangent: list[Array]) -> list[PyTree]:
            return jax.jvp(lambda leaves: self._run(leaves)[0], [self.leaves], [tangent])[1]

        outputs, (likelihoods, _) = self._run(self.leaves)
        return outputs, likelihoods, jacobian

    def batch_axes(self, leaf: int) -> list[int]:
        """The batch's place among the rows of each of a leaf's sites. Raises `NoBlockError`."""
        size, doubled = self._doubled
        if isinstance(doubled, str):
            raise NoBlockError(doubled)
        return batch_axes(self.roles[leaf], doubled[leaf], size)

    @functools.cached_property
    def _doubled(self) -> tuple[int, list[Role] | str]:
        """The batch's size, and the roles at twice that size or the reason that there are none."""
        leaves, structure = jax.tree.flatten(self._batch, lambda x: isinstance(x, eqx.nn.State))
        shapes = [x.shape for x in leaves if eqx.is_array(x) and x.ndim]
        if not shapes:
            return 0, "`batch` holds no array in which to look for the batch axis"
        size = self._batch_size or shapes[0][0]

        def double(x: Any) -> Any:
            if not eqx.is_array(x) or size not in x.shape[: None if self._batch_size else 1]:
                return x
            return jnp.concatenate([x, x], x.shape.index(size))

        try:
            return size, self._trace(lambda: jax.tree.unflatten(structure, map(double, leaves)))[2]
        except Exception as error:
            # It is the user's code, on a batch that it never promised to take.
            return size, f"`predict` raises {type(error).__name__} at another batch size"

    def _trace(self, batch: Callable[[], PyTree]) -> tuple[Graph, Callable, list[Role]]:
        def run(leaves: list[Array]) -> tuple[list[PyTree], Likelihoods]:
            # An `eqx.nn.State` can be used only once, so each trace gets its own copy of any.
            predict, data = jax.tree.map(lambda x: x, (self._predict, batch()))
            likelihoods = _as_likelihoods(predict(self.with_leaves(leaves), data, self.key))
            return [likelihood.outputs() for likelihood in likelihoods], likelihoods

        graph, rebuild = trace(run, self.shards.localise(self.leaves))
        outputs = jax.tree.leaves(rebuild(graph.outputs)[0])
        return graph, rebuild, find_roles(Usage(graph, outputs))

    def _run(
        self, leaves: Sequence[Array], uses: Sequence[Use] = (), zeros: Sequence[Array] = ()
    ) -> tuple[list[PyTree], tuple[Likelihoods, list[Array]]]:
        taps = dict(zip(uses, zeros, strict=True))
        results, records = replay(self._graph, self.shards.localise(leaves), taps)
        outputs, likelihoods = self._rebuild([jnp.asarray(result) for result in results])
        return outputs, (likelihoods, [records[use] for use in uses])


def _has_gaps(params: PyTree) -> bool:
    return any(leaf is None for leaf in jax.tree.leaves(params, lambda x: x is None))


def _as_likelihoods(result: Any) -> Likelihoods:
    likelihoods = tuple(result) if isinstance(result, tuple | list) else (result,)
    wrong = [
        type(each).__name__ for each in likelihoods if not isinstance(each, AbstractLikelihood)
    ]
    if wrong or not likelihoods:
        got = "an array" if any(map(eqx.is_array, likelihoods)) else ", ".join(wrong) or "nothing"
        raise ValueError(
            f"`predict` must return a likelihood or a tuple of them, but it returned {got}. Wrap "
            "the model's outputs in `lopt.Categorical(logits, labels)`, `lopt.Bernoulli(logits, "
            "targets)` or `lopt.Normal(mean, targets)`, and do not call `.loss()` on it."
        )
    return likelihoods


def _check_leaves(paths: list[str], leaves: list[Array]) -> None:
    if not leaves:
        raise ValueError("`params` holds no floating-point array, so K-FAC has nothing to train.")
    for path, leaf in zip(paths, leaves, strict=True):
        if jnp.iscomplexobj(leaf):
            raise ValueError(
                f"K-FAC trains real arrays, but `{path}` is {leaf.dtype}. Store its real and "
                "imaginary parts as two leaves."
            )
