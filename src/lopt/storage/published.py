"""Reads the checkpoints that the authors of Celo2, Celo and VeLO publish.

Each is a tree of Haiku's parameters in Flax's format: MessagePack, in which an array is an
extension that holds its shape, the name of its dtype, and its bytes. Nothing in it can run.
"""

import functools
import re
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import msgpack
import numpy as np

from lopt._internal.checks import DamagedFile, UserError, check_choice
from lopt.optimizers.optimizer import AbstractOptimizer, ScalarSetting
from lopt.optimizers.published.celo2 import Celo2
from lopt.optimizers.published.scheduled import Celo, VeLO

_NAMES = {"celo2": "Celo2", "celo": "Celo", "velo": "VeLO"}
_SETTINGS = {"celo2": ("rate", "weight_decay", "adam_scale"), "celo": (), "velo": ("bank_scale",)}
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(dp", b"}q")
_Tree = dict[str, Any]


def load_published(name: str, path: str | Path, **settings: ScalarSetting) -> AbstractOptimizer:
    """Loads a published learned optimizer from its authors' own file. It never unpickles.

    The weights belong to their authors, and are not part of lopt. Of learned_optimization's
    checkpoints, only VeLO's can be read.

    | Name | Paper | On Hugging Face's hub |
    |---|---|---|
    | `"celo2"` | arXiv 2602.19142 | `amoudgl/celo2` |
    | `"celo"` | arXiv 2501.12670 | `amoudgl/celo` |
    | `"velo"` | arXiv 2211.09760 | `amoudgl/velo-4000`, or the smaller `amoudgl/velo-s` |

    Where a paper and its authors' code differ, lopt follows the code in amoudgl/celo, since the
    weights were trained with it. Its one departure is to leave a loss or a gradient that is not
    finite out of the averages.

    - All three were trained on Haiku's layout of weights, which Flax shares. The weights of
      Equinox's layers are rearranged to match. Lay out any other matrix as inputs by outputs.
    - Celo and VeLO make a tensor's step proportional to its values, so a tensor that starts at zero
      moves slowly at first.
    - `celo2-base` is another rule, and is refused. Its file looks just like Celo2's, so it is known
      only by its path. Leave it in the folder that it was downloaded to.

    Loading has been checked on the file in Celo's repository, and on a copy of Celo2's weights that
    was converted from PyLO's, but not on the hub's own files. VeLO has been checked only with
    random weights, in its authors' format.

    **Arguments:**

    - `name`: `"celo2"`, `"celo"` or `"velo"`. The last two need `num_steps` and each step's loss.
    - `path`: The checkpoint, which the authors call `theta.state`.
    - `**settings`: For Celo2, its `rate` (0.001), which must be tuned; its `weight_decay` (0); and
        `adam_scale` (20), the multiple of the rate that vectors and embeddings get. For VeLO,
        `bank_scale`, which the file does not record: by default 100 for a model of the full size,
        as `velo-4000` needs, and 1 for any other, as `velo-s` does.

    **Returns:**

    An ordinary optimizer, which can be saved, compared and meta-trained further.
    """
    # celo2-base has the same names and shapes as Celo2, so only the path can tell them apart.
    if re.search(r"celo2[-_]?base", f"{name} {Path(path).absolute()}", re.IGNORECASE):
        raise UserError(
            f"{path} is taken for celo2-base, by its name or its folder's. That was trained for "
            "another rule than Celo2's, which lopt does not have. Use `amoudgl/celo2`."
        )
    check_choice("name", name, _NAMES)
    if unknown := sorted(set(settings) - set(_SETTINGS[name])):
        known = ", ".join(f"`{setting}`" for setting in _SETTINGS[name]) or "none"
        raise UserError(f"{_NAMES[name]} has no setting `{unknown[0]}`. It has {known}.")
    tree = _read_tree(Path(path))
    tree = tree.get("params", tree)  # learned_optimization puts the weights under this key.
    found = _identify(tree)
    if found != name:
        holds = f"those of {_NAMES[found]}: pass {found!r}" if found else "another model's"
        raise UserError(f"{path} does not hold the weights of {_NAMES[name]}, but {holds}.")
    try:
        build, arrays = _convert(name, tree)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} holds another form of {_NAMES[name]}: {error!r}.") from error
    template = build(**settings, key=jr.key(0))
    networks, structure = jax.tree.flatten(eqx.filter(_networks(template), eqx.is_array))
    if [x.shape for x in networks] != [x.shape for x in arrays]:
        raise UserError(f"{path} holds another form of {_NAMES[name]}: its shapes do not fit.")
    if not all(np.isfinite(x).all() for x in arrays):
        raise DamagedFile(f"{path} is damaged: some of its weights are not finite.")
    loaded = structure.unflatten(jnp.asarray(x, jnp.float32) for x in arrays)
    return eqx.tree_at(_networks, template, eqx.combine(loaded, _networks(template)))


def _networks(optimizer: Any) -> list[eqx.Module]:
    return [getattr(optimizer, x) for x in ("mlp", "bank", "scheduler") if hasattr(optimizer, x)]


def _read_tree(path: Path) -> _Tree:
    def decode(code: int, data: bytes) -> np.ndarray:
        shape, dtype, raw = msgpack.unpackb(data)
        return np.frombuffer(raw, jnp.dtype(dtype)).reshape(shape)

    data = path.read_bytes()
    if data.startswith((*_PICKLE_STARTS, b"PK\x03\x04")):
        kind = "a zip archive, as PyTorch makes of a pickle" if data[:2] == b"PK" else "a pickle"
        raise UserError(f"{path} is {kind}. That could run code, so lopt will not open it.")
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is only Git LFS's pointer to the file. Download the file itself.")
    unpacker = msgpack.Unpacker(ext_hook=decode, max_buffer_size=max(len(data), 2**20))
    unpacker.feed(data)
    try:
        tree = unpacker.unpack()
    except msgpack.OutOfData:
        raise DamagedFile(f"{path} is truncated. Download it again.") from None
    except (TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged, or is no checkpoint in Flax's format.") from error
    if not isinstance(tree, dict) or unpacker.tell() < len(data):
        raise UserError(f"{path} is no checkpoint in Flax's format.")
    return tree


def _identify(tree: Any) -> str | None:
    """The name of the optimizer whose weights `tree` holds, or `None` if it is none of the three.

    Celo and VeLO are told apart by the number of inputs of their LSTMs.
    """
    if not isinstance(tree, dict) or "ff_mod_stack" not in tree:
        return None
    if "rnn_params" not in tree:
        return "celo2"
    try:
        weight = tree["rnn_params"]["linear_2"]["w"]
        return {18: "celo", 30: "velo"}.get(len(weight))
    except (KeyError, TypeError):
        return None


def _convert(name: str, tree: _Tree) -> tuple[Any, list[np.ndarray]]:
    """The constructor with the file's sizes, and the arrays in the order of its leaves."""
    mlp = tree["ff_mod_stack"]["~"]
    outputs = 1 if name == "celo2" else 2
    # The file has the first layer's weights in 14 blocks, one for each group of inputs.
    first = np.concatenate([mlp[f"w0__{i}"] for i in range(14)], -2)
    arrays = [first.mT, mlp["b0"], mlp["w1"].mT, mlp["b1"]]
    arrays += [mlp["w2"][..., :outputs].mT, mlp["b2"][..., :outputs]]
    if "w3" in mlp:
        raise ValueError("its MLP has more than two hidden layers")
    if name == "celo2":
        return functools.partial(Celo2, width=first.shape[-1]), arrays

    rnn = tree["rnn_params"]
    start = tree["lstm_init_state"]
    width = start["cell"].shape[-1]
    bank_size, *_, mlp_width = first.shape
    # Haiku's gates come in another order than Equinox's, and it adds one to the forget gate.
    order = np.arange(4 * width).reshape(4, -1)[[0, 2, 1, 3]].ravel()
    gates = rnn["rnn/linear"]["w"].T[order]
    bias = rnn["rnn/linear"]["b"][order]
    step_size, controls = rnn["step_size"], rnn["rnn_to_controls"]
    heads = [step_size, controls] if name == "velo" else [step_size]
    # The authors' first linear layer is computed and then overwritten, so it is left out.
    scheduler = []
    for layer in ("linear_1", "linear_2"):
        scheduler += [rnn[layer]["w"].T, rnn[layer]["b"]]
    input_weights, hidden_weights = np.split(gates, 2, 1)
    forget_bias = np.repeat(np.array([0, 1, 0, 0], np.float32), width)
    scheduler += [input_weights, hidden_weights, bias + forget_bias]
    scheduler += [np.concatenate([head[key].T for head in heads]) for key in ("w", "b")]
    scheduler += [np.concatenate([start["hidden"], start["cell"]])]
    if name == "celo":
        return functools.partial(Celo, mlp_width, width), [x.squeeze(0) for x in arrays] + scheduler
    scale = 100.0 if (width, bank_size) == (512, 256) else 1.0
    build = functools.partial(VeLO, mlp_width, width, bank_size, bank_scale=scale)
    return build, arrays + scheduler
