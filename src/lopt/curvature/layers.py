"""Groups a model's leaves into layers, and gives each layer its block of the curvature.

Tracing has found each leaf's role. `plan_layers` joins each bias to its weight, and picks the block
that the user's `blocks` setting names, or else the default for that kind of layer. Where the block
does not fit the way in which the leaf is used, it falls back to `Generic` and keeps the reason,
which `tabulate_layers` shows. A `Layer` is hashable and holds no array or jaxpr.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from lopt._internal.checks import check_choice, suggest
from lopt._internal.paths import align_columns, match_paths
from lopt.curvature.blocks import AbstractBlock, Diagonal, Generic, Kronecker
from lopt.curvature.jaxprs.products import NoBlockError, ProductSite
from lopt.curvature.jaxprs.uses import StridedView
from lopt.curvature.traced_model import TracedModel

_WEIGHT_KINDS = ("dense", "convolution", "embedding")
_KINDS = (*_WEIGHT_KINDS, "scale", "shift", "other")

BlockChoice = str | AbstractBlock


@dataclass(frozen=True)
class Layer:
    """The leaves that share one block of the curvature: a single leaf, or a weight and its bias.

    `KFAC.layers` returns these.

    **Attributes:**

    - `paths`: The path of each leaf in the model, with the weight first.
    - `kind`: `"dense"`, `"convolution"`, `"embedding"`, `"scale"`, `"shift"` or `"other"`.
    - `block`: The `AbstractBlock` that approximates the layer's curvature.
    - `reason`: Why the layer has that block, as `KFAC.summary` prints it.
    - `leaves`: The index of each leaf among the model's floating-point arrays.
    - `views`: How each leaf is rearranged into the array that the block sees.
    """

    paths: tuple[str, ...]
    kind: str
    block: AbstractBlock
    reason: str
    leaves: tuple[int, ...]
    views: tuple[StridedView, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """`(stack, out, in)` for a weight, counting the bias as an input; otherwise the leaf's."""
        shape = self.views[0].shape
        return shape if len(self.views) == 1 else (*shape[:-1], shape[-1] + 1)

    def join(self, arrays: Sequence[Array]) -> Array:
        """Makes the array that the block sees, from one array for each leaf of the model."""
        pairs = zip(self.leaves, self.views, strict=True)
        parts = [view.read(arrays[leaf]) for leaf, view in pairs]
        return jnp.concatenate(parts, -1) if parts[1:] else parts[0]

    def split(self, array: Array) -> dict[int, Array]:
        """Undoes `join`, leaving each leaf flat."""
        parts = [array[..., :-1], array[..., -1:]] if self.views[1:] else [array]
        triples = zip(self.leaves, self.views, parts, strict=True)
        return {leaf: view.write(part) for leaf, view, part in triples}


def plan_layers(
    model: TracedModel, overrides: Mapping[str, BlockChoice], max_size: int, strict: bool
) -> tuple[Layer, ...]:
    """Makes the model's layers, in the order of their leaves. An empty leaf belongs to none.

    A leaf takes the override for its path if there is one, then that for its kind, then `"*"`. A
    bias joins its weight unless it is given an override by a path of its own.

    A block that does not fit its leaf becomes `Generic`. That raises a `ValueError` instead if
    `strict` is set, or if the block was asked for by path.
    """
    named = {"kronecker": Kronecker(max_size), "diagonal": Diagonal(), "generic": Generic()}
    blocks = {key: named[c] if isinstance(c, str) else c for key, c in overrides.items()}
    by_path = _match_paths(model.paths, list(blocks))
    biases = {
        leaf: role.bias
        for leaf, role in enumerate(model.roles)
        if role.bias is not None and by_path[role.bias[0]] in (None, by_path[leaf])
    }
    merged_biases = {bias for bias, _ in biases.values()}
    layers = []
    for leaf, role in enumerate(model.roles):
        if leaf in merged_biases or model.leaves[leaf].size == 0:
            continue
        key = next((key for key in (by_path[leaf], role.kind, "*") if key in blocks), None)
        default = "kronecker" if role.kind in _WEIGHT_KINDS else "diagonal"
        block = named[default] if key is None else blocks[key]
        repeats = f", used {len(role.sites)} times" if len(role.sites) > 1 else ""
        reason = role.kind + repeats if key is None else f"chosen by `blocks[{key!r}]`"
        try:
            _check_block_fits(model, leaf, block)
        except NoBlockError as error:
            if strict or (key is not None and key == by_path[leaf]):
                raise ValueError(
                    f"`{model.paths[leaf]}` cannot have a {type(block).__name__} block: {error}. "
                    f"Change the model, or pass `blocks={{{model.paths[leaf]!r}: 'generic'}}`."
                ) from None
            block, reason = Generic(), str(error)
        site, shape = role.sites[0] if role.sites else None, model.leaves[leaf].shape
        view = site.weight if isinstance(site, ProductSite) else StridedView.of(shape)
        leaves, views = zip((leaf, view), *([biases[leaf]] if leaf in biases else []), strict=True)
        paths = tuple(model.paths[index] for index in leaves)
        layers.append(Layer(paths, role.kind, block, reason, leaves, views))
    return tuple(layers)


def check_overrides(overrides: Mapping[str, BlockChoice]) -> None:
    """Raises a `ValueError` unless every choice is a block or the name of one."""
    for pattern, choice in overrides.items():
        if not isinstance(choice, AbstractBlock):
            check_choice(f"blocks[{pattern!r}]", choice, ("kronecker", "diagonal", "generic"))


def tabulate_layers(layers: Sequence[Layer]) -> str:
    """The table that `KFAC.summary` returns, with one line for each leaf."""
    lines = [("leaf", "block", "shape", "why")]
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
        lines.append((layer.paths[0] or "(the array)", name, str(layer.shape), reason))
        lines += [(path, name, "", f"the bias of {layer.paths[0]}") for path in layer.paths[1:]]
    return align_columns(lines)


def _match_paths(paths: list[str], keys: list[str]) -> list[str | None]:
    """For each path, the key that names it most closely, if any does. Kinds of layer name none."""

    def describe_miss(pattern: str) -> str:
        nearest = suggest(pattern, [*paths, *_KINDS])
        return f"`blocks` names {pattern!r}, which is neither a leaf nor a kind of layer. {nearest}"

    return match_paths(paths, [key for key in keys if key not in (*_KINDS, "*")], describe_miss)


def _check_block_fits(model: TracedModel, leaf: int, block: AbstractBlock) -> None:
    """Raises `NoBlockError` if the signal that the block reads cannot be had for this leaf."""
    role = model.roles[leaf]
    if block.reads != "gradient" and role.kind == "other":
        raise NoBlockError(role.reason)
    if block.reads == "rows" and role.kind not in _WEIGHT_KINDS:
        raise NoBlockError(f"it is a {role.kind}, not a weight matrix")
    if block.reads == "squares":
        model.batch_axes(leaf)
