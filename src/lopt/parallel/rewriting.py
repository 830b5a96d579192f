"""Replaces the operations that XLA handles badly on a CPU, wherever a traced function has them.

They are replaced in the jaxpr. That finds them in a user's code too, and those that `vmap` and
`grad` made. Every replacement computes what it replaces.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from lopt._internal import jaxprs
from lopt._internal.jaxprs import Equation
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

    def find(equation: Equation) -> Callable[..., Any] | None:
        if only is not None and equation.primitive.name != only:
            return None
        return _replacement(equation)

    @functools.wraps(function, updated=())
    def adapted(*arguments: Any, **keywords: Any) -> Any:
        if not backend.on_cpu():
            return function(*arguments, **keywords)
        return jaxprs.call_with_replacements(lambda: function(*arguments, **keywords), find)

    return adapted


def _replacement(equation: Equation) -> Callable[..., Any] | None:
    """The jitted function that takes an equation's place on a CPU, or `None` to keep it."""
    name, params = equation.primitive.name, equation.params
    shapes = jaxprs.input_shapes(equation)
    if name in _LAPACK_PRIMITIVES and max(shape.ndim for shape in shapes) > 2:
        return jax.jit(functools.partial(_one_matrix_at_a_time, equation))
    if name == "conv_general_dilated" and params["dimension_numbers"] != _channels_last(shapes[0]):
        return jax.jit(functools.partial(_convolve_with_channels_last, equation))
    if name in ("random_bits", "random_split", "random_fold_in"):
        is_threefry = str(shapes[0].dtype) == "key<fry>"
        if not (is_threefry and jax.config.values["jax_threefry_partitionable"]):
            return None
        if name == "random_fold_in":
            return _fold_in
        if math.prod(params["shape"]) < 2**32 and params.get("bit_width", 32) == 32:
            draw = _bits if name == "random_bits" else _split
            return lambda keys: draw(keys, params["shape"])
    return None


def _one_matrix_at_a_time(equation: Equation, *operands: Any) -> Any:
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
    # These list the batch, feature and spatial axes; and the kernel's output, input and window.
    image_axes = (0, last, *range(1, last))
    kernel_axes = (last, last - 1, *range(last - 1))
    return lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes)


def _convolve_with_channels_last(equation: Equation, images: Any, kernel: Any) -> Any:
    """A convolution in the one layout for which XLA has fast code, between transposes.

    XLA makes this change itself, but not within a loop or a branch. The convolutions of a backward
    pass never have that layout, and without this a small ResNet meta-trains nine times as slowly.
    """
    image_axes, kernel_axes, result_axes = equation.params["dimension_numbers"]
    params = equation.params | {"dimension_numbers": _channels_last(images)}

    batch, features, *space = image_axes
    images = images.transpose(batch, *space, features)
    outputs, inputs, *window = kernel_axes
    kernel = kernel.transpose(*window, inputs, outputs)
    convolved = equation.primitive.bind(images, kernel, **params)

    # The inverse permutation takes the result from channels-last to the layout that was asked for.
    batch, features, *space = result_axes
    return convolved.transpose(np.argsort([batch, *space, features]).tolist())
