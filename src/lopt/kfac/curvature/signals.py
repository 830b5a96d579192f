"""Turns what a replay records at a layer's uses into the signals that the layer's block reads.

A *record* is the operand that a parameter was applied to, and a *cotangent* is that of the result.
Both come as dictionaries by use, which may hold the uses of other layers too.

Blocks are real. A real weight acts on the real and imaginary parts of a complex input alike, so
each complex row counts as two real ones. In JAX's convention the weight's cotangent is Re(g aᵀ),
which pairs Re a with Re g, and Im a with -Im g.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lopt.kfac.curvature.blocks import PRECISION, Kronecker, Tokens
from lopt.kfac.curvature.layers import Layer, parts_of
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.finder.batch_axis import BatchedSite
from lopt.kfac.finder.parameter_roles import ElementwiseSite
from lopt.kfac.finder.products import ProductSite
from lopt.kfac.finder.uses import ParameterUse

PerUse = Mapping[ParameterUse, Any]
_Rotation = Callable[[Array], Array]


class WeightRows:
    """The input rows a and the cotangents g of those uses of a weight that are of one `kind`.

    Each comes as (stack, rows, features). With KFAC-reduce there is one row for each example.
    """

    def __init__(self, model: TracedModel, layer: Layer, kind: str):
        self._model = model
        self._layer = layer
        self.is_lookup = kind == "embedding"
        self._part, *biases = parts_of(layer)
        sites = model.roles[self._part].sites
        self._sites = [s for s in sites if isinstance(s, ProductSite) and s.use.kind == kind]
        self._biases = [model.roles[bias].sites[0].use for bias in biases]
        self._reduces = isinstance(layer.block, Kronecker) and layer.block.sharing == "reduce"

    def inputs(
        self, records: PerUse, flags: PerUse | None = None
    ) -> tuple[Array | Tokens, Array | None]:
        """The rows a, and which of them are present, as (stack, rows).

        `flags` marks the rows of each use that are not padding. Without it, the second result is
        `None`.
        """
        pool = self.by_example if self._reduces else _pool_rows
        rows = pool(self.raw_inputs(records))
        present = None if flags is None else pool(self._flag_columns(flags))
        if self._reduces and present is None:
            rows = rows.mean(2).swapaxes(0, 1)
        elif self._reduces and present is not None:
            count = jnp.maximum(present.sum(2), 1).astype(rows.dtype)
            rows = (jnp.where(present, rows, 0).sum(2) / count).swapaxes(0, 1)
            present = present.any(2).swapaxes(0, 1)
        if present is not None:
            present = present[..., 0]
        if self.is_lookup:
            return Tokens(rows[..., 0], self._layer.shape[2], self._model.dtype), present
        return rows, present

    def outputs(self, cotangents: PerUse) -> Array:
        """The rows g of one backward pass."""
        rows = self.raw_outputs(cotangents)
        return self.by_example(rows).sum(2).swapaxes(0, 1) if self._reduces else _pool_rows(rows)

    def by_example(self, arrays: list[Array]) -> Array:
        """Pools an array (stack, *rows, n) for each use into one of (batch, stack, rows, n)."""
        axes = {found.site: found.axis for found in self._model.find_batch(self._part)}
        pairs = zip(arrays, self._sites, strict=True)
        return jax.vmap(_pool_rows)([jnp.moveaxis(x, 1 + axes[site], 0) for x, site in pairs])

    def raw_inputs(self, records: PerUse) -> list[Array]:
        """Each use's a, as (stack, *rows, in). An embedding's has one column, of row numbers."""
        if self.is_lookup:
            return [site.inputs(records[site.use]) for site in self._sites]
        rows = []
        for site in self._sites:
            dtype = self._model.dtype_of(site.use)
            multiplier = self._model.multiplier(site.use, dtype)
            a = multiplier * site.inputs(records[site.use]).astype(dtype)
            for bias in self._biases:
                # What a merged bias is multiplied by is the input of the matrix's last column.
                column = self._model.multiplier(bias, dtype) * jnp.ones_like(a[..., :1])
                a = jnp.concatenate([a, column], -1)
            rows.append(_as_real_rows(a))
        return rows

    def raw_outputs(self, cotangents: PerUse) -> list[Array]:
        """Each use's g, as (stack, *rows, out)."""
        pairs = [(site.use, site.outputs(cotangents[site.use])) for site in self._sites]
        if self.is_lookup:
            # Row numbers cannot be scaled, so an embedding's multiplier goes on its cotangents.
            return [jnp.real(self._model.multiplier(use, g.dtype) * g) for use, g in pairs]
        return [_as_real_rows(jnp.conj(g)) for _, g in pairs]

    def _flag_columns(self, flags: PerUse) -> list[Array]:
        """Each use's flags, arranged as `raw_inputs` arranges its rows, with one column."""
        columns = []
        for site in self._sites:
            # A complex row counts as two real ones. An embedding's row numbers are never complex.
            copies = 2 if site.use.is_complex and not self.is_lookup else 1
            columns.append(jnp.stack([flags[site.use]] * copies, -1)[..., None])
        return columns


def weight_rows(model: TracedModel, layer: Layer) -> list[WeightRows]:
    """The rows of a weight's uses, and after them those of the head, if it is a tied embedding."""
    is_tied = model.roles[parts_of(layer)[0]].is_tied
    kinds = [layer.kind, "dense"] if is_tied else [layer.kind]
    return [WeightRows(model, layer, kind) for kind in kinds]


def tapped_uses(model: TracedModel, layers: Sequence[Layer]) -> list[ParameterUse]:
    """The uses whose records and cotangents these layers' blocks need, each one once."""
    uses = []
    for layer in layers:
        part = parts_of(layer)[0]
        if layer.block.reads == "rows":
            uses += [site.use for site in model.roles[part].sites]
        elif layer.block.reads == "squares":
            uses += [use for found in model.find_batch(part) for use in found.uses()]
    return list(dict.fromkeys(uses))


def squared_gradients(
    model: TracedModel,
    layer: Layer,
    records: PerUse,
    cotangents: PerUse,
    rotate_outputs: _Rotation = lambda rows: rows,
    rotate_inputs: _Rotation = lambda rows: rows,
) -> Array:
    """Sums the squares of the examples' gradients, arranged as the layer's block sees them.

    A weight's gradients may first be taken to another basis, by a function of each side's rows. An
    embedding's vocabulary is never rotated.
    """
    part = parts_of(layer)[0]
    if isinstance(model.roles[part].sites[0], ElementwiseSite):
        total = _example_gradients(model, model.find_batch(part), records, cotangents, part)
        return jnp.sum(jnp.real(total) ** 2, axis=0).reshape(layer.shape)
    own, *heads = weight_rows(model, layer)
    g = rotate_outputs(own.by_example(own.raw_outputs(cotangents)))
    a = own.by_example(own.raw_inputs(records))
    terms = [(g, a if own.is_lookup else rotate_inputs(a))]
    for head in heads:
        features = rotate_outputs(head.by_example(head.raw_inputs(records)))
        terms.append((features, head.by_example(head.raw_outputs(cotangents))))

    def outer(g: Array, a: Array) -> Array:
        if jnp.issubdtype(a.dtype, jnp.floating):
            return jnp.einsum("sro,sri->soi", g, a, precision=PRECISION)
        # Here `a` holds an embedding's row numbers, so the product is a sum into those rows.
        _, num_features, num_tokens = layer.shape
        table = jnp.zeros((num_tokens, num_features), g.dtype)
        return jax.vmap(lambda g, a: table.at[a[:, 0]].add(g, mode="drop").T)(g, a)

    if g.shape[2] == 1 and not own.is_lookup:
        # With one row for each example, the square of g aᵀ is the outer product of the squares.
        g_squared, a_squared = (x[:, :, 0].swapaxes(0, 1) ** 2 for x in terms[0])
        return outer(g_squared, a_squared)

    def square(example: list[tuple[Array, Array]]) -> Array:
        return jnp.square(sum(outer(*pair) for pair in example))

    # One example at a time: all their gradients at once would be B times the weight's size.
    first = jax.tree.map(lambda x: x[0], terms)
    rest = jax.tree.map(lambda x: x[1:], terms)
    total, _ = lax.scan(lambda total, example: (total + square(example), None), square(first), rest)
    return total


def _example_gradients(
    model: TracedModel, sites: Sequence[BatchedSite], records: PerUse, cotangents: PerUse, part: Any
) -> Array:
    """Each example's gradient for a scale or a shift, as (batch, size of `part`).

    `part` is what the sites use, or else the whole leaf that they use pieces of. It is `None` for
    a use's `downstream` sites, where the gradient is with respect to that use's result.
    """
    terms = []
    for site, axis, downstream in sites:
        assert isinstance(site, ElementwiseSite)
        use = site.use
        if downstream:
            gradient = _example_gradients(model, downstream, records, cotangents, None)
            gradient = gradient.reshape(-1, *use.output_shape)[:, *site.window()]
            gradient = gradient if use.is_complex else jnp.real(gradient)
        else:
            gradient = cotangents[use][site.window()]
        if use.kind == "scale":
            # The other operand may be a scalar, which inside a scan has only the loops' axes.
            record = records[use].astype(model.dtype_of(use))
            record = lax.broadcast_in_dim(record, site.rows, tuple(range(record.ndim)))
            gradient = gradient.astype(record.dtype) * (record[None] if downstream else record)
        view = site.weight
        if not downstream:
            view = view.transpose(i for i in range(len(site.rows)) if i != axis)
        flat = model.multiplier(use, gradient.dtype) * jax.vmap(view.write, in_axes=axis)(gradient)
        if use.part != part:
            by_leaf = jax.vmap(use.part.write)(flat)
            flat = by_leaf[0 if part is None else part.index]
        terms.append(flat)
    with jax.numpy_dtype_promotion("standard"):  # Some uses may be complex, and others real.
        return sum(terms[1:], terms[0])


def _as_real_rows(rows: Array) -> Array:
    """Gives complex rows one more axis, after those of the rows, for their two parts."""
    return jnp.stack([rows.real, rows.imag], -2) if jnp.iscomplexobj(rows) else rows


def _pool_rows(arrays: list[Array]) -> Array:
    """Joins arrays of shape (stack, *rows, n) into one of shape (stack, rows, n)."""
    return jnp.concatenate([x.reshape(len(x), -1, x.shape[-1]) for x in arrays], axis=1)
