"""Replaces the operations that XLA handles badly on a CPU, wherever a traced function has them.

They are replaced in the jaxpr. That finds them in a user's code too, and those that `vmap` and
`grad` made. Every replacement computes what it replaces.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
    jaxpr_as_fun,
)

from lopt.parallel import backend, threefry

# The primitives that call LAPACK on a CPU. The operands of each share their batch axes.
_LAPACK_PRIMITIVES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}
_bits = jax.jit(threefry.bits, static_argnums=1)
_split = jax.jit(threefry.split, static_argnums=1)
_fold_in = jax.jit(threefry.fold_in)


def adapt_to_cpu(function: Callable[..., Any], only: str | None = None) -> Callable[..., Any]:
    """On a CPU, makes the replacements within `function`. Apply it outside `vmap` and `grad`.

    `only` names the one primitive to replace.
    """

    @functools.wraps(function, updated=())
    def adapted(*arguments: Any, **keywords: Any) -> Any:
        if not backend.on_cpu():
            return function(*arguments, **keywords)
        jaxpr, shapes, rest = eqx.filter_make_jaxpr(lambda: function(*arguments, **keywords))()
        arrays = jaxpr_as_fun(_rewrite(jaxpr, {}, only))()
        return eqx.combine(jax.tree.structure(shapes).unflatten(arrays), rest)

    return adapted


def _replacement(equation: JaxprEqn, shapes: list[Any]) -> Callable[..., Any] | None:
    name, params = equation.primitive.name, equation.params
    if name in _LAPACK_PRIMITIVES and max(shape.ndim for shape in shapes) > 2:
        return jax.jit(functools.partial(_one_matrix_at_a_time, equation))
    if name == "conv_general_dilated" and params["dimension_numbers"] != _channels_last(shapes[0]):
        return jax.jit(functools.partial(_convolve_with_channels_last, equation))
    if name in ("random_bits", "random_split", "random_fold_in"):
        if (
            str(shapes[0].dtype) != "key<fry>"
            or not jax.config.values["jax_threefry_partitionable"]
        ):
            return None
        if name == "random_fold_in":
            return _fold_in
        if math.prod(params["shape"]) < 2**32 and params.get("bit_width", 32) == 32:
            return lambda keys: (_bits if name == "random_bits" else _split)(keys, params["shape"])
    return None


def _one_matrix_at_a_time(equation: JaxprEqn, *operands: Any) -> Any:
    """A loop in place of a batched LAPACK call, which could hang.

    A batched call hands its matrices to XLA's thread pool and blocks until they are done, although
    it runs on a thread of that pool itself. Once every thread is so blocked, the program hangs. A
    larger pool only makes that rarer, since each device can have many such calls under way. A call
    on one matrix never waits, so this holds for any number of devices and threads.
    """
    if max(operand.ndim for operand in operands) == 2:
        return equation.primitive.bind(*operands, **equation.params)
    return lax.map(lambda slices: _one_matrix_at_a_time(equation, *slices), operands)


def _channels_last(images: Any) -> lax.ConvDimensionNumbers:
    """The layout NHWC for the images and the result, and HWIO for the kernel, in any rank."""
    last = images.ndim - 1
    layout = 0, last, *range(1, last)
    return lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)


def _convolve_with_channels_last(equation: JaxprEqn, images: Any, kernel: Any) -> Any:
    """A convolution in the one layout for which XLA has fast code, between transposes.

    XLA makes this change itself, but not within a loop or a branch. The convolutions of a backward
    pass never have that layout, and without this a small ResNet meta-trains nine times as slowly.
    """
    (batch, features, *space), (outputs, inputs, *window), result = equation.params[
        "dimension_numbers"
    ]
    params = equation.params | {"dimension_numbers": _channels_last(images)}
    operands = images.transpose(batch, *space, features), kernel.transpose(*window, inputs, outputs)
    convolved = equation.primitive.bind(*operands, **params)
    return convolved.transpose(np.argsort([result[0], *result[2:], result[1]]).tolist())


def _rewrite(node: Any, rewritten: dict[int, Any], only: str | None) -> Any:
    """A jaxpr, or an equation's parameter, with the replacements made.

    JAX reuses its work on a jaxpr by identity. So a node that needs no change is returned itself,
    and one that occurs twice is rewritten once: `rewritten` keeps each result by its node's `id`.
    """
    if id(node) in rewritten:
        return rewritten[id(node)]
    if isinstance(node, Jaxpr):
        equations = [_rewrite_equation(equation, rewritten, only) for equation in node.eqns]
        result = node if _identical(equations, node.eqns) else node.replace(eqns=equations)
    elif isinstance(node, ClosedJaxpr):
        inner = _rewrite(node.jaxpr, rewritten, only)
        result = node if inner is node.jaxpr else node.replace(jaxpr=inner)
    elif isinstance(node, tuple):
        items = [_rewrite(item, rewritten, only) for item in node]
        result = node if _identical(items, node) else getattr(node, "_make", tuple)(items)
    else:
        return node
    rewritten[id(node)] = result
    return result


def _rewrite_equation(equation: JaxprEqn, rewritten: dict[int, Any], only: str | None) -> JaxprEqn:
    """A call of the equation's replacement, or else the equation with its own jaxprs rewritten."""
    shapes: list[Any] = [variable.aval for variable in equation.invars]
    if only in (None, equation.primitive.name) and (replacement := _replacement(equation, shapes)):
        # The context has the mesh of any `shard_map` that the equation lies in.
        with equation.ctx.manager:
            [call] = jax.make_jaxpr(replacement)(*shapes).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    params = {name: _rewrite(value, rewritten, only) for name, value in equation.params.items()}
    same = _identical(params.values(), equation.params.values())
    return equation if same else equation.replace(params=params)


def _identical(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
