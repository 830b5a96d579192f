"""Decides from a leaf's uses what it is: a layer's weight, its bias, a scale, a shift, or none."""

import math
from dataclasses import dataclass, field

import numpy as np

from lopt.curvature.jaxprs.graph import REARRANGEMENTS, Node
from lopt.curvature.jaxprs.products import NoBlockError, Product, as_product
from lopt.curvature.jaxprs.uses import (
    IrregularViewError,
    Usage,
    Use,
    View,
    after_loops,
    has_phase,
    permutation,
)

_NOUNS = {"dense": "a matrix", "convolution": "a kernel", "embedding": "an embedding"}


@dataclass(eq=False)
class Elementwise:
    """A use as a scale or a shift, with the leaf broadcast to the output's shape."""

    use: Use
    weight: View

    @property
    def rows(self) -> tuple[int, ...]:
        return self.weight.shape


@dataclass(eq=False)
class Role:
    """What one leaf does. A leaf of kind `"other"` has no `sites`, and `reason` says why."""

    kind: str
    sites: list[Product | Elementwise] = field(default_factory=list)
    bias: tuple[int, View] | None = None  # a leaf, and its arrangement as (stack, out, 1)
    reason: str = ""


def find_roles(usage: Usage) -> list[Role]:
    roles = []
    for leaf in range(len(usage.uses)):
        try:
            roles.append(_role(usage, leaf))
        except NoBlockError as error:
            roles.append(Role("other", reason=str(error)))
    return roles


def batch_axes(role: Role, doubled: Role, batch_size: int) -> list[int]:
    """For each site, the axis of its rows that grows when the batch is doubled."""
    if [len(site.rows) for site in role.sites] != [len(site.rows) for site in doubled.sites]:
        raise NoBlockError("its uses change with the batch size")
    axes = []
    for site, again in zip(role.sites, doubled.sites, strict=True):
        grown = [i for i, size in enumerate(site.rows) if size != again.rows[i]]
        if not grown:
            raise NoBlockError("it is combined with something that has no batch axis")
        if len(grown) > 1 or site.rows[grown[0]] != batch_size:
            raise NoBlockError("where it is used, the batch is not one axis of its own")
        axes.append(grown[0])
    return axes


def _role(usage: Usage, leaf: int) -> Role:
    uses = usage.uses[leaf]
    if leaf in usage.obstacles:
        raise NoBlockError(usage.obstacles[leaf])
    if not uses:
        raise NoBlockError("it does not reach the outputs of `predict`")
    kinds = sorted({use.kind for use in uses})
    if set(kinds) <= {"scale", "shift"}:
        return Role(kinds[0], [_elementwise(use) for use in uses])
    if len(kinds) > 1:
        nouns = " and as ".join(_NOUNS.get(kind, f"a {kind}") for kind in kinds)
        raise NoBlockError(f"it is used as {nouns}")
    try:
        products = [as_product(use) for use in uses]
    except IrregularViewError:
        raise NoBlockError("its groups lie across axes that were transposed") from None
    if len({product.weight for product in products}) > 1:
        raise NoBlockError("its uses disagree on which axes are inputs and which are outputs")
    return Role(kinds[0], [*products], None if kinds == ["embedding"] else _bias(usage, products))


def _elementwise(use: Use) -> Elementwise:
    # An operand has the output's rank or is a scalar, so its axes come first in either case.
    return Elementwise(use, use.view.broadcast(use.output_shape, range(len(use.view.axes))))


def _bias(usage: Usage, products: list[Product]) -> tuple[int, View] | None:
    """The leaf that is added to every one of `products` in the same way, and is used no more."""
    found = {_added_to(usage, product) for product in products}
    bias = found.pop()
    if found or bias is None or bias[0] in usage.obstacles:
        return None
    # If both factors of a product are parameters, one bias cannot go to both.
    if any(product.use.other.is_parameter for product in products):
        return None
    shifts = usage.uses[bias[0]]
    alike = len(shifts) == len(products) and len({shift.gains for shift in shifts}) == 1
    return bias if alike else None


def _added_to(usage: Usage, product: Product) -> tuple[int, View] | None:
    value, path = product.use.node.outputs[0], []
    while True:
        node, *others = usage.consumers[value]
        if node is None or others or node.name not in {"add", *REARRANGEMENTS}:
            return None
        if math.prod(node.outputs[0].shape) != math.prod(value.shape):
            return None
        if node.name == "add":
            break
        value, path = node.outputs[0], [node, *path]
    shift = next((use for uses in usage.uses for use in uses if use.node is node), None)
    if shift is None:
        return None
    # A real output's cotangent says nothing of what is added to it in the imaginary direction.
    if has_phase(shift.gains) and not all(step.inputs[0].is_complex for step in [*path, node]):
        return None
    try:
        view = _elementwise(shift).weight
        for step in path:
            view = _undo(view, step, shift.loops)
        view = product.outputs(view)
    except IrregularViewError:
        return None
    if not view.is_distinct(0, -1) or not all(map(view.repeats, range(1, len(view.axes) - 1))):
        return None
    return shift.leaf, View((view.axes[0], view.axes[-1], ()))


def _undo(view: View, node: Node, loops: tuple[int, ...]) -> View:
    """Takes a view that is shaped like a rearrangement's output to the shape of its input."""
    shape = node.inputs[0].shape
    order = permutation(node) or range(len(shape))
    view = view.reshape(loops + tuple(shape[axis] for axis in order))
    return view.transpose(after_loops(loops, np.argsort(order).tolist()))
