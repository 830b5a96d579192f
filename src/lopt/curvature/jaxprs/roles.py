"""Decides from a leaf's uses what it is: a layer's weight, a scale, a shift, or none of these.

A leaf is a weight if all its uses are products of one kind, and agree on which of its axes are
inputs and which are outputs. It is a scale or a shift if it is only multiplied or added
elementwise. A *site* is one use, in the form that its role calls for.

A shift is also a weight's bias if it is added to every result of that weight, before anything else
reads the result. It can then join the weight's block as one more column.
"""

import math
from dataclasses import dataclass, field

from lopt.curvature.jaxprs.graph import REARRANGEMENTS
from lopt.curvature.jaxprs.products import NoBlockError, ProductSite, as_product
from lopt.curvature.jaxprs.uses import (
    IrregularViewError,
    ParameterUsage,
    ParameterUse,
    StridedView,
    has_complex_gain,
    undo_rearrangement,
)

_NOUNS = {"dense": "a matrix", "convolution": "a kernel", "embedding": "an embedding"}

_Bias = tuple[int, StridedView]  # a leaf, and its arrangement as (stack, out, 1)


@dataclass(eq=False)
class ElementwiseSite:
    """A use as a scale or a shift, with the leaf broadcast to the output's shape."""

    use: ParameterUse
    weight: StridedView

    @property
    def rows(self) -> tuple[int, ...]:
        return self.weight.shape


@dataclass(eq=False)
class LeafRole:
    """What one leaf does in the model.

    `kind` is the kind of layer, `sites` are the leaf's uses, and `bias` is the shift that can join
    a weight. A leaf of kind `"other"` has no `sites`, and `reason` says why.
    """

    kind: str
    sites: list[ProductSite | ElementwiseSite] = field(default_factory=list)
    bias: _Bias | None = None
    reason: str = ""


def find_roles(usage: ParameterUsage) -> list[LeafRole]:
    """The role of every leaf, in order."""
    roles = []
    for leaf in range(len(usage.uses)):
        try:
            roles.append(_find_role(usage, leaf))
        except NoBlockError as error:
            roles.append(LeafRole("other", reason=str(error)))
    return roles


def batch_axes(role: LeafRole, doubled: LeafRole, batch_size: int) -> list[int]:
    """For each site, finds the axis of its rows that grows when the batch is doubled.

    `doubled` is the same leaf's role at twice `batch_size`. It raises `NoBlockError` unless exactly
    one axis grows, and that axis holds the batch alone.
    """
    if [len(site.rows) for site in role.sites] != [len(site.rows) for site in doubled.sites]:
        raise NoBlockError("its uses change with the batch size")
    axes = []
    for site, doubled_site in zip(role.sites, doubled.sites, strict=True):
        grown = [i for i, size in enumerate(site.rows) if size != doubled_site.rows[i]]
        if not grown:
            raise NoBlockError("it is combined with something that has no batch axis")
        if len(grown) > 1 or site.rows[grown[0]] != batch_size:
            raise NoBlockError("where it is used, the batch is not one axis of its own")
        axes.append(grown[0])
    return axes


def _find_role(usage: ParameterUsage, leaf: int) -> LeafRole:
    """The leaf's role. Raises `NoBlockError`, with the reason, if it has none."""
    uses = usage.uses[leaf]
    if leaf in usage.obstacles:
        raise NoBlockError(usage.obstacles[leaf])
    if not uses:
        raise NoBlockError("it does not reach the outputs of `predict`")
    kinds = sorted({use.kind for use in uses})
    if set(kinds) <= {"scale", "shift"}:
        return LeafRole(kinds[0], [_as_elementwise(use) for use in uses])
    if len(kinds) > 1:
        nouns = " and as ".join(_NOUNS.get(kind, f"a {kind}") for kind in kinds)
        raise NoBlockError(f"it is used as {nouns}")
    try:
        products = [as_product(use) for use in uses]
    except IrregularViewError:
        raise NoBlockError("its groups lie across axes that were transposed") from None
    if len({product.weight for product in products}) > 1:
        raise NoBlockError("its uses disagree on which axes are inputs and which are outputs")
    bias = None if kinds == ["embedding"] else _find_bias(usage, products)
    return LeafRole(kinds[0], [*products], bias)


def _as_elementwise(use: ParameterUse) -> ElementwiseSite:
    # An operand has the output's rank or is a scalar, so its axes come first in either case.
    return ElementwiseSite(use, use.view.broadcast(use.output_shape, range(len(use.view.axes))))


def _find_bias(usage: ParameterUsage, products: list[ProductSite]) -> _Bias | None:
    """The leaf that is added to every one of `products` in the same way, and has no other use."""
    found = {_bias_added_to(usage, product) for product in products}
    bias = found.pop()
    if found or bias is None or bias[0] in usage.obstacles:
        return None
    # If both factors of a product are parameters, one bias cannot go to both.
    if any(product.use.other.is_parameter for product in products):
        return None
    shifts = usage.uses[bias[0]]
    alike = len(shifts) == len(products) and len({shift.gains for shift in shifts}) == 1
    return bias if alike else None


def _bias_added_to(usage: ParameterUsage, product: ProductSite) -> _Bias | None:
    """The leaf that is added to the product's result as a bias, if there is one.

    The result may be rearranged on its way to the sum, but nothing else may read it. The leaf must
    have one element for each output feature, and be the same in every row.
    """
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
    stays_complex = all(step.inputs[0].is_complex for step in [*path, node])
    if has_complex_gain(shift.gains) and not stays_complex:
        return None
    try:
        view = _as_elementwise(shift).weight
        for step in path:
            view = undo_rearrangement(view, step, shift.loops)
        view = product.outputs(view)
    except IrregularViewError:
        return None
    if not view.is_distinct(0, -1) or not all(map(view.repeats, range(1, len(view.axes) - 1))):
        return None
    return shift.leaf, StridedView((view.axes[0], view.axes[-1], ()))
