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
from lopt.features.axes import read_leaves
from lopt.features.tensor_layout import TensorLayout
from lopt.features.tensors import real_shapes

RoleName = Literal["embedding", "input", "hidden", "output", "vector"]

_OUTPUT_NAMES = {"classifier", "head", "lm_head", "logits", "readout", "unembed"}
_TABLE_NAMES = {"embed", "embed_tokens", "embedding", "embeddings", "wpe", "wte"}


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
    shapes, roles = real_shapes(params)[1], roles or {}
    readings = read_leaves(shapes)
    for name in roles.values():
        check_choice("roles", name, get_args(RoleName))
    listing = f"The tensors are: {', '.join(readings)}."
    patterns = match_paths(
        list(readings), roles, lambda x: f"`roles` names {x!r}, which is no tensor. {listing}"
    )
    pairs = zip(readings, patterns, strict=True)
    given = {path: roles[pattern] for path, pattern in pairs if pattern is not None}
    matrices = {
        path: reading
        for path, reading in readings.items()
        if "c" in reading.letters and given.get(path) != "vector"
    }
    named = {path: given.get(path) or _role_by_name(path, x) for path, x in matrices.items()}
    tables, inputs, outputs = (
        [path for path in named if named[path] == name] for name in ("embedding", "input", "output")
    )
    layers = {path: _fans(matrices[path]) for path in matrices if path not in tables}
    unnamed = [path for path in _in_natural_order(list(layers)) if named[path] is None]
    inputs = inputs or ([] if tables else _first_layer(unnamed, layers))
    outputs = outputs or _last_layer(unnamed, layers, has_tables=bool(tables))

    def describe(path: str, reading: TensorLayout) -> TensorRole:
        is_end = path in inputs, path in outputs
        flags = path in tables, is_end[0], path in layers and not any(is_end), is_end[1]
        if path in layers:
            fans = layers[path]
        else:
            fans = 1, math.prod(reading.sizes("c") if path in tables else reading.stack_shape[1:])
        return TensorRole(*map(np.bool_, flags), *map(np.float32, fans))

    described = (describe(path, reading) for path, reading in readings.items())
    return jax.tree.unflatten(jax.tree.structure(shapes), described)


def _role_by_name(path: str, reading: TensorLayout) -> str | None:
    """The role that a matrix's own name or its layer's gives away, if any."""
    words = [word for word in re.findall(r"\w+", path) if word not in ("kernel", "value", "weight")]
    name = words[-1].lower() if words else ""
    if reading.is_table or (name in _TABLE_NAMES and reading.is_guess):
        return "embedding"
    return "output" if name in _OUTPUT_NAMES else None


def _fans(reading: TensorLayout) -> tuple[int, int]:
    _, rows, columns = reading.stack_shape
    return (columns, rows) if reading.rows_are_outputs else (rows, columns)


def _in_natural_order(paths: list[str]) -> list[str]:
    """The tree's own order, but with `Dense_10` after `Dense_9`, where JAX puts it before."""

    def order(path: str) -> Any:
        return first_of_kind[re.sub(r"\d+", "", path)], list(map(int, re.findall(r"\d+", path)))

    first_of_kind = {re.sub(r"\d+", "", path): i for i, path in reversed(list(enumerate(paths)))}
    return sorted(paths, key=order)


def _first_layer(candidates: list[str], fans: Mapping[str, tuple[int, int]]) -> list[str]:
    """The first layer that no other can feed, or else simply the first."""
    fan_outs = {fan_out for _, fan_out in fans.values()}
    return ([path for path in candidates if fans[path][0] not in fan_outs] or candidates)[:1]


def _last_layer(
    candidates: list[str], fans: Mapping[str, tuple[int, int]], *, has_tables: bool
) -> list[str]:
    """The last layer that can feed no other. With none, an embedding is the output layer too."""
    fan_ins = {fan_in for fan_in, _ in fans.values()}
    dead_ends = [path for path in candidates if fans[path][1] not in fan_ins]
    return (dead_ends if dead_ends or has_tables else candidates)[-1:]
