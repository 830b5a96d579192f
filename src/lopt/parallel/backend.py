"""Every choice that depends on the hardware. None of them changes a result beyond rounding."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
    jaxpr_as_fun,
)

from lopt._internal.checks import check_count

# The primitives that call LAPACK on a CPU. The operands of each share their batch axes.
_LAPACK_PRIMITIVES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}


def use_cpu_cores(count: int | None = None) -> None:
    """Makes one JAX device of each CPU core, so that a `Trainer` spreads its problems over them.

    XLA hardly threads the small operations of an inner problem, so this is how meta-training gets
    to use a CPU's cores. Call it before creating any array. It has no effect on accelerators.

    ```python
    import lopt

    lopt.use_cpu_cores()
    ```

    **Arguments:**

    - `count`: The number of devices. By default, the number of cores this process may use.
    """
    count = available_cores() if count is None else count
    check_count("count", count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        raise RuntimeError(
            "`use_cpu_cores` must be called before JAX creates its first array or key."
        ) from error


def available_cores() -> int:
    """The number of cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def on_cpu() -> bool:
    """Whether programs are compiled for the CPU."""
    return jax.default_backend() == "cpu"


def unbatched(factorise: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` loop over a function that calls LAPACK. Reverse mode cannot go through it.

    It is for lopt's own calls, which a user may `vmap` outside `loop_over_matrices`.
    """
    return sequential_vmap(factorise) if on_cpu() else factorise


def loop_over_matrices(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, makes every batched LAPACK call within `function` take one matrix at a time.

    A batched call hands its matrices to XLA's thread pool and blocks until they are done, although
    it runs on a thread of that pool itself. Once every thread is so blocked, the program hangs. A
    larger pool only makes that rarer, since each device can have many such calls under way. A call
    on one matrix never waits, so this holds for any number of devices and threads.

    The calls are replaced in the jaxpr, which finds those that `vmap` and `grad` made as well. So
    apply it outside both. `function` must return a pytree of arrays.
    """

    @functools.wraps(function)
    def looped(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(_loop_in_jaxpr(jaxpr, {}))())

    return looped if on_cpu() else function


def _loop_in_jaxpr(node: Any, rewritten: dict[int, Any]) -> Any:
    """A jaxpr, or an equation's parameter, with its batched LAPACK calls replaced by loops.

    JAX reuses its work on a jaxpr by identity. So a node with no such call is returned itself, and
    one that occurs twice is replaced once: `rewritten` keeps each result by the `id` of its node.
    """
    if id(node) in rewritten:
        return rewritten[id(node)]
    if isinstance(node, Jaxpr):
        equations = [_loop_equation(equation, rewritten) for equation in node.eqns]
        result = node if _identical(equations, node.eqns) else node.replace(eqns=equations)
    elif isinstance(node, ClosedJaxpr):
        inner = _loop_in_jaxpr(node.jaxpr, rewritten)
        result = node if inner is node.jaxpr else node.replace(jaxpr=inner)
    elif isinstance(node, tuple):
        items = [_loop_in_jaxpr(item, rewritten) for item in node]
        result = node if _identical(items, node) else getattr(node, "_make", tuple)(items)
    else:
        return node
    rewritten[id(node)] = result
    return result


def _loop_equation(equation: JaxprEqn, rewritten: dict[int, Any]) -> JaxprEqn:
    """A loop in place of a batched LAPACK call. Any other equation is searched for such calls."""

    def loop(*operands: Any) -> Any:
        if max(operand.ndim for operand in operands) == 2:
            return equation.primitive.bind(*operands, **equation.params)
        return lax.map(lambda slices: loop(*slices), operands)

    shapes: list[Any] = [variable.aval for variable in equation.invars]
    if equation.primitive.name in _LAPACK_PRIMITIVES and max(shape.ndim for shape in shapes) > 2:
        # The context has the mesh of any `shard_map` that the equation lies in.
        with equation.ctx.manager:
            [call] = jax.make_jaxpr(jax.jit(loop))(*shapes).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    params = {name: _loop_in_jaxpr(value, rewritten) for name, value in equation.params.items()}
    same = _identical(params.values(), equation.params.values())
    return equation if same else equation.replace(params=params)


def _identical(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def problems_at_once(num_problems: int, state_bytes: int | None) -> int:
    """How many of a device's problems to vectorise; the blocks run one after another.

    An accelerator wants them all at once. A CPU core wants as many as keep its cache warm, which
    for all but the smallest problems is one. `state_bytes` is one problem's size, if it is known.
    """
    if not on_cpu():
        return num_problems
    fit = min(num_problems, max(1, 2**14 // state_bytes)) if state_bytes else 1
    return next(size for size in range(fit, 0, -1) if num_problems % size == 0)


def tile_size(size: int, width: int) -> int:
    """How many of a tensor's `size` parameters go through a network of this width at once.

    On a CPU, a large tensor's tiles are big enough to share among threads. A small tensor's are
    smaller, so that they do not push the rest of a small problem out of the core's cache.
    """
    if not on_cpu():
        return max(1, 2**26 // max(width, 32))
    large = 2**18 // max(width, 32)
    return max(1, large if size > large else 2**14 // width)
