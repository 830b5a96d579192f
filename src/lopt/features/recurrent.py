"""The recurrent network that controllers are built on."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from lopt.checks import check_count, check_positive


@final
class LSTM(eqx.Module):
    """An LSTM with a learned initial state and a linear read-out.

    **Arguments:**

    - `in_size`, `out_size`: The numbers of inputs and outputs.
    - `width`: The number of units.
    - `readout_scale`: Multiplies the read-out's initial weights. A small one starts every output
        near zero.
    - `key`: Draws the initial weights.
    """

    cell: eqx.nn.LSTMCell
    readout: eqx.nn.Linear
    initial: Float[Array, "2 width"]

    def __init__(
        self,
        in_size: int,
        out_size: int,
        width: int,
        *,
        readout_scale: float = 1.0,
        key: PRNGKeyArray,
    ):
        check_count("in_size", in_size)
        check_count("out_size", out_size)
        check_count("width", width)
        check_positive("readout_scale", readout_scale, or_zero=True)
        cell_key, readout_key = jr.split(key)
        self.cell = eqx.nn.LSTMCell(in_size, width, dtype=jnp.float32, key=cell_key)
        readout = eqx.nn.Linear(width, out_size, dtype=jnp.float32, key=readout_key)
        self.readout = jax.tree.map(lambda weight: readout_scale * weight, readout)
        self.initial = jnp.zeros((2, width), jnp.float32)

    def init(self) -> Float[Array, "2 width"]:
        """The initial memory: the hidden state above the cell state."""
        # A copy, so that donating the optimizer's state does not delete one of its weights.
        return jnp.copy(self.initial)

    def update(
        self, memory: Float[Array, "2 width"], inputs: Float[Array, " in_size"]
    ) -> tuple[Float[Array, " out_size"], Float[Array, "2 width"]]:
        """Returns the outputs after `inputs`, and the next memory."""
        hidden, cell = self.cell(inputs, (memory[0], memory[1]))
        return self.readout(hidden), jnp.stack([hidden, cell])
