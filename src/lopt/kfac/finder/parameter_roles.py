"""Decides from a parameter's uses what it is: a layer's weight, a scale, a shift, or none of these.

It is a weight if all its uses are products of one kind, and agree on which of its axes are inputs
and which are outputs. An embedding may also be *tied*: used, the other way round, as the matrix of
an output head. It is a scale or a shift if it is only multiplied or added elementwise. A *site* is
one use, in the form that its role calls for.

A shift is also a weight's bias if it is added to every result of that weight, before anything else
reads the result. It can then join the weight's block as one more column.

The parameter may be a part of a leaf, or span several. Leaves can be *divided* into such parts if
each part has a role, and no two overlap.
"""

import math
from dataclasses import dataclass, field

from lopt.kfac.finder.graph import REARRANGEMENTS
from lopt.kfac.finder.parts import Part, WholeLeaf, count_coverage
from lopt.kfac.finder.products import NoBlockError, ProductSite, as_product
from lopt.kfac.finder.uses import (
    ParameterUsage,
    ParameterUse,
    has_complex_multiplier,
    undo_rearrangement,
)
from lopt.kfac.finder.views import IrregularViewError, StridedView

ELEMENTWISE_KINDS = ("scale", "shift")
_NOUNS = {"dense": "a matrix", "convolution": "a kernel", "embedding": "an embedding"}

_Bias = tuple[Part, StridedView]  # a shift, and its arrangement as (stack, out, 1)


@dataclass(eq=False)
class ElementwiseSite:
    """A use as a scale or a shift, with the parameter broadcast over what it affects."""

    use: ParameterUse
    weight: StridedView

    @staticmethod
    def of(use: ParameterUse) -> "ElementwiseSite":
        if use.node.name == "concatenate":
            return ElementwiseSite(use, use.view)
        # An operand has the output's rank or is a scalar, so its axes come first in either case.
        return ElementwiseSite(use, use.view.broadcast(use.output_shape, range(len(use.view.axes))))

    @property
    def rows(self) -> tuple[int, ...]:
        return self.weight.shape

    def window(self) -> tuple[slice, ...]:
        """The index of what it affects in the result: all of it, unless it is concatenated."""
        node = self.use.node
        if node.name != "concatenate":
            return ()
        axis = int(node.params["dimension"])
        start = sum(value.shape[axis] for value in node.inputs[: self.use.operand])
        stop = start + node.inputs[self.use.operand].shape[axis]
        leading = (slice(None),) * (len(self.use.loops) + axis)
        return (*leading, slice(start, stop))


@dataclass(eq=False)
class Role:
    """What one parameter does in the model.

    `kind` is the kind of layer, `sites` are the parameter's uses, and `bias` is the shift that can
    join a weight. One of kind `"other"` has no `sites`, and `reason` says why.
    """

    kind: str
    sites: list[ProductSite | ElementwiseSite] = field(default_factory=list)
    bias: _Bias | None = None
    reason: str = ""

    @property
    def is_tied(self) -> bool:
        return self.kind == "embedding" and any(site.use.kind == "dense" for site in self.sites)


def find_roles(usage: ParameterUsage) -> tuple[dict[Part, Role], list[list[Part]]]:
    """The role of every whole leaf and every part, and the ways in which leaves can be divided.

    Each *division* lists all the parts of one leaf, or of several that share a part. The role of a
    whole leaf covers the uses of all its parts, so it holds whether or not the leaf is divided.
    """
    roles: dict[Part, Role] = {}
    divisions = []
    for parts in _linked_parts(usage):
        leaves = list(dict.fromkeys(leaf for part in parts for leaf in part.leaves))
        found = {part: _role_or_other(usage, part) for part in parts}
        if parts == leaves:
            roles |= found
            continue
        reasons = [role.reason for role in found.values() if role.kind == "other"]
        if any(counts.max() > 1 for counts in count_coverage(parts).values()):
            reasons.append("parts of it that overlap are used in different places")
        if not reasons:
            divisions.append(parts)
            roles |= found
        for leaf in leaves:
            own = [role for part, role in found.items() if leaf in part.leaves]
            if all(role.kind in ELEMENTWISE_KINDS for role in own):
                sites = [site for role in own for site in role.sites]
                roles[leaf] = Role(min(role.kind for role in own), sites)
            else:
                reason = reasons[0] if reasons else "it is used in parts"
                roles[leaf] = Role("other", reason=reason)
    return roles, divisions


def _linked_parts(usage: ParameterUsage) -> list[list[Part]]:
    """Groups the parts so that no two groups share a leaf. An unused leaf is a group by itself."""
    used = [part for part, uses in usage.uses.items() if uses]
    touched = {leaf for part in used for leaf in part.leaves}
    groups: dict[WholeLeaf, tuple[Part, ...]] = {}
    for part in [*used, *(leaf for leaf in usage.leaves if leaf not in touched)]:
        earlier = [other for leaf in part.leaves for other in groups.get(leaf, ())]
        group = (*dict.fromkeys(earlier), part)
        groups |= {leaf: group for member in group for leaf in member.leaves}
    distinct = {id(group): group for group in groups.values()}
    return [list(group) for group in distinct.values()]


def _role_or_other(usage: ParameterUsage, part: Part) -> Role:
    try:
        return _find_role(usage, part)
    except NoBlockError as error:
        return Role("other", reason=str(error))


def _find_role(usage: ParameterUsage, part: Part) -> Role:
    """The parameter's role. Raises `NoBlockError`, with the reason, if it has none."""
    uses = usage.uses[part]
    for leaf in part.leaves:
        if leaf.index in usage.obstacles:
            raise NoBlockError(usage.obstacles[leaf.index])
    if not uses:
        raise NoBlockError("it does not reach the outputs of `predict`")
    kinds = sorted({use.kind for use in uses})
    if set(kinds) <= set(ELEMENTWISE_KINDS):
        return Role(kinds[0], [ElementwiseSite.of(use) for use in uses])
    mixed = "it is used as " + " and as ".join(_NOUNS.get(kind, f"a {kind}") for kind in kinds)
    if len(kinds) > 1 and kinds != ["dense", "embedding"]:
        raise NoBlockError(mixed)
    try:
        # Lookups come first, since a tied embedding's block is arranged as they are.
        products = sorted(map(as_product, uses), key=lambda site: site.use.kind != "embedding")
    except IrregularViewError:
        raise NoBlockError("its groups lie across axes that were transposed") from None
    kind = kinds[-1]
    views = {p.weight if p.use.kind == kind else p.weight.transpose((0, 2, 1)) for p in products}
    if len(views) > 1:
        disagree = "its uses disagree on which axes are inputs and which are outputs"
        raise NoBlockError(mixed if len(kinds) > 1 else disagree)
    bias = None if kind == "embedding" else _find_bias(usage, products)
    return Role(kind, [*products], bias)


def _find_bias(usage: ParameterUsage, products: list[ProductSite]) -> _Bias | None:
    """The shift that is added to every one of `products` in the same way, and has no other use."""
    found = {_bias_added_to(usage, product) for product in products}
    bias = found.pop()
    if found or bias is None:  # The products have different biases, or none.
        return None
    bias_part, _ = bias
    if any(leaf.index in usage.obstacles for leaf in bias_part.leaves):
        return None
    # If both factors of a product are parameters, one bias cannot go to both.
    if any(product.use.other.is_parameter for product in products):
        return None
    # A whole leaf whose slices are used elsewhere has more uses than these.
    if any(part != bias_part and bias_part in part.leaves for part in usage.uses):
        return None
    shifts = usage.uses[bias_part]
    alike = len(shifts) == len(products) and len({shift.multipliers for shift in shifts}) == 1
    return bias if alike else None


def _bias_added_to(usage: ParameterUsage, product: ProductSite) -> _Bias | None:
    """The parameter that is added to the product's result as a bias, if there is one.

    The result may be rearranged on its way to the sum, but nothing else may read it. The bias must
    have one element for each output feature, and be the same in every row.
    """
    value = product.use.node.outputs[0]
    path = []  # the rearrangements between the product and the sum, last first
    while True:
        (node, _), *others = usage.flow.readers[value]
        if node is None or others or node.name not in {"add", *REARRANGEMENTS}:
            return None
        if math.prod(node.outputs[0].shape) != math.prod(value.shape):
            return None
        if node.name == "add":
            break
        value = node.outputs[0]
        path = [node, *path]
    shift = next((use for uses in usage.uses.values() for use in uses if use.node is node), None)
    if shift is None:
        return None
    # A real output's cotangent says nothing of what is added to it in the imaginary direction.
    stays_complex = all(step.inputs[0].is_complex for step in [*path, node])
    if has_complex_multiplier(shift.multipliers) and not stays_complex:
        return None
    try:
        view = ElementwiseSite.of(shift).weight
        for step in path:
            view = undo_rearrangement(view, step, shift.loops)
        view = product.outputs(view)
    except IrregularViewError:
        return None
    if not view.is_distinct(0, -1) or not all(map(view.repeats, range(1, len(view.axes) - 1))):
        return None
    return shift.part, StridedView((view.axes[0], view.axes[-1], ()))
