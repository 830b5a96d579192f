"""Tells an optimizer what each tensor does in its model, and how many numbers go in and out.

An optimizer sees the parameters, and never the computation. So fan-in and fan-out come from the
layer that holds a tensor, as `axes.py` reads it, and the first and last layers are found from the
matrices' names, sizes and order.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, PyTree

from lopt._internal.checks import check_choice
from lopt._internal.paths import match_paths
from lopt.features.axes import leaf_layouts
from lopt.features.tensor_layout import TensorLayout
from lopt.features.tensors import real_shapes

RoleName = Literal["embedding", "input", "hidden", "output", "vector"]

_OUTPUT_NAMES = {"classifier", "head", "lm_head", "logits", "readout", "unembed"}
_EMBEDDING_NAMES = {"embed", "embed_tokens", "embedding", "embeddings", "wpe", "wte"}


class TensorRole(NamedTuple):
    """What one tensor does in its model. Every field is a scalar array.

    A bias or a gain has none of the four flags, and a fan-in of 1. The one matrix of a linear model
    is both input and output.

    **Attributes:**

    - `is_embedding`: Its rows are looked up. Its fan-in is 1.
    - `is_input`, `is_hidden`, `is_output`: It is the weight of the first layer, of one in between,
        or of the last.
    - `fan_in`: How many inputs each output sums over. For a convolution that includes the window.
    - `fan_out`: How many outputs, or output channels, it has.
    """

    is_embedding: Bool[ArrayLike, ""]
    is_input: Bool[ArrayLike, ""]
    is_hidden: Bool[ArrayLike, ""]
    is_output: Bool[ArrayLike, ""]
    fan_in: Float[ArrayLike, ""]
    fan_out: Float[ArrayLike, ""]


def tensor_roles(params: PyTree, roles: Mapping[str, RoleName] | None = None) -> PyTree:
    """Finds the role, the fan-in and the fan-out of every tensor, for `update_tensors`.

    Equinox's and Flax's layers say which axes are their inputs. A bare matrix is taken to be used
    as `x @ matrix`, unless it is named `weight`. The output layer is the one named `head`,
    `classifier` or the like, or else the last whose fan-out is no other's fan-in.

    ```python
    model = eqx.nn.MLP(3, 2, width_size=8, depth=2, key=jr.key(0))
    role = lopt.features.tensor_roles(model).layers[1].weight
    assert role.is_hidden and role.fan_in == 8
    ```

    **Arguments:**

    - `params`: The parameters to be trained.
    - `roles`: Roles that you give yourself, by patterns of paths, as in `{"decoder.out":
        "output"}`. The choices are `"embedding"`, `"input"`, `"hidden"`, `"output"` and `"vector"`.
        A pattern that names a layer leaves its bias a vector.

    **Returns:**

    `params`, with a `TensorRole` in place of each tensor and `None` in place of any other leaf.
    """
    _, shapes = real_shapes(params)
    roles = roles or {}
    layouts = leaf_layouts(shapes)
    for name in roles.values():
        check_choice("roles", name, get_args(RoleName))
    listing = f"The tensors are: {', '.join(layouts)}."
    patterns = match_paths(
        list(layouts), roles, lambda x: f"`roles` names {x!r}, which is no tensor. {listing}"
    )
    pairs = zip(layouts, patterns, strict=True)
    given = {path: roles[pattern] for path, pattern in pairs if pattern is not None}
    matrices = {
        path: layout
        for path, layout in layouts.items()
        if "c" in layout.letters and given.get(path) != "vector"
    }
    named = {path: given.get(path) or _role_by_name(path, x) for path, x in matrices.items()}
    embeddings = [path for path, role in named.items() if role == "embedding"]
    inputs = [path for path, role in named.items() if role == "input"]
    outputs = [path for path, role in named.items() if role == "output"]
    layers = {path: _fans(matrices[path]) for path in matrices if path not in embeddings}
    unnamed = [path for path in _in_natural_order(list(layers)) if named[path] is None]
    # A model that has an embedding takes its inputs through that, and so has no input layer.
    if not inputs and not embeddings:
        inputs = _first_layer(unnamed, layers)
    if not outputs:
        outputs = _last_layer(unnamed, layers, has_embeddings=bool(embeddings))

    def describe(path: str, layout: TensorLayout) -> TensorRole:
        if path in layers:
            fan_in, fan_out = layers[path]
        elif path in embeddings:
            fan_in, fan_out = 1, math.prod(layout.sizes("c"))
        else:
            fan_in, fan_out = 1, math.prod(layout.stack_shape[1:])
        return TensorRole(
            is_embedding=np.bool_(path in embeddings),
            is_input=np.bool_(path in inputs),
            is_hidden=np.bool_(path in layers and path not in inputs and path not in outputs),
            is_output=np.bool_(path in outputs),
            fan_in=np.float32(fan_in),
            fan_out=np.float32(fan_out),
        )

    described = (describe(path, layout) for path, layout in layouts.items())
    return jax.tree.unflatten(jax.tree.structure(shapes), described)


def _role_by_name(path: str, layout: TensorLayout) -> str | None:
    """The role that follows from a matrix's own name or from its layer's, if any does."""
    words = [word for word in re.findall(r"\w+", path) if word not in ("kernel", "value", "weight")]
    name = words[-1].lower() if words else ""
    if layout.is_table or (name in _EMBEDDING_NAMES and layout.is_guess):
        return "embedding"
    return "output" if name in _OUTPUT_NAMES else None


def _fans(layout: TensorLayout) -> tuple[int, int]:
    """A matrix's fan-in and fan-out."""
    _, rows, columns = layout.stack_shape
    return (columns, rows) if layout.rows_are_outputs else (rows, columns)


def _in_natural_order(paths: list[str]) -> list[str]:
    """Groups the paths that differ only in their numbers, and sorts each group by those numbers.

    The groups keep the order of their first paths. The sorting is needed because JAX orders a
    dictionary's keys as text, which puts `Dense_10` before `Dense_9`.
    """

    def without_numbers(path: str) -> str:
        return re.sub(r"\d+", "", path)

    first_index: dict[str, int] = {}
    for index, path in enumerate(paths):
        first_index.setdefault(without_numbers(path), index)

    def sort_key(path: str) -> Any:
        numbers = [int(digits) for digits in re.findall(r"\d+", path)]
        return first_index[without_numbers(path)], numbers

    return sorted(paths, key=sort_key)


def _first_layer(candidates: list[str], fans: Mapping[str, tuple[int, int]]) -> list[str]:
    """The first candidate whose fan-in is no layer's fan-out, or else simply the first.

    It is returned in a list, which is empty if there are no candidates.
    """
    fan_outs = {fan_out for _, fan_out in fans.values()}
    fed_by_no_layer = [path for path in candidates if fans[path][0] not in fan_outs]
    return (fed_by_no_layer or candidates)[:1]


def _last_layer(
    candidates: list[str], fans: Mapping[str, tuple[int, int]], *, has_embeddings: bool
) -> list[str]:
    """The last candidate whose fan-out is no layer's fan-in, in a list of at most one.

    If there is none, a model with an embedding is taken to use that as its output layer too, and
    the list is empty. In any other model, the last candidate is taken.
    """
    fan_ins = {fan_in for fan_in, _ in fans.values()}
    feeding_no_layer = [path for path in candidates if fans[path][1] not in fan_ins]
    if feeding_no_layer or has_embeddings:
        return feeding_no_layer[-1:]
    return candidates[-1:]
