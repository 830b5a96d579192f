"""Reads a PyTorch parameter as a stack of matrices: by its layer, else its name, else its shape."""

import gc
import re
from collections.abc import Mapping

from torch import Tensor, nn

from lopt._internal.paths import match_path
from lopt.features.tensor_layout import TensorLayout, guess_letters

Owners = dict[Tensor, tuple[nn.Module, str]]

# What the name or the class of a layer matches, in lower case, if it is an embedding or a norm.
_TABLE = r"(^|_)emb(ed)?(_tokens|_positions|_in)?$|embedding(s|bag)?$|^w[tp]e$|^shared$"
_NORM = r"norm(\d+d?)?$|^ln(_|\d|$)"


def find_owners() -> Owners:
    """The layer that holds each parameter in this process, and the parameter's name there.

    A parameter does not know its layer, and `model.parameters()` and most trainers hand over no
    more than the parameters. So the layers are found through the garbage collector, because an
    embedding that is taken for an ordinary matrix upsets the whole model's rates.
    """
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    # An embedding that is tied to a head is still an embedding, so those come last.
    modules.sort(key=lambda module: isinstance(module, nn.Embedding))
    return {
        p: (module, name)
        for module in modules
        for name, p in vars(module).get("_parameters", {}).items()
        if p is not None
    }


def infer_layout(p: Tensor, name: str, owners: Owners, axes: Mapping[str, str]) -> TensorLayout:
    """The layout of a parameter, whose `name` may be empty. A match in `axes` overrides all."""
    _check(p)
    if p in owners:
        owner, own_name = owners[p]
        reason = type(owner).__name__
        kind = reason.lower()
    else:
        # In "encoder.norm.weight", the kind of layer is "norm" and the own name is "weight".
        layer_path, _, own_name = name.lower().rpartition(".")
        kind = layer_path.split(".")[-1]
        owner, reason = None, "its name"
    is_named_table = own_name == "weight" and re.search(_TABLE, kind) is not None
    is_table = (isinstance(owner, nn.Embedding) or is_named_table) and p.ndim == 2
    is_guess = False
    if own_name == "bias" or re.search(_NORM, kind):
        letters = "r" * p.ndim
    elif "conv" in kind and p.ndim < 6:
        letters = "rcccc"[: p.ndim]
    elif is_table or (owner is not None and p.ndim < 3):
        letters = "rc"[: p.ndim]
    else:
        letters, reason, is_guess = guess_letters(p.shape), "its shape", True
    pattern = match_path(name, axes)
    if pattern is not None:
        letters, reason, is_guess = axes[pattern], f"axes[{pattern!r}]", False
    if len(letters) != p.ndim:
        raise ValueError(f"`axes` must give {name} {p.ndim} of the letters s, r and c.")
    # GPT-2's `Conv1D` is a linear layer that has its inputs first.
    rows_are_outputs = not (is_table or (kind.endswith("conv1d") and p.ndim == 2))
    return TensorLayout(tuple(p.shape), letters, reason, is_table, is_guess, rows_are_outputs)


def _check(p: Tensor) -> None:
    if p.is_complex() or nn.parameter.is_lazy(p):
        raise ValueError("This optimizer takes no complex parameters, and no unbuilt lazy layers.")
    if hasattr(p, "_fsdp_flattened") or hasattr(p, "_is_flat_param"):
        raise ValueError(
            "`FullyShardedDataParallel` flattens the parameters, which hides their matrices. Shard "
            "the model with FSDP2's `torch.distributed.fsdp.fully_shard` instead."
        )
