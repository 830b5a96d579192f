"""The maximal update parametrisation (μP), in which one step size suits a network of any width.

Three things are scaled with a layer's fan-in n and fan-out m, relative to a width of 32:

| Weight of | First RMS | Multiplier | Gradient, times |
|---|---|---|---|
| an embedding | 1 | 1 | m / 32 |
| the first layer | 1 / √n | 1 | m / 32 |
| a hidden layer | 1 / √n | 32 / n | m / 32 |
| the last layer | √32 / n | 32 / n | 1 |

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
    """How one parameter is scaled. A `first_rms` of `None` leaves the task's own first values.

    `gain` multiplies it after all else, as a factor in the model's own code would.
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
        found = []
        eqx.filter_eval_shape(lambda task: found.extend(_read_scalings(task, queries)), task)
        self.task, self.scalings = task, tuple(found)

    def init(self, key: PRNGKeyArray) -> PyTree:
        def start(leaf: Array, scaling: _Scaling) -> Array:
            if scaling.first_rms is None:
                return leaf
            rms = jnp.sqrt(jnp.mean(jnp.square(jnp.abs(leaf)))).astype(leaf.dtype)
            return leaf * (scaling.first_rms / scaling.multiplier) / jnp.where(rms == 0, 1, rms)

        return self._map(start, expose_arrays(self.task.init(key)))

    def unwrap(self, model: PyTree) -> PyTree:
        """Applies the multipliers.

        **Arguments:**

        - `model`: What `init` returned, as it has been trained so far.

        **Returns:**

        An ordinary model of the wrapped task, which computes the same function.
        """
        return self._map(lambda leaf, scaling: leaf * (scaling.multiplier * scaling.gain), model)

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
        return self._map(lambda x, by: _scale(by.multiplier, by.gradient, x) * by.gain, model)

    def _map(self, function: Callable[[Array, _Scaling], Array], model: PyTree) -> PyTree:
        scalings = iter(self.scalings)
        return map_parameters(lambda leaf: function(leaf, next(scalings)), model)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _scale(value_by: float, derivative_by: float, x: Array) -> Array:
    return value_by * x


@_scale.defjvp
def _scale_jvp(value_by: float, derivative_by: float, primals: Any, tangents: Any) -> Any:
    # This does not call `_scale`, so backpropagation through a training step is exact.
    return value_by * primals[0], derivative_by * tangents[0]


def _read_scalings(task: AbstractTask, queries: Mapping[str, int] | None) -> list[_Scaling]:
    """The scaling of each parameter, in the order of `map_parameters`. Call it while tracing."""
    model, leaves = expose_arrays(task.init(jr.key(0))), []
    map_parameters(leaves.append, model)
    by_identity = dict(zip(map(id, jax.tree.leaves(model)), leaf_paths(model), strict=True))
    paths = [by_identity[id(leaf)] for leaf in leaves]
    network = _Network(task, model, leaves, paths)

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
        # Flax's kernel for the queries has the heads and their size as its last two axes.
        for name, kernel in ("['query']", "['kernel']"), (".query", ".kernel"):
            if name + kernel in f".{path}" and leaf.ndim >= 3:
                sizes[f".{path}".rpartition(kernel)[0]] = leaf.shape[-1]
    for size in queries.values():
        check_count("queries", size)
    sizes |= queries
    listing = f"The parameters are: {', '.join(parameters)}."
    patterns = match_paths(
        list(parameters), sizes, lambda x: f"`queries` names {x!r}, which is no layer. {listing}"
    )
    return {path: sizes[x] for path, x in zip(parameters, patterns, strict=True) if x is not None}


class _Network:
    """What each parameter of a task's model does, and which of its weights come first and last."""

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
        self._weights = {k: x for k, x in self._roles.items() if x.kind not in ELEMENTWISE_KINDS}
        self._nodes = list(all_nodes(graph))
        self._onward, self._backward = find_edges(self._nodes)
        uses = [site.use for role in self._weights.values() for site in role.sites]
        self._results = {use.node.outputs[0] for use in uses}
        self._after_a_weight = reachable(self._results, self._onward)
        self._before_a_weight = reachable([use.other for use in uses], self._backward)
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
        if all(site.use.other not in self._after_a_weight for site in role.sites):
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
        """An embedding that is also the last layer gets that layer's scale from the norm before."""
        elementwise = {
            site.use.node.outputs[0]: (path, role.kind)
            for path, role in self._roles.items()
            if path not in self._weights
            for site in role.sites
        }
        scaled = {value for value, (_, kind) in elementwise.items() if kind == "scale"}
        gains = {}
        for path, role in self._weights.items():
            if not role.is_tied:
                continue
            inputs = [site.use.other for site in role.sites if site.use.kind == "dense"]
            sources = reachable(inputs, self._backward, stop_at=scaled)
            if not sources.isdisjoint(self._results):
                raise ValueError(
                    f"MuP cannot read {path}, an embedding that is also the last layer, unless a "
                    "norm with a gain comes just before that. Add one, or untie the two."
                )
            gain = math.sqrt(_BASE_WIDTH) / _fans(role)[1]
            gains |= {elementwise[value][0]: gain for value in sources & elementwise.keys()}
        return gains

    def _is_last(self, role: Role) -> bool:
        return all(site.use.node.outputs[0] not in self._before_a_weight for site in role.sites)


def _apply(task: AbstractTask, model: PyTree, leaves: list[Array]) -> PyTree:
    """The outputs of `model` with other parameters; or its loss, if the task has no `predict`."""
    remaining, key = iter(leaves), jr.key(0)
    model = map_parameters(lambda _: next(remaining), jax.tree.map(lambda leaf: leaf, model))
    batch, state = task.batch(key, "train"), task.init_state(model)
    if task.has_predict():
        return task.predict_with_state(model, state, batch, key)
    step = jnp.zeros((), jnp.int32)
    return task.forward(model, state, batch, key, step=step, inference=False)[0]


def _fans(role: Role) -> tuple[int, int]:
    _, fan_out, fan_in = role.sites[0].weight.shape
    return fan_in, fan_out
