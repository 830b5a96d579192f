"""Examples, and batches drawn from them inside a compiled step.

On the device, the splits are stretches of the same two arrays, so a batch costs one draw and one
gather from each. Examples that stay on the host are read as `host_rows.py` describes.
"""

from collections.abc import Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Integer, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_choice, check_count
from lopt.datasets.file_contents import check_memory
from lopt.datasets.host_rows import BatchRequest, HostColumn

_SPLITS = ("train", "valid", "test")


@final
class Dataset(eqx.Module):
    """Inputs and targets, with the three splits stored one after another.

    Make one with `load`, `from_arrays`, `from_file` or `from_text`, which put it on the device; or
    with `from_source` or `from_tokens`, which leave it on the host. There, `x` and `y` have only a
    `shape` and a `dtype`, and `x` may be a dictionary of such inputs.

    ```python
    data = lopt.datasets.load("digits")
    images, labels = data.sample(jax.random.key(0), 32)
    ```

    **Arguments:**

    - `x`: The inputs, one per row. An image is `(channels, height, width)`.
    - `y`: The targets: indices into `classes`, or real values if there are no classes.
    - `sizes`: The number of rows in `"train"`, `"valid"` and `"test"`.
    - `classes`: The name of each class. For text, these are the characters.
    - `is_shuffled`: Whether the rows have lost their order, so that none follows from another.
    """

    x: Shaped[Array, "..."] | HostColumn | dict[Any, HostColumn]
    y: Shaped[Array, "..."] | HostColumn
    sizes: tuple[int, int, int] = eqx.field(static=True)
    classes: Sequence[str] = eqx.field(static=True, default=())
    is_shuffled: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        shapes = [column.shape for column in _columns((self.x, self.y))]
        if min(self.sizes) < 0 or any(shape[:1] != (sum(self.sizes),) for shape in shapes):
            raise ValueError(
                f"`sizes` must add up to the rows of `x` and of `y`, got {self.sizes} for shapes "
                f"{' and '.join(map(str, shapes))}."
            )

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        if isinstance(self.x, dict):
            raise ValueError(
                f"`data` has several inputs, {list(self.x)}, where one is needed. Choose it with "
                "`from_source(..., inputs=)`."
            )
        return self.x.shape[1:]

    @property
    def num_classes(self) -> int:
        """The number of classes, or 0 if the targets are real values."""
        return len(self.classes)

    def sample(
        self, key: PRNGKeyArray, batch_size: int, split: str = "train", *, length: int | None = None
    ) -> tuple[PyTree, Shaped[Array, "batch ..."]]:
        """Draws inputs and their targets from one split, uniformly and with replacement.

        **Arguments:**

        - `key`: The randomness of the draw.
        - `batch_size`: The number of examples.
        - `split`: `"train"`, `"valid"` or `"test"`.
        - `length`: Makes each example a run of this many consecutive rows, such as a passage of
            text. The data set must not have been shuffled.

        **Returns:**

        The inputs and the targets, with the batch on their first axis and any `length` on the
        second.
        """
        check_count("batch_size", batch_size)
        span = 1 if length is None else length
        check_count("length", span)
        if span > 1 and self.is_shuffled:
            raise ValueError(
                f"`length={length}` asks for consecutive rows, but this data set's were shuffled. "
                "If they are a series, make it with `shuffle=False`."
            )
        start, stop = self._bounds(split)
        if stop - start < span:
            raise ValueError(
                f"The {split!r} split has {stop - start} rows, and a draw needs {span}."
            )
        if isinstance(self.y, HostColumn):
            rows_shape = (batch_size,) if length is None else (batch_size, length)
            like = jax.tree.map(
                lambda column: jax.ShapeDtypeStruct(rows_shape + column.shape[1:], column.dtype),
                (self.x, self.y),
                is_leaf=_is_on_host,
            )
            request = BatchRequest(_SPLITS.index(split), stop - start, batch_size, length)
            return self.y.reader.fetch(jr.bits(key, (2,), jnp.uint32), request, like)
        rows = start + _draw_indices(key, batch_size, stop - start - span + 1)
        if length is not None:
            rows = rows[:, None] + jnp.arange(length, dtype=rows.dtype)[None, :]
        return _take_rows(self.x, rows), _take_rows(self.y, rows)

    def split(self, name: str) -> tuple[PyTree, Shaped[Array, "rows ..."]]:
        """Copies out the whole of one split.

        **Arguments:**

        - `name`: `"train"`, `"valid"` or `"test"`.

        **Returns:**

        Its inputs and its targets.
        """
        start, stop = self._bounds(name)
        if not isinstance(self.y, HostColumn):
            return self.x[start:stop], self.y[start:stop]
        columns = _columns((self.x, self.y))
        row_bytes = sum(x.size // len(x) * x.dtype.itemsize for x in columns)
        # The 24 bytes allow for the indices of each row, which take memory while it is being read.
        check_memory((stop - start) * (row_bytes + 24), "Draw batches with `sample` instead.")
        # An empty split takes its shapes from a row of the training split.
        if stop > start:
            index, count = _SPLITS.index(name), stop - start
        else:
            index, count = 0, 1
        # The split is read as a batch of one run of `count` rows.
        rows = self.y.reader.read(index, np.zeros(1, np.int64), count)
        return jax.device_put(jax.tree.map(lambda column: column[0, : stop - start], rows))

    def _bounds(self, split: str) -> tuple[int, int]:
        check_choice("split", split, _SPLITS)
        index = _SPLITS.index(split)
        return sum(self.sizes[:index]), sum(self.sizes[: index + 1])


def _is_on_host(column: Any) -> bool:
    return isinstance(column, HostColumn)


def _columns(tree: PyTree) -> list[Any]:
    """The arrays of a pytree, and the columns that stand for arrays."""
    return jax.tree.leaves(tree, is_leaf=_is_on_host)


def _draw_indices(key: PRNGKeyArray, count: int, limit: int) -> Integer[Array, " count"]:
    # `randint` draws twice to remove modulo bias. Up to this limit that bias is at most 1 in 4096,
    # so one draw will do.
    if limit <= 2**20:
        return jr.bits(key, (count,), jnp.uint32) % limit
    return jr.randint(key, (count,), 0, limit, jnp.uint32)


def _take_rows(array: Any, rows: Integer[Array, "..."]) -> Shaped[Array, "..."]:
    return array.at[rows].get(mode="promise_in_bounds")
