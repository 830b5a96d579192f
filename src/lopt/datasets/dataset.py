"""Examples kept on the device, and batches drawn from them inside a compiled step.

The splits are stretches of the same two arrays, so a batch costs one draw and one gather from each.
"""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Integer, PRNGKeyArray, Shaped

from lopt._internal.checks import check_choice, check_count

_SPLITS = ("train", "valid", "test")


@final
class Dataset(eqx.Module):
    """Inputs and targets, with the three splits stored one after another.

    Make one with `load`, `from_arrays`, `from_file` or `from_text`.

    ```python
    data = lopt.datasets.load("digits")
    images, labels = data.sample(jax.random.key(0), 32)
    ```

    **Arguments:**

    - `x`: The inputs, one per row. An image is `(channels, height, width)`.
    - `y`: The targets: indices into `classes`, or real values if there are no classes.
    - `sizes`: The number of rows in `"train"`, `"valid"` and `"test"`.
    - `classes`: The name of each class. For text, these are the characters.
    """

    x: Shaped[Array, "..."]
    y: Shaped[Array, "..."]
    sizes: tuple[int, int, int] = eqx.field(static=True)
    classes: tuple[str, ...] = eqx.field(static=True, default=())

    def __check_init__(self) -> None:
        if min(self.sizes) < 0 or not self.x.shape[:1] == self.y.shape[:1] == (sum(self.sizes),):
            raise ValueError(
                f"`sizes` must add up to the rows of `x` and of `y`, got {self.sizes} for shapes "
                f"{self.x.shape} and {self.y.shape}."
            )

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.x.shape[1:]

    @property
    def num_classes(self) -> int:
        """The number of classes, or 0 if the targets are real values."""
        return len(self.classes)

    def sample(
        self, key: PRNGKeyArray, batch_size: int, split: str = "train", *, length: int | None = None
    ) -> tuple[Shaped[Array, "batch ..."], Shaped[Array, "batch ..."]]:
        """Draws inputs and their targets from one split, uniformly and with replacement.

        **Arguments:**

        - `key`: The randomness of the draw.
        - `batch_size`: The number of examples.
        - `split`: `"train"`, `"valid"` or `"test"`.
        - `length`: Makes each example a run of this many consecutive rows, such as a passage of
            text.

        **Returns:**

        The inputs and the targets, with the batch on their first axis and any `length` on the
        second.
        """
        check_count("batch_size", batch_size)
        span = 1 if length is None else length
        check_count("length", span)
        start, stop = self._bounds(split)
        if stop - start < span:
            raise ValueError(
                f"The {split!r} split has {stop - start} rows, and a draw needs {span}."
            )
        rows = start + _draw_indices(key, batch_size, stop - start - span + 1)
        if length is not None:
            rows = rows[:, None] + jnp.arange(length, dtype=rows.dtype)[None, :]
        return _take_rows(self.x, rows), _take_rows(self.y, rows)

    def split(self, name: str) -> tuple[Shaped[Array, "rows ..."], Shaped[Array, "rows ..."]]:
        """Copies out the whole of one split.

        **Arguments:**

        - `name`: `"train"`, `"valid"` or `"test"`.

        **Returns:**

        Its inputs and its targets.
        """
        start, stop = self._bounds(name)
        return self.x[start:stop], self.y[start:stop]

    def _bounds(self, split: str) -> tuple[int, int]:
        check_choice("split", split, _SPLITS)
        index = _SPLITS.index(split)
        return sum(self.sizes[:index]), sum(self.sizes[: index + 1])


def _draw_indices(key: PRNGKeyArray, count: int, limit: int) -> Integer[Array, " count"]:
    # `randint` draws twice to remove the bias of a remainder, which here is at most 1 in 4096.
    if limit <= 2**20:
        return jr.bits(key, (count,), jnp.uint32) % limit
    return jr.randint(key, (count,), 0, limit, jnp.uint32)


def _take_rows(array: Shaped[Array, "..."], rows: Integer[Array, "..."]) -> Shaped[Array, "..."]:
    return array.at[rows].get(mode="promise_in_bounds")
