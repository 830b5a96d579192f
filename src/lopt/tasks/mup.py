"""The maximal update parametrisation (μP), in which one step size suits a network of any width.

Three things are scaled with a layer's fan-in and fan-out, relative to a width of 32: its first
weights, its multiplier and its gradient. `MuP`'s docstring has the table.

The optimizer holds each weight divided by its multiplier, and is handed the gradient in the weight
itself, scaled so that it does not shrink with the width. Any optimizer that treats the entries
alike then moves every layer's activations by the same amount at every width. This is the
abcd-parametrisation of Yang and Littwin 2023, "Tensor Programs IVb".

Which weight is which is read from the traced computation, with the parts of K-FAC that find layers.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_count
from lopt._internal.models import expose_arrays, map_parameters
from lopt._internal.paths import match_paths
from lopt._internal.trees import leaf_paths
from lopt.kfac.finder.flow import DataFlow
from lopt.kfac.finder.graph import trace
from lopt.kfac.finder.parameter_roles import ELEMENTWISE_KINDS, Role, find_roles
from lopt.kfac.finder.reachability import all_nodes, find_edges, reachable
from lopt.kfac.finder.uses import ParameterUsage
from lopt.tasks.families import AbstractWrapper
from lopt.tasks.task import AbstractTask, AbstractTaskFamily

_BASE_WIDTH, _BASE_HEAD_SIZE = 32, 16


class _Scaling(NamedTuple):
    """How one parameter is scaled: its row of the table above.

    - `first_rms`: The RMS of the initial weight, multiplier included. `None` keeps the task's own
        initial values.
    - `multiplier`: The weight is this times what the optimizer holds.
    - `gradient`: The optimizer is handed this times the gradient with respect to the weight.
    - `gain`: A further factor, applied last, as a constant in the model's own code would be.
    """

    first_rms: float | None = None
    multiplier: float = 1.0
    gradient: float = 1.0
    gain: float = 1.0


@final
class MuP(AbstractWrapper):
    """A task in the maximal update parametrisation, so that what suits it narrow suits it wide.

    Activations, and the changes that a step makes to them, keep their size as the model widens. So
    a rate that was tuned, or an optimizer that was meta-trained, carries over to any width. That
    holds for SGD, for Adam and for learned optimizers that work entry by entry. See Yang et al.
    2022, "Tensor Programs V", and Thérien et al. 2024, "μLO".

    The weights start at μP's scale, whatever the task's own is. The gradient of `loss` is scaled
    layer by layer, so K-FAC and line searches, which need the true one, do not apply.

    ```python
    task = lopt.tasks.MuP(lopt.tasks.ImageMLP(lopt.datasets.load("digits"), hidden=(256, 256)))
    model = task.unwrap(task.init(jr.key(0)))  # As the wrapped task's own code takes it.
    ```

    It traces the model to find which weights come first and last, and refuses a parameter that it
    cannot read. The optimizer holds each weight divided by its multiplier. With a fan-in of n and a
    fan-out of m:

    | Weight of | First RMS | Multiplier | Gradient, times |
    |---|---|---|---|
    | an embedding | 1 | 1 | m / 32 |
    | the first layer | 1 / √n | 1 | m / 32 |
    | a hidden layer | 1 / √n | 32 / n | m / 32 |
    | the last layer | √32 / n | 32 / n | 1 |

    Muon and SOAP scale with width in their own way, so give them the plain task. Backpropagation
    through training stays exact.

    **Arguments:**

    - `task`: A task whose model has dense layers, convolutions, embeddings, norms and attention.
    - `queries`: For attention that is not Equinox's or Flax's own, the size of a head, by a pattern
        of the paths of the layers that make its queries, as in `{"*.to_query": 64}`. μP divides the
        logits by that size, where a model divides by its root. `{}` says that there are none.
    """

    task: AbstractTask
    scalings: tuple[_Scaling, ...] = eqx.field(static=True)

    def __init__(self, task: AbstractTaskFamily, *, queries: Mapping[str, int] | None = None):
        if not isinstance(task, AbstractTask):
            raise ValueError(
                f"`task` must be one task, got a {type(task).__name__}. Put a family outside: "
                "`SampledInitScale(MuP(task))`."
            )
        # The scalings are Python numbers, so they are collected as a side effect of tracing.
        found = []
        eqx.filter_eval_shape(lambda task: found.extend(_read_scalings(task, queries)), task)
        self.task, self.scalings = task, tuple(found)

    def init(self, key: PRNGKeyArray) -> PyTree:
        def rescale(leaf: Array, scaling: _Scaling) -> Array:
            if scaling.first_rms is None:
                return leaf
            rms = jnp.sqrt(jnp.mean(jnp.square(jnp.abs(leaf)))).astype(leaf.dtype)
            return leaf * (scaling.first_rms / scaling.multiplier) / jnp.where(rms == 0, 1, rms)

        return self._map_with_scalings(rescale, expose_arrays(self.task.init(key)))

    def unwrap(self, model: PyTree) -> PyTree:
        """Applies the multipliers.

        **Arguments:**

        - `model`: What `init` returned, as it has been trained so far.

        **Returns:**

        An ordinary model of the wrapped task, which computes the same function.
        """
        return self._map_with_scalings(
            lambda leaf, scaling: leaf * (scaling.multiplier * scaling.gain), model
        )

    def loss(self, model: PyTree, batch: PyTree, key: PRNGKeyArray) -> Float[Array, ""]:
        return self.task.loss(self._for_training(model), batch, key)

    def forward(
        self,
        model: PyTree,
        state: PyTree,
        batch: PyTree,
        key: PRNGKeyArray,
        *,
        step: Int[Array, ""],
        inference: bool,
    ) -> tuple[Float[Array, ""], PyTree, dict[str, Shaped[Array, ""]]]:
        # Only meta-training differentiates a score, and it needs the true derivative.
        model = self.unwrap(model) if inference else self._for_training(model)
        return self.task.forward(model, state, batch, key, step=step, inference=inference)

    def has_predict(self) -> bool:
        return False

    def _for_training(self, model: PyTree) -> PyTree:
        """The same values as `unwrap` gives, but with each gradient scaled as in the table."""

        def scale(leaf: Array, scaling: _Scaling) -> Array:
            return _scale_separately(scaling.multiplier, scaling.gradient, leaf) * scaling.gain

        return self._map_with_scalings(scale, model)

    def _map_with_scalings(
        self, function: Callable[[Array, _Scaling], Array], model: PyTree
    ) -> PyTree:
        scalings = iter(self.scalings)
        return map_parameters(lambda leaf: function(leaf, next(scalings)), model)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _scale_separately(value_factor: float, derivative_factor: float, x: Array) -> Array:
    """Multiplies `x` by one factor, and its derivative by another."""
    return value_factor * x


@_scale_separately.defjvp
def _scale_separately_jvp(
    value_factor: float, derivative_factor: float, primals: Any, tangents: Any
) -> Any:
    # This does not call `_scale_separately`, so backpropagation through a training step is exact.
    return value_factor * primals[0], derivative_factor * tangents[0]


def _read_scalings(task: AbstractTask, queries: Mapping[str, int] | None) -> list[_Scaling]:
    """The scaling of each parameter, in the order of `map_parameters`. Call it while tracing."""
    model = expose_arrays(task.init(jr.key(0)))
    leaves = []
    map_parameters(leaves.append, model)
    paths_by_id = dict(zip(map(id, jax.tree.leaves(model)), leaf_paths(model), strict=True))
    paths = [paths_by_id[id(leaf)] for leaf in leaves]
    network = _TracedNetwork(task, model, leaves, paths)

    head_sizes = _find_queries(model, dict(zip(paths, leaves, strict=True)), queries or {})
    if queries is None and not head_sizes and network.multiplies_activations():
        raise ValueError(
            "MuP cannot read this model's attention. Name the layers that make its queries, with "
            'the size of a head, as in `queries={"*.to_query": 64}`, or pass `queries={}` if it '
            f"has none. The parameters are: {', '.join(paths)}."
        )
    gains = {path: math.sqrt(_BASE_HEAD_SIZE / size) for path, size in head_sizes.items()}
    gains |= network.gains_for_tied_outputs()
    return [network.scaling(path)._replace(gain=gains.get(path, 1.0)) for path in paths]


def _find_queries(
    model: PyTree, parameters: Mapping[str, Array], queries: Mapping[str, int]
) -> dict[str, int]:
    """The size of a head, for each parameter that makes queries."""

    def is_attention(node: Any) -> bool:
        return isinstance(node, eqx.nn.MultiheadAttention)

    nodes = zip(leaf_paths(model, is_attention), jax.tree.leaves(model, is_attention), strict=True)
    sizes = {f"{path}.query_proj": x.qk_size for path, x in nodes if is_attention(x)}
    for path, leaf in parameters.items():
        # Flax's kernel for the queries has the heads and their size as its last two axes. Its path
        # is made of keys in a dictionary of parameters, and of attributes in an NNX module.
        for name, kernel in [("['query']", "['kernel']"), (".query", ".kernel")]:
            if name + kernel in f".{path}" and leaf.ndim >= 3:
                layer_path, _, _ = f".{path}".rpartition(kernel)
                sizes[layer_path] = leaf.shape[-1]
    for size in queries.values():
        check_count("queries", size)
    sizes |= queries
    listing = f"The parameters are: {', '.join(parameters)}."
    patterns = match_paths(
        list(parameters), sizes, lambda x: f"`queries` names {x!r}, which is no layer. {listing}"
    )
    return {path: sizes[x] for path, x in zip(parameters, patterns, strict=True) if x is not None}


class _TracedNetwork:
    """What each parameter of a task's model does, and which of its weights come first and last.

    A weight here is that of a dense layer, a convolution or an embedding, and not a gain or a bias.
    A layer is first if its input depends on no weight's output, and last if no weight's input
    depends on its output.
    """

    def __init__(self, task: AbstractTask, model: PyTree, leaves: list[Array], paths: list[str]):
        graph = trace(partial(_apply, task, model), leaves)[0]
        usage = ParameterUsage(DataFlow(graph, graph.outputs), dict.fromkeys(graph.inputs, ()))
        by_part = find_roles(usage)[0]
        self._roles = {x: by_part[leaf] for x, leaf in zip(paths, usage.leaves, strict=True)}
        for path, role in self._roles.items():
            if role.kind == "other":
                raise ValueError(
                    f"MuP cannot read the parameter {path or 'of this task'}: {role.reason}. It "
                    "reads the weights of dense layers, convolutions and embeddings, and gains and "
                    "biases."
                )
        self._weights = {
            path: role for path, role in self._roles.items() if role.kind not in ELEMENTWISE_KINDS
        }
        self._nodes = list(all_nodes(graph))
        self._forward_edges, self._backward_edges = find_edges(self._nodes)
        uses = [site.use for role in self._weights.values() for site in role.sites]
        self._weight_outputs = {use.node.outputs[0] for use in uses}
        self._after_a_weight = reachable(self._weight_outputs, self._forward_edges)
        weight_inputs = [use.other for use in uses]
        self._before_a_weight = reachable(weight_inputs, self._backward_edges)
        widths = [_fans(role)[1] for role in self._weights.values() if not self._is_last(role)]
        if not widths:
            raise ValueError(
                f"The model of {type(task).__name__} has no hidden layer, so MuP has no width to "
                "scale. Use the task as it is."
            )
        self._width = statistics.median_high(widths)

    def scaling(self, path: str) -> _Scaling:
        """The parameter's row of the table above. A gain or a bias has only its gradient scaled."""
        role = self._roles[path]
        if path not in self._weights:
            return _Scaling(gradient=1.0 if self._is_last(role) else self._width / _BASE_WIDTH)
        fan_in, fan_out = _fans(role)
        gradient = 1.0 if self._is_last(role) else fan_out / _BASE_WIDTH
        if role.kind == "embedding":
            return _Scaling(1.0, 1.0, gradient)
        if self._is_first(role):
            return _Scaling(1 / math.sqrt(fan_in), 1.0, gradient)
        rms = math.sqrt(_BASE_WIDTH) / fan_in if self._is_last(role) else 1 / math.sqrt(fan_in)
        return _Scaling(rms, _BASE_WIDTH / fan_in, gradient)

    def multiplies_activations(self) -> bool:
        """Whether two activations meet in a matrix product, as queries and keys do."""
        return any(
            node.body is None
            and "dot_general" in node.primitives()
            and sum(value in self._after_a_weight for value in node.inputs) > 1
            for node in self._nodes
        )

    def gains_for_tied_outputs(self) -> dict[str, float]:
        """The gains, by path, that give a tied output layer the scale of μP's last layer.

        An embedding that is also the last layer must keep an embedding's scale. So the factor goes
        on the gain and the bias of the norm that comes just before that layer.
        """
        elementwise = {
            site.use.node.outputs[0]: (path, role.kind)
            for path, role in self._roles.items()
            if path not in self._weights
            for site in role.sites
        }
        norm_outputs = {value for value, (_, kind) in elementwise.items() if kind == "scale"}
        gains = {}
        for path, role in self._weights.items():
            if not role.is_tied:
                continue
            inputs = [site.use.other for site in role.sites if site.use.kind == "dense"]
            sources = reachable(inputs, self._backward_edges, stop_at=norm_outputs)
            if not sources.isdisjoint(self._weight_outputs):
                raise ValueError(
                    f"MuP cannot read {path}, an embedding that is also the last layer, unless a "
                    "norm with a gain comes just before that. Add one, or untie the two."
                )
            _, width = _fans(role)
            gain = math.sqrt(_BASE_WIDTH) / width
            gains |= {elementwise[value][0]: gain for value in sources & elementwise.keys()}
        return gains

    def _is_first(self, role: Role) -> bool:
        return all(site.use.other not in self._after_a_weight for site in role.sites)

    def _is_last(self, role: Role) -> bool:
        return all(site.use.node.outputs[0] not in self._before_a_weight for site in role.sites)


def _apply(task: AbstractTask, model: PyTree, leaves: list[Array]) -> PyTree:
    """Runs `model` on one batch, with `leaves` as its parameters.

    Returns the task's prediction, or its loss if it has no `predict`.
    """
    remaining = iter(leaves)
    key = jr.key(0)
    copy = jax.tree.map(lambda leaf: leaf, model)
    model = map_parameters(lambda _: next(remaining), copy)
    batch, state = task.batch(key, "train"), task.init_state(model)
    if task.has_predict():
        return task.predict_with_state(model, state, batch, key)
    step = jnp.zeros((), jnp.int32)
    return task.forward(model, state, batch, key, step=step, inference=False)[0]


def _fans(role: Role) -> tuple[int, int]:
    """A weight's fan-in and fan-out, where it is first used."""
    _, fan_out, fan_in = role.sites[0].weight.shape
    return fan_in, fan_out
