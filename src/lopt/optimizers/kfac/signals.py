"""Turns what the taps record into what a block reads.

Blocks are real. A real weight acts on the real and imaginary parts of a complex input alike, so
each complex row is two real ones. In JAX's convention the weight's cotangent is Re(g aᵀ), which
pairs Re a with Re g, and Im a with -Im g.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lopt.optimizers.kfac.blocks import Tokens
from lopt.optimizers.kfac.factors import PRECISION
from lopt.optimizers.kfac.jaxprs.products import Product
from lopt.optimizers.kfac.jaxprs.roles import Elementwise
from lopt.optimizers.kfac.jaxprs.uses import Use
from lopt.optimizers.kfac.layout import Layer
from lopt.optimizers.kfac.model import Model

PerUse = dict[Use, Array]


class Signals:
    """One layer's share of the records, and of each pass's cotangents."""

    def __init__(self, model: Model, layer: Layer):
        self._model, self._layer = model, layer
        sites = [] if layer.block.reads == "gradient" else model.roles[layer.leaves[0]].sites
        self._products = [site for site in sites if isinstance(site, Product)]
        self._elementwise = [site for site in sites if isinstance(site, Elementwise)]
        self.uses = [site.use for site in sites]
        self._gains = {use: model.gain(use, model.dtype_of(use)) for use in self.uses}
        self._biases = [model.roles[leaf].sites[0].use for leaf in layer.leaves[1:]]

    def inputs(self, records: PerUse) -> Array | Tokens:
        """The rows a of all uses."""
        rows = _pool(self._inputs(records))
        if self._layer.kind == "embedding":
            return Tokens(rows[..., 0], self._layer.shape[2], self._model.dtype)
        return rows

    def present(self, flags: PerUse) -> Array:
        """Arranges a flag for each row of each use as `inputs` does the rows: (stack, rows)."""
        doubled = self._layer.kind != "embedding"
        columns = [
            jnp.stack([flags[use]] * (2 if doubled and use.is_complex else 1), -1)[..., None]
            for use in self.uses
        ]
        return _pool(columns)[..., 0]

    def of_pass(self, records: PerUse, cotangents: PerUse, gradients: list[Array]) -> Array:
        """The signal that the layer's block reads."""
        if self._layer.block.reads == "gradient":
            return self._model.shards.pool(self._layer.join(gradients))
        if self._layer.block.reads == "rows":
            return _pool(self._outputs(cotangents))
        axes = self._model.batch_axes(self._layer.leaves[0])
        if self._products:
            return self._product_squares(records, cotangents, axes)
        total = sum(
            jnp.real(
                self._gains[site.use]
                * _example_gradients(site, records[site.use], cotangents[site.use], axis)
            )
            for site, axis in zip(self._elementwise, axes, strict=True)
        )
        return jnp.sum(total**2, axis=0).reshape(self._layer.shape)

    def _inputs(self, records: PerUse) -> list[Array]:
        if self._layer.kind == "embedding":
            return [site.inputs(records[site.use]) for site in self._products]
        rows = []
        for site in self._products:
            dtype = self._model.dtype_of(site.use)
            a = self._gains[site.use] * site.inputs(records[site.use]).astype(dtype)
            for bias in self._biases:
                # What a merged bias is multiplied by is the input of the matrix's last column.
                column = self._model.gain(bias, dtype) * jnp.ones_like(a[..., :1])
                a = jnp.concatenate([a, column], -1)
            rows.append(_as_real_rows(a))
        return rows

    def _outputs(self, cotangents: PerUse) -> list[Array]:
        pairs = [(site.use, site.outputs(cotangents[site.use])) for site in self._products]
        if self._layer.kind == "embedding":
            # Row numbers cannot carry an embedding's gain, so its cotangents do.
            return [jnp.real(self._gains[use] * g) for use, g in pairs]
        return [_as_real_rows(jnp.conj(g)) for _, g in pairs]

    def _product_squares(self, records: PerUse, cotangents: PerUse, axes: list[int]) -> Array:
        def by_example(arrays: list[Array]) -> Array:
            moved = [jnp.moveaxis(x, 1 + axis, 0) for x, axis in zip(arrays, axes, strict=True)]
            return jax.vmap(_pool)(moved)

        def outer(g: Array, a: Array) -> Array:
            if self._layer.kind != "embedding":
                return jnp.einsum("sro,sri->soi", g, a, precision=PRECISION)
            table = jnp.zeros(self._layer.shape[:0:-1], g.dtype)
            return jax.vmap(lambda g, a: table.at[a[:, 0]].add(g, mode="drop").T)(g, a)

        g, a = by_example(self._outputs(cotangents)), by_example(self._inputs(records))
        if g.shape[2] == 1 and self._layer.kind != "embedding":
            return outer(g[:, :, 0].swapaxes(0, 1) ** 2, a[:, :, 0].swapaxes(0, 1) ** 2)
        # One example at a time: all their gradients at once would be B times the weight's size.
        first = outer(g[0], a[0]) ** 2
        return lax.scan(lambda total, ga: (total + outer(*ga) ** 2, None), first, (g[1:], a[1:]))[0]


def _as_real_rows(rows: Array) -> Array:
    """Gives complex rows one more axis, after those of the rows, for their two parts."""
    return jnp.stack([rows.real, rows.imag], -2) if jnp.iscomplexobj(rows) else rows


def _pool(arrays: list[Array]) -> Array:
    """Joins arrays of shape (stack, *rows, n) into one of shape (stack, rows, n)."""
    return jnp.concatenate([x.reshape(len(x), -1, x.shape[-1]) for x in arrays], axis=1)


def _example_gradients(site: Elementwise, record: Array, cotangent: Array, axis: int) -> Array:
    if site.use.kind == "scale":
        # The other operand may be a scalar, which inside a scan has only the loops' axes.
        record = lax.broadcast_in_dim(record, cotangent.shape, tuple(range(record.ndim)))
        cotangent = cotangent * record.astype(cotangent.dtype)
    others = site.weight.transpose(i for i in range(cotangent.ndim) if i != axis)
    return jax.vmap(others.write, in_axes=axis)(cotangent)
