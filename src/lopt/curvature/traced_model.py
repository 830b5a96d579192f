"""`predict` on one batch, traced as a function of the trained arrays.

Takes the user's `params` apart into the arrays that K-FAC trains, and puts them back.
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

from lopt.curvature.jaxprs.graph import Graph, Value, trace
from lopt.curvature.jaxprs.products import NoBlockError
from lopt.curvature.jaxprs.replay import Evaluate, LeakyEvaluator, bind, replay, zero_for
from lopt.curvature.jaxprs.roles import Role, batch_axes, find_roles
from lopt.curvature.jaxprs.uses import Usage, Use
from lopt.curvature.likelihoods import AbstractLikelihood
from lopt.curvature.shards import Shards

_HIDDEN = (
    "`optax.masked` and `optax.multi_transform` hide from K-FAC the leaves that it does not train, "
    "but `predict` needs their values. Pass the whole tree as `all_params=params`, both to "
    "`lopt.to_optax` and to every `update`."
)


class Parameters:
    """`leaves` are the floating-point arrays of `params`, and `paths` say where each one is.

    `params` may have gaps, where Equinox has put `None` or optax a `MaskedNode`. `all_params`, if
    it is given, fills them for `predict`, and nothing in them is trained.
    """

    def __init__(self, params: PyTree, all_params: PyTree = None):
        self._params, self._all_params = params, all_params
        trained, self._static = eqx.partition(params, eqx.is_inexact_array)
        named, self._structure = jax.tree.flatten_with_path(trained)
        self.paths = [_name(path) for path, _ in named]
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
        """What `predict` is called on: a new copy of `params`, with other values."""
        params = eqx.combine(jax.tree.unflatten(self._structure, leaves), self._static)
        if self._all_params is None:
            return jax.tree.map(
                lambda x: _Hidden() if _is_masked(x) else x, params, is_leaf=_is_gap
            )
        # A Flax NNX module changes as it runs, so the caller's own must not be handed on.
        whole = jax.tree.map(lambda x: x, self._all_params)
        return jax.tree.map(lambda x, y: y if _is_gap(x) else x, params, whole, is_leaf=_is_gap)

    @contextlib.contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        """Names the gaps if `predict` fails. They are no error until then: it may fill them."""
        try:
            yield
        except Exception as error:
            leaves = jax.tree.leaves(self._params, _is_gap) if self._all_params is None else []
            if any(map(_is_masked, leaves)):
                raise ValueError(f"`predict` raised {type(error).__name__}. {_HIDDEN}") from error
            if "NoneType" in str(error) and any(leaf is None for leaf in leaves):
                error.add_note(
                    "K-FAC calls `predict` on the `params` that it is given, and these hold None. "
                    "Pass the whole model, as `params` or as `all_params`."
                )
            raise

    def flatten_gradient(self, grads: PyTree, dtype: jnp.dtype) -> list[Array]:
        """One array for each of `leaves`."""
        if self._is_aligned(grads):
            grads = jax.tree.map_with_path(_if_trained, self._params, grads, is_leaf=_is_none)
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


class _Hidden(optax.MaskedNode):
    """optax's placeholder is an empty tuple, so a loop over hidden layers would skip them all."""

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so there is nothing to loop over.")

    def __len__(self) -> NoReturn:
        raise TypeError("These layers are hidden, so they cannot be counted.")


def _if_trained(path: Any, param: Any, grad: Any) -> Any:
    if eqx.is_inexact_array(param):
        return jnp.asarray(grad) if isinstance(grad, float) else grad
    if isinstance(param, float) and grad is not None and (eqx.is_array(grad) or grad != param):
        raise ValueError(
            f"`{_name(path)}` has a gradient, but it is a Python float, which K-FAC takes for a "
            "setting. Make it an array before `init`, or go through `lopt.to_optax`."
        )
    return None


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def _is_none(x: Any) -> bool:
    return x is None


def _is_masked(x: Any) -> bool:
    return isinstance(x, optax.MaskedNode)


def _is_gap(x: Any) -> bool:
    return x is None or _is_masked(x)


Likelihoods = tuple[AbstractLikelihood, ...]


class TracedModel:
    """A model on one batch. It holds tracers, so it lives only as long as the call that made it.

    `leaves` are its floating-point arrays, and `paths` and `roles` follow their order. Its
    "outputs" are a list with the `outputs()` of each likelihood. `may_have_padding` is false if
    tracing shows that no weight is zero.
    """

    def __init__(
        self,
        params: PyTree,
        predict: Callable[..., Any],
        batch: PyTree,
        key: PRNGKeyArray,
        batch_size: int | None,
        shards: Shards,
        all_params: PyTree = None,
    ):
        self.parameters = Parameters(params, all_params)
        self.paths, self.leaves = self.parameters.paths, self.parameters.leaves
        self.dtype = jnp.dtype(f"float{8 * max(4, *(x.dtype.itemsize for x in self.leaves))}")
        self.shards = shards
        self._predict, self._batch, self.key, self.batch_size = predict, batch, key, batch_size
        with self.parameters.explaining_gaps():
            self._graph, self._rebuild, self.roles = self._trace(lambda: batch)
        outputs, _, weights = self._rebuild(self._graph.outputs)
        _check_outputs(jax.tree.leaves(outputs))
        self._weights = jax.tree.leaves(weights)
        self.may_have_padding = not all(map(self._graph.is_never_zero, self._weights))

    def size_of(self, outputs: PyTree) -> int:
        """The B by which the loss of the likelihood with these outputs is divided."""
        return self.batch_size or len(jax.tree.leaves(outputs)[0])

    def likelihoods(self, leaves: Sequence[Array]) -> Likelihoods:
        return self._run(leaves)[1][0]

    def weights(self) -> list[Array]:
        """The weights of the outputs, flattened as they are."""
        return self._evaluate(self._weights)

    def loss(self, likelihoods: Likelihoods) -> Float[Array, ""]:
        pairs = [(each, each.outputs()) for each in likelihoods]
        return jnp.stack(
            [each.losses(z).sum().astype(self.dtype) / self.size_of(z) for each, z in pairs]
        ).sum()

    def dtype_of(self, use: Use) -> jnp.dtype:
        """The working precision, made complex if this use's output is."""
        return jnp.dtype(f"complex{16 * self.dtype.itemsize}") if use.is_complex else self.dtype

    def gain(self, use: Use, dtype: jnp.dtype) -> Inexact[Array, ""] | int:
        """What the leaf has been multiplied by when it reaches this use."""
        if not use.gains:
            return 1
        values, powers = zip(*use.gains, strict=True)
        numbers = self._evaluate(values)
        return math.prod(x.astype(dtype) ** power for x, power in zip(numbers, powers, strict=True))

    def tap(self, uses: Sequence[Use]) -> tuple[list[PyTree], Likelihoods, list[Array], Callable]:
        """Returns the outputs, the likelihoods, each use's other operand, and a pullback.

        The pullback takes a cotangent on the outputs to those on the leaves and on the uses.
        """

        def run(leaves: list[Array], zeros: list[Array]) -> tuple[list[PyTree], Any]:
            return self._run(leaves, uses, zeros)

        primals = self.shards.localise(self.leaves), [zero_for(use) for use in uses]
        outputs, pullback, (likelihoods, records) = eqx.filter_vjp(run, *primals, has_aux=True)
        return outputs, likelihoods, records, pullback

    def leaky_vjp(
        self, leaves: Sequence[Array], uses: Sequence[Use]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        """Returns the flattened outputs, and a pullback to the uses through leaky activations."""

        def run(zeros: list[Array]) -> list[Array]:
            return jax.tree.leaves(self._run(leaves, uses, zeros, LeakyEvaluator())[0])

        outputs, pullback = jax.vjp(run, [zero_for(use) for use in uses])
        return outputs, lambda cotangents: pullback(cotangents)[0]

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
        size = self.batch_size or shapes[0][0]

        def double(x: Any) -> Any:
            if not eqx.is_array(x) or size not in x.shape[: None if self.batch_size else 1]:
                return x
            return jnp.concatenate([x, x], x.shape.index(size))

        try:
            return size, self._trace(lambda: jax.tree.unflatten(structure, map(double, leaves)))[2]
        except Exception as error:
            # It is the user's code, on a batch that it never promised to take.
            return size, f"`predict` raises {type(error).__name__} at another batch size"

    def _trace(self, batch: Callable[[], PyTree]) -> tuple[Graph, Callable, list[Role]]:
        def run(leaves: list[Array]) -> tuple[list[PyTree], Likelihoods, list[PyTree]]:
            # An `eqx.nn.State` can be used only once, so each trace gets its own copy of any.
            predict, data = jax.tree.map(lambda x: x, (self._predict, batch()))
            params = self.parameters.with_leaves(leaves)
            likelihoods = _as_likelihoods(predict(params, data, self.key))
            weights = [each.weights_of_outputs() for each in likelihoods]
            return [each.outputs() for each in likelihoods], likelihoods, weights

        graph, rebuild = trace(run, self.shards.localise(self.leaves))
        outputs = jax.tree.leaves(rebuild(graph.outputs)[0])
        return graph, rebuild, find_roles(Usage(graph, outputs))

    def _evaluate(self, values: Sequence[Value]) -> list[Array]:
        results, _ = replay(self._graph.only(values), self.shards.localise(self.leaves), {})
        return [jnp.asarray(result) for result in results]

    def _run(
        self,
        leaves: Sequence[Array],
        uses: Sequence[Use] = (),
        zeros: Sequence[Array] = (),
        evaluate: Evaluate = bind,
    ) -> tuple[list[PyTree], tuple[Likelihoods, list[Array]]]:
        taps = dict(zip(uses, zeros, strict=True))
        results, records = replay(self._graph, self.shards.localise(leaves), taps, evaluate)
        outputs, likelihoods, _ = self._rebuild([jnp.asarray(result) for result in results])
        return outputs, (likelihoods, [records[use] for use in uses])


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


def _check_outputs(outputs: list[Value]) -> None:
    if any(output.is_complex for output in outputs):
        raise ValueError(
            "A likelihood's `outputs()` must be real. Return a complex array's real and imaginary "
            "parts as two arrays."
        )
