"""Groups a model's leaves into layers, and gives each layer its block of the curvature.

Tracing has found each parameter's role. `plan_layers` divides the leaves that hold several weights,
joins each bias to its weight, and picks the block that the user's `blocks` setting names, or else
the default for that kind of layer. Where the block does not fit the way in which the parameter is
used, it falls back to `Generic` and keeps the reason, which `tabulate_layers` shows. A `Layer` is
hashable and holds no array or jaxpr.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from lopt._internal.checks import check_choice, suggest
from lopt._internal.paths import align_columns, match_paths
from lopt.kfac.curvature.blocks import AbstractBlock, Diagonal, Generic, Kronecker
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.finder.parts import FlatLeaves, Part, Remainder, WholeLeaf, add_leaves
from lopt.kfac.finder.products import NoBlockError, ProductSite
from lopt.kfac.finder.views import StridedView

_WEIGHT_KINDS = ("dense", "convolution", "embedding")
_KINDS = (*_WEIGHT_KINDS, "scale", "shift", "other")

BlockChoice = str | AbstractBlock
BlockChoices = BlockChoice | Mapping[str, BlockChoice] | None


@dataclass(frozen=True)
class Layer:
    """The parameters that share one block of the curvature: one array, or a weight and its bias.

    `KFAC.layers` returns these. Each array is usually a leaf of the model, but it may be a slice of
    one, or several that the model concatenates.

    **Attributes:**

    - `paths`: The path of each leaf in the model, with the weight first.
    - `kind`: `"dense"`, `"convolution"`, `"embedding"`, `"scale"`, `"shift"` or `"other"`.
    - `block`: The `AbstractBlock` that approximates the layer's curvature.
    - `reason`: Why the layer has that block, as `KFAC.summary` prints it.
    - `leaves`: The index of each leaf among the model's floating-point arrays.
    - `views`: How the weight and the bias are rearranged into the array that the block sees.
    """

    paths: tuple[str, ...]
    kind: str
    block: AbstractBlock
    reason: str
    leaves: tuple[int, ...]
    views: tuple[StridedView, ...]
    _parts: tuple[Part, ...] = dataclasses.field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(stack, out, in)` for a weight, counting the bias as an input; otherwise the leaf's."""
        shape = self.views[0].shape
        return shape if len(self.views) == 1 else (*shape[:-1], shape[-1] + 1)

    def join(self, arrays: Sequence[Array]) -> Array:
        """Makes the array that the block sees, from one array for each leaf of the model."""
        pairs = zip(self._parts, self.views, strict=True)
        pieces = [view.read(part.read(arrays)) for part, view in pairs]
        return jnp.concatenate(pieces, -1) if len(pieces) > 1 else pieces[0]

    def split(self, array: Array) -> FlatLeaves:
        """Undoes `join`. Each leaf comes flat, with zeros wherever it belongs to another layer."""
        pieces = [array[..., :-1], array[..., -1:]] if len(self.views) > 1 else [array]
        triples = zip(self._parts, self.views, pieces, strict=True)
        return add_leaves(part.write(view.write(piece)) for part, view, piece in triples)


def parts_of(layer: Layer) -> tuple[Part, ...]:
    """Where the layer's weight, scale or shift lies among the leaves, and then any bias."""
    return layer._parts


def to_leaves(
    layers: Sequence[Layer], arrays: Iterable[Array], like: Sequence[Array]
) -> list[Array]:
    """Takes an array for each layer back to the model's leaves. An empty leaf comes from `like`."""
    flat = add_leaves(layer.split(array) for layer, array in zip(layers, arrays, strict=True))
    return [flat.get(index, leaf).reshape(leaf.shape) for index, leaf in enumerate(like)]


def plan_layers(
    model: TracedModel, choices: BlockChoices, max_size: int, strict: bool, sharing: str = "expand"
) -> tuple[Layer, ...]:
    """Makes the model's layers, in the order of their leaves. An empty leaf belongs to none.

    A leaf takes the choice for its path if there is one, then that for its kind, then `"*"`. A bias
    joins its weight unless it is given a choice by a path of its own.

    A block that does not fit its leaf becomes `Generic`. That raises a `ValueError` instead if
    `strict` is set, or if the block was asked for by path.
    """
    return _Planner(model, choices, Kronecker(max_size, sharing=sharing), strict).layers()


def _named_blocks(kronecker: Kronecker) -> dict[str, AbstractBlock]:
    """The blocks that `blocks` may name. `kronecker` has the optimizer's settings for them."""
    return {"kronecker": kronecker, "diagonal": Diagonal(), "generic": Generic()}


class _Planner:
    """Holds what the steps of `plan_layers` share."""

    def __init__(
        self, model: TracedModel, choices: BlockChoices, kronecker: Kronecker, strict: bool
    ):
        self.model, self.strict = model, strict
        self.named = _named_blocks(kronecker)
        self.blocks = {
            key: self.named[choice] if isinstance(choice, str) else choice
            for key, choice in _as_mapping(choices).items()
        }
        self.patterns = _match_paths(model.paths, list(self.blocks))

    def layers(self) -> tuple[Layer, ...]:
        roles = self.model.roles
        divisions = [
            division
            for division in self.model.divisions
            if not any(map(self.stays_whole, division))
        ]
        merged = {bias for bias, _ in self.biases(self.parts_in_use(divisions)).values()}

        def is_worth_dividing(division: list[Part]) -> bool:
            # Scales and shifts gain nothing from being divided, and a slice such as `positions[:T]`
            # would give each length of sequence another state. So a leaf is divided only if it
            # holds a weight, or if it holds stacked biases and has no elements left over.
            if any(roles[part].kind in _WEIGHT_KINDS for part in division):
                return True
            return not merged.isdisjoint(division) and not self.unused_layers(division)

        divisions = [division for division in divisions if is_worth_dividing(division)]
        in_use = self.parts_in_use(divisions)
        biases = self.biases(in_use)
        merged = {bias for bias, _ in biases.values()}
        parts = [part for part in in_use if part not in merged]
        layers = [self.layer(part, biases.get(part)) for part in parts if 0 not in part.shape]
        layers += [layer for division in divisions for layer in self.unused_layers(division)]
        return tuple(sorted(layers, key=lambda layer: layer.leaves[0]))

    def parts_in_use(self, divisions: list[list[Part]]) -> dict[Part, None]:
        """The parts of these divisions and all other leaves, as an ordered set."""
        parts = [part for division in divisions for part in division]
        divided = {leaf for part in parts for leaf in part.leaves}
        whole = [WholeLeaf(i, leaf.shape) for i, leaf in enumerate(self.model.leaves)]
        return dict.fromkeys([*(leaf for leaf in whole if leaf not in divided), *parts])

    def biases(self, parts: Collection[Part]) -> dict[Part, tuple[Part, StridedView]]:
        """Maps each weight among `parts` to the bias that joins its block, if it has one.

        The bias must be among `parts` too, and must not have been given a block by another path.
        """
        biases = {}
        for part in parts:
            bias = self.model.roles[part].bias
            if bias is None:
                continue
            bias_part, _ = bias
            if bias_part in parts and self.pattern(bias_part) in (None, self.pattern(part)):
                biases[part] = bias
        return biases

    def pattern(self, part: Part) -> str | None:
        """The key of `blocks` that names the parameter by its path, if one does."""
        return next(filter(None, (self.patterns[leaf.index] for leaf in part.leaves)), None)

    def key(self, part: Part) -> str | None:
        """The key of `blocks` that applies to the parameter, if one does."""
        keys = self.pattern(part), self.model.roles[part].kind, "*"
        return next((key for key in keys if key in self.blocks), None)

    def stays_whole(self, part: Part) -> bool:
        """Whether the part's leaves were given a block that needs to know nothing of their use."""
        key = self.key(part)
        return key is not None and key not in _KINDS and self.blocks[key].reads == "gradient"

    def layer(self, part: Part, bias: tuple[Part, StridedView] | None) -> Layer:
        """Makes the layer of a parameter and its bias, and chooses its block."""
        role = self.model.roles[part]
        key = self.key(part)
        default = "kronecker" if role.kind in _WEIGHT_KINDS else "diagonal"
        block = self.named[default] if key is None else self.blocks[key]
        if key is not None:
            reason = f"chosen by `blocks[{key!r}]`"
        elif role.is_tied:
            reason = "embedding, tied to an output head"
        elif len(role.sites) > 1:
            reason = f"{role.kind}, used {len(role.sites)} times"
        else:
            reason = role.kind
        try:
            _check_block_fits(self.model, part, block)
        except NoBlockError as error:
            path = self.model.paths[part.leaves[0].index]
            if self.strict or (key is not None and key == self.pattern(part)):
                raise ValueError(
                    f"`{path}` cannot have a {type(block).__name__} block: {error}. "
                    f"Change the model, or pass `blocks={{{path!r}: 'generic'}}`."
                ) from None
            block, reason = Generic(), str(error)
        if isinstance(block, Kronecker) and block.sharing == "reduce":
            obstacle = _obstacle_to_reducing(self.model, part)
            if obstacle:
                block = Kronecker(block.max_factor_size)
                reason += f"; not reduced, as {obstacle}"
            else:
                reason += "; reduced"
        site = role.sites[0] if role.sites else None
        view = StridedView.of(part.shape)
        if isinstance(site, ProductSite) and not (role.is_tied and block.reads == "gradient"):
            view = site.weight
        pieces = [(part, view)]
        if bias is not None:
            pieces.append(bias)
        return self.assemble(pieces, role.kind, block, reason)

    def unused_layers(self, division: list[Part]) -> list[Layer]:
        """A layer for each leaf's elements that are in no part. Their curvature is zero."""
        leaves = dict.fromkeys(leaf for part in division for leaf in part.leaves)
        reason = "what is left of it does not reach the outputs of `predict`"
        layers = []
        for leaf in leaves:
            remainder = Remainder(leaf, tuple(division))
            shape = remainder.shape
            if shape != (0,):
                pieces: list[tuple[Part, StridedView]] = [(remainder, StridedView.of(shape))]
                layers.append(self.assemble(pieces, "other", Generic(), reason))
        return layers

    def assemble(
        self, pieces: list[tuple[Part, StridedView]], kind: str, block: AbstractBlock, reason: str
    ) -> Layer:
        parts, views = zip(*pieces, strict=True)
        leaves = tuple(leaf.index for part in parts for leaf in part.leaves)
        paths = tuple(self.model.paths[index] for index in leaves)
        return Layer(paths, kind, block, reason, leaves, views, parts)


def check_choices(choices: BlockChoices) -> None:
    """Raises a `ValueError` unless every choice is a block or the name of one."""
    for pattern, choice in _as_mapping(choices).items():
        if not isinstance(choice, AbstractBlock):
            check_choice(f"blocks[{pattern!r}]", choice, tuple(_named_blocks(Kronecker())))


def tabulate_layers(layers: Sequence[Layer]) -> str:
    """The table that `KFAC.summary` returns, with one line for each leaf or part of one."""
    lines = [("leaf", "block", "shape", "why")]
    totals = Counter(path for layer in layers for path in layer.paths)
    seen = Counter[str]()

    def label(path: str) -> str:
        seen[path] += 1
        name = path or "(the array)"
        return f"{name} (part {seen[path]})" if totals[path] > 1 else name

    for layer in layers:
        name, reason = type(layer.block).__name__, layer.reason
        if isinstance(layer.block, Kronecker):
            sides = {"G": layer.shape[1], "A": 0 if layer.kind == "embedding" else layer.shape[2]}
            limit = layer.block.max_factor_size
            reason += "".join(
                f"; {side} is diagonal, being over {limit}"
                for side, size in sides.items()
                if size > limit
            )
        first, *others = map(label, layer.paths)
        num_weights = len(parts_of(layer)[0].leaves)
        lines.append((first, name, str(layer.shape), reason))
        for i, other in enumerate(others, 1):
            relation = "concatenated with" if i < num_weights else "the bias of"
            lines.append((other, name, "", f"{relation} {first}"))
    return align_columns(lines)


def _as_mapping(choices: BlockChoices) -> Mapping[str, BlockChoice]:
    """The `blocks` setting as a mapping, in which `"*"` stands for every leaf."""
    if choices is None:
        return {}
    return choices if isinstance(choices, Mapping) else {"*": choices}


def _match_paths(paths: list[str], keys: list[str]) -> list[str | None]:
    """For each path, the key that names it most closely, if any does.

    The keys that are kinds of layer, and `"*"`, are not matched against paths.
    """

    def describe_miss(pattern: str) -> str:
        nearest = suggest(pattern, [*paths, *_KINDS])
        return f"`blocks` names {pattern!r}, which is neither a leaf nor a kind of layer. {nearest}"

    return match_paths(paths, [key for key in keys if key not in (*_KINDS, "*")], describe_miss)


def _check_block_fits(model: TracedModel, part: Part, block: AbstractBlock) -> None:
    """Raises `NoBlockError` if the signal that the block reads cannot be had for the parameter."""
    role = model.roles[part]
    if block.reads != "gradient" and role.kind == "other":
        raise NoBlockError(role.reason)
    if block.reads == "rows" and role.kind not in _WEIGHT_KINDS:
        raise NoBlockError(f"it is a {role.kind}, not a weight matrix")
    if block.reads == "rows" and role.is_tied and not isinstance(block, Kronecker):
        raise NoBlockError("it is used as a matrix and as an embedding")
    if block.reads == "squares":
        model.find_batch(part)


def _obstacle_to_reducing(model: TracedModel, part: Part) -> str | None:
    """Why a weight's rows cannot be pooled within each example, if they cannot."""
    if model.roles[part].kind == "embedding":
        return "an embedding's input factor is diagonal"
    if any(site.use.is_complex for site in model.roles[part].sites):
        return "its inputs are complex"
    try:
        model.find_batch(part)
    except NoBlockError as error:
        return str(error)
    return None
