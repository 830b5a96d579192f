"""Lets runs that differ only in plain numbers, such as σ or a rate, share one compiled program.

A Python float is a constant to the compiler, and it may lie anywhere: in a field, in a static
field, or in the closure of an optax optimizer. So this module walks whole objects, and not just
pytrees. `outline` tells which runs are alike but for their floats. A `SweptTrainer` then puts
tracers in the places of the floats that differ, which makes them arguments of the program.

Code may treat an array otherwise than a float: an Equinox model would train it. So a step is traced
both ways, and one that does not come out as the same operations is refused.
"""

import dataclasses
import functools
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import jaxprs_in_params
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from lopt.parallel.problems import replicate
from lopt.runs.plan import RunPlan, array_checksum

# Operations that only gather or convert numbers, which for constants Python does beforehand.
_MAKES_ARRAYS_OF_NUMBERS = ("broadcast_in_dim", "concatenate", "convert_element_type", "stack")


class _Parts(NamedTuple):
    """An object taken apart: what kind it is, what it holds, and how to make one like it."""

    kind: Hashable
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]


@dataclasses.dataclass(frozen=True, slots=True)
class _Slot:
    """The place of the swept number that has this index."""

    index: int


class _SameObject:
    """Equals another that holds the very same object."""

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and other.value is self.value


def outline(root: Any, arguments: Collection[int] = ()) -> tuple[Hashable, tuple[float, ...]]:
    """All that an object is apart from its floats, as a key to compare by; and those floats.

    An array counts by its contents. One whose `id` is in `arguments` is an argument of the program,
    and counts by its shape, unless a function has captured it.
    """
    numbers = []

    def visit(node: Any, enclosing: tuple[int, ...], is_captured: bool) -> Hashable:
        if _is_sweepable(node):
            numbers.append(node)
            return float
        if eqx.is_array(node):
            is_argument = id(node) in arguments and not is_captured
            return jax.typeof(node).str_short() if is_argument else array_checksum(node)
        if id(node) in enclosing:  # A copy would still lead back to the original's floats.
            return _SameObject(node)
        if (parts := _take_apart(node)) is None:
            return type(node), node if isinstance(node, Hashable) else _SameObject(node)
        is_captured |= isinstance(node, FunctionType | functools.partial)
        inner = (*enclosing, id(node))
        return parts.kind, tuple(visit(child, inner, is_captured) for child in parts.children)

    return visit(root, (), False), tuple(numbers)


@final
class SweptTrainer(eqx.Module):
    """A plan's trainer, with some of its floats and of its `meta`'s as arrays.

    It has the methods that `CompiledTrainer` traces. Its `meta`, and the states that it takes and
    returns, have slots in the places of those floats; `with_floats` fills them for the host.

    **Arguments:**

    - `plan`: The run.
    - `swept`: The indices of those floats, among those of `outline((plan.trainer, plan.meta))`.
    """

    trainer: Any
    meta: PyTree
    floats: list[float]
    arrays: list[Array]
    mesh: Mesh = eqx.field(static=True)

    def __init__(self, plan: RunPlan, swept: Collection[int]):
        floats, counter = [], itertools.count()

        def take(leaf: Any) -> Any:
            if not _is_sweepable(leaf) or next(counter) not in swept:
                return leaf
            floats.append(leaf)
            return _Slot(len(floats) - 1)

        self.trainer, self.meta = _map_leaves(take, (plan.trainer, plan.meta))
        self.floats, self.mesh = floats, plan.trainer.mesh
        # Weakly typed, so that they take the dtype of whatever they meet, as floats do.
        self.arrays = replicate([jnp.asarray(number) for number in floats], self.mesh)

    def init(self, meta: PyTree, key: PRNGKeyArray) -> PyTree:
        """The trainer's `init`."""
        return self._call_with_arrays(lambda trainer, meta: trainer.init(meta, key), meta)

    def step(self, state: PyTree) -> PyTree:
        """The trainer's `step`."""
        return self._call_with_arrays(lambda trainer, state: trainer.step(state), state)

    def with_floats(self, tree: PyTree) -> PyTree:
        """`tree` with this run's floats in its slots."""
        return _fill(tree, self.floats)

    def _call_with_arrays(
        self, method: Callable[[Any, PyTree], PyTree], argument: PyTree
    ) -> PyTree:
        """Calls `method` with tracers in the slots, and makes slots of them again in its result.

        JAX compares static fields with those that it has cached, and a tracer cannot be compared.
        So its caches are emptied before a tracer gets into them, and again afterwards.
        """
        expected = _operations(method, self.with_floats((self.trainer, argument)))
        traced = _fill((self.trainer, argument), self.arrays)
        jax.clear_caches()
        try:
            # Equinox warns of static arrays. And one cache, that of donated arguments, cannot be
            # emptied; `jit` skips it while NaNs are being looked for, which tracing does not do.
            with warnings.catch_warnings(action="ignore"), jax.debug_nans(True):
                if _operations(method, traced) != expected:
                    raise ValueError("an array in its place changes what is computed")
                result = method(*traced)
        finally:
            jax.clear_caches()
        slots = {id(array): _Slot(index) for index, array in enumerate(self.arrays)}
        outputs = set(map(id, jax.tree.leaves(result)))

        def to_slot(leaf: Any) -> Any:
            if not isinstance(leaf, Tracer) or id(leaf) in outputs:
                return leaf
            if id(leaf) not in slots:
                raise ValueError("a static field of the state is computed from it")
            return slots[id(leaf)]

        return _map_leaves(to_slot, result)


def _is_sweepable(leaf: Any) -> bool:
    """Zero and infinity are left out, since code often takes them to mean that a term is absent."""
    return type(leaf) is float and leaf != 0 and math.isfinite(leaf)


def _fill(root: Any, values: Sequence[Any]) -> Any:
    return _map_leaves(lambda leaf: values[leaf.index] if type(leaf) is _Slot else leaf, root)


def _map_leaves(function: Callable[[Any], Any], node: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """Maps all that cannot be taken apart, in `outline`'s order. Unchanged parts are not copied."""
    if id(node) in enclosing:
        return node
    if (parts := _take_apart(node)) is None:
        return function(node)
    children = [_map_leaves(function, child, (*enclosing, id(node))) for child in parts.children]
    is_same = all(new is old for new, old in zip(children, parts.children, strict=True))
    return node if is_same else parts.rebuild(children)


def _take_apart(node: Any) -> _Parts | None:
    """The parts of a container, a dataclass, a closure or a partial; `None` for anything else."""
    kind = type(node)
    if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return _Parts(kind, list(node), getattr(kind, "_make", kind))
    if kind is dict:
        return _Parts((*node,), [*node.values()], lambda new: dict(zip(node, new, strict=True)))
    if kind is functools.partial:
        children = [node.func, node.args, node.keywords]
        return _Parts(kind, children, lambda new: functools.partial(new[0], *new[1], **new[2]))
    if kind is FunctionType:
        try:
            captured = [cell.cell_contents for cell in node.__closure__ or ()]
        except ValueError:  # A variable that was never assigned has an empty cell.
            return None
        children = [captured, node.__defaults__, node.__kwdefaults__]
        kind = node.__code__, id(node.__globals__)
        return _Parts(kind, children, functools.partial(_rebuild_function, node))
    if dataclasses.is_dataclass(kind) and hasattr(node, "__dict__"):
        return _Parts(kind, [vars(node)], lambda new: _rebuild_object(type(node), new[0]))
    return None


def _rebuild_function(old: FunctionType, children: list[Any]) -> FunctionType:
    captured, defaults, keyword_defaults = children
    cells = tuple(map(CellType, captured))
    new = FunctionType(old.__code__, old.__globals__, old.__name__, defaults, cells)
    new.__kwdefaults__ = keyword_defaults
    vars(new).update(vars(old))
    return new


def _rebuild_object(kind: type, fields: dict[str, Any]) -> Any:
    """Skips the constructor, which has already checked the floats."""
    new = object.__new__(kind)
    vars(new).update(fields)
    return new


def _operations(function: Callable[..., PyTree], arguments: Sequence[Any]) -> Counter[Any]:
    """How often `function` makes each operation on arrays, and what each of its loops carries."""

    def visit(jaxpr: Any) -> Iterator[tuple[Any, ...]]:
        for equation in jaxpr.eqns:
            name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
            shapes = [getattr(variable.aval, "shape", ()) for variable in equation.outvars]
            if name in ("scan", "while") or (
                any(shapes) and not inner and name not in _MAKES_ARRAYS_OF_NUMBERS
            ):
                yield name, *shapes
            for each in inner:
                yield from visit(each)

    def arrays() -> list[Array]:
        return [leaf for leaf in jax.tree.leaves(function(*arguments)) if eqx.is_array(leaf)]

    traced: Any = jax.make_jaxpr(arrays)()
    return Counter([*visit(traced.jaxpr), *(aval.shape for aval in traced.out_avals)])
