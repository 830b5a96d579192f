"""The second pretrained optimizer for PyTorch. It imports no JAX.

It is `lopt.optimizers.soap` written again, with the same names, and it reads the same weights. That
package explains the method. Here every tensor has a first axis over a *stack*: the matrices of all
the parameters of one group that have one shape, which are updated by batched products.
"""

import ast
import io
import math
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lopt._internal.checks import check_count, check_positive
from lopt._internal.paths import match_path, match_paths
from lopt._internal.records import MODULE_FORMAT, checksum, read_record
from lopt.storage.shipped import shipped_optimizers

__all__ = ["Pretrained"]

_State = dict[str, Tensor]
_SIDES = "left", "right"
# The least and the greatest rate, momentum, memory, mix, power and damping.
_KNOB_RANGES = (-1.5, -2.5, -1.5, -3.0, -2.0, -3.0), (2.0, 1.0, 4.5, 3.0, 2.0, 3.0)


class Pretrained(torch.optim.Optimizer):
    """`lopt.pretrained("v2")` as a PyTorch optimizer. It has no rate to tune.

    **Arguments:**

    - `params`: A module, which is best, since its embeddings and norms are then known; or named
        parameters, parameters, or groups of either. A group may set `axes` or the last four.
    - `num_steps`: The length of the run. It warms up and decays by itself, so it needs no
        scheduler. With `None` the run is open-ended until `cool_down` is called.
    - `axes`: Maps patterns of names to a letter for each axis, as for `lopt.SoapController`.
    - `weights`: The file of a `SoapController` that was meta-trained further. By default, v2's.
        Its own `axes`, `fine_tune`, `weight_decay` and `step_scale` hold unless you give others.
    - `fine_tune`: Whether the model is already trained, and so needs far shorter steps.
    - `weight_decay`: Decoupled, as in AdamW. It spares vectors, unless their group sets it.
    - `step_scale`, `lr`: Both multiply every update. `lr` is the one that schedulers write.
    """

    def __init__(
        self,
        params: Any,
        num_steps: int | None = None,
        *,
        axes: Mapping[str, str] | None = None,
        weights: str | Path | None = None,
        fine_tune: bool | None = None,
        weight_decay: float | int | None = None,
        step_scale: float | int | None = None,
        lr: float | int = 1.0,
    ):
        if num_steps is not None:
            check_count("num_steps", num_steps)
            num_steps = int(num_steps)  # A NumPy integer would make the saved state unsafe to load.
        table, defaults = _read_optimizer(
            Path(weights or shipped_optimizers()["v2"]).expanduser(),
            axes=None if axes is None else dict(axes),
            fine_tune=fine_tune,
            weight_decay=weight_decay,
            step_scale=step_scale,
        )
        self._holders = {}
        if isinstance(params, nn.Module):
            # An embedding that is tied to a head is still an embedding, so those come last.
            modules = sorted(params.modules(), key=lambda x: isinstance(x, nn.Embedding))
            self._holders = {p: module for module in modules for p in module.parameters(False)}
            params = params.named_parameters()
        super().__init__(params, defaults | {"lr": lr})
        del self._holders
        names = [name for group in self.param_groups for name in group["param_names"]]
        origin = f"The `axes` in {weights}" if axes is None else "`axes`"
        match_paths(names, defaults["axes"], lambda x: f"{origin} names {x!r}, not in {names}.")
        # What belongs to the whole run is kept with the first group, so that it is saved.
        run = _Timetable(0, num_steps, num_steps or 1000, 1 / (num_steps or 1000))
        self.param_groups[0] |= {"timetable": asdict(run), "weights": table.tolist(), "format": 1}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, which warm up by themselves and then follow the run's decay."""
        group: dict[str, Any] = self.defaults | param_group
        group.setdefault("decay_vectors", "weight_decay" in param_group)
        for name in "lr", "step_scale", "weight_decay":
            check_positive(name, float(group[name]), or_zero=True)
            group[name] = group[name] if isinstance(group[name], Tensor) else float(group[name])
        if 0 < group["lr"] <= 0.01:
            warnings.warn(
                f"`lr` is {float(group['lr'])}, but here it is a factor on steps that already have "
                "the right size, so the model will hardly move. Leave it out. If you do want such "
                "short steps, pass `step_scale`.",
                stacklevel=2,
            )
        if not isinstance(group["fine_tune"], bool):
            raise ValueError(f"`fine_tune` must be True or False, got {group['fine_tune']!r}.")
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        # PyTorch wants names in all groups or in none, so a parameter without one gets "".
        named = [x if isinstance(x, tuple) else ("", x) for x in given]
        holders = getattr(self, "_holders", {})
        group["readings"] = [_read(p, name, holders.get(p), group["axes"]) for name, p in named]
        if not isinstance(given, set):  # PyTorch refuses one, since it has no order.
            group |= {"params": named, "param_names": [name for name, _ in named]}
        super().add_param_group(group)

    def cool_down(self, steps_left: int) -> None:
        """Ends the run after so many more steps, with a linear decay."""
        check_count("steps_left", steps_left)
        run = _Timetable(**self.param_groups[0]["timetable"])
        self.param_groups[0]["timetable"] = asdict(run.ending_in(int(steps_left)))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Makes one update. A parameter with no gradient stays as it is."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        first = self.param_groups[0]
        if "timetable" not in first or any(
            len(group["params"]) != len(group.get("readings", ())) for group in self.param_groups
        ):
            raise ValueError("`param_groups` was edited. Add parameters with `add_param_group`.")
        run = _Timetable(**first["timetable"])
        for group in self.param_groups:
            stacks: dict[Any, list[Tensor]] = {}
            for p, (letters, is_table) in zip(group["params"], group["readings"], strict=True):
                if p.numel() and (p.grad is not None or self.state.get(p)):
                    stacks.setdefault((letters, is_table, p.shape, p.dtype, p.device), []).append(p)
            for (letters, is_table, *_, device), params in stacks.items():
                with torch.autocast(device.type, enabled=False):
                    self._update_stack(params, letters, is_table, group, run)
        first["timetable"] = asdict(run.advance())
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state. Unlike PyTorch's own method, it keeps float32 for narrower parameters."""
        if state_dict["param_groups"][0].get("format") != 1:
            raise ValueError("This is the state of another optimizer, or of a newer lopt's.")
        given = []

        def restore(_: Any) -> None:
            for saved, group in zip(given[0]["param_groups"], self.param_groups, strict=True):
                for number, p in zip(saved["params"], group["params"], strict=True):
                    if state := given[0]["state"].get(number):
                        self.state[p] = {key: x.to(p.device, copy=True) for key, x in state.items()}

        # These run next to the loading itself, within any hooks of the user's.
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: given.append(final)),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _update_stack(
        self, params: list[Tensor], letters: str, is_table: bool, group: dict, run: "_Timetable"
    ) -> None:
        order = sorted(range(len(letters)), key=lambda axis: "src".index(letters[axis]))
        views = [p.permute(order) for p in params]
        sizes = [
            math.prod(n for n, x in zip(params[0].shape, letters, strict=True) if x == letter)
            for letter in "src"
        ]
        grad = params[0].new_empty((len(params), *views[0].shape), dtype=torch.float32)
        for row, p in zip(grad, params, strict=True):
            row.zero_() if p.grad is None else row.copy_(p.grad.to_dense().permute(order))
        grad = grad.view(-1, *sizes[1:])
        state = self._stacked_state(params, sizes, is_table)

        scale = torch.cat([_rms(view.reshape(sizes).float()) for view in views]) + 0.01
        weights = grad.new_tensor(self.param_groups[0]["weights"])
        knobs = _choose_knobs(weights, state, scale, is_table, run)
        uphill, is_used, measurements = _find_uphill(grad, state, knobs, run)
        _extend_history(state, knobs, measurements, is_used, run)

        factor = 0.028 * run.remaining() / math.sqrt(run.horizon / 1000)
        factor *= float(group["lr"]) * group["step_scale"]
        if group["fine_tune"]:
            factor *= 0.09 if len(letters.replace("s", "")) > 3 else 0.03
        warm_up = (state["num_used"].float() / 20).clamp(max=1)
        rates = (factor * is_used * warm_up * scale.sqrt() * knobs[:, 0].exp()).view(
            len(params), -1
        )
        decay = group["weight_decay"] if "c" in letters or group["decay_vectors"] else 0
        for view, direction, rate in zip(views, uphill.split(sizes[0]), rates, strict=True):
            if decay:
                direction.add_(view.reshape(sizes), alpha=decay)
            view.sub_(direction.mul_(rate[:, None, None]).view(view.shape))

    def _stacked_state(self, params: list[Tensor], sizes: list[int], is_table: bool) -> _State:
        """The state of a stack. Each parameter's is a view of it, so it is joined only once."""
        stacks, key = vars(self).setdefault("_stacks", {}), tuple(map(id, params))
        means = [self.state[p].get("mean") for p in params]
        if key in stacks and all(x is not None and x._base is stacks[key]["mean"] for x in means):
            return stacks[key]
        for stale in [other for other in stacks if set(other) & set(key)]:
            del stacks[stale]
        states = [self.state[p] or _init_state(sizes, is_table, p.device) for p in params]
        if any(list(state["mean"].shape) != sizes for state in states):
            raise ValueError("The state that was loaded is for parameters of other shapes.")
        stacks[key] = {name: torch.cat([state[name] for state in states]) for name in states[0]}
        for i, p in enumerate(params):
            self.state[p] = {name: x.split(sizes[0])[i] for name, x in stacks[key].items()}
        return stacks[key]


def _read_optimizer(path: Path, **given: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """A saved `SoapController`'s weights, and its settings wherever none is `given`."""
    data, manifest = path.read_bytes(), path.with_name(f"{path.name.removesuffix('.eqx')}.json")
    if not manifest.exists():
        raise ValueError(f"{path} has no {manifest.name} with its settings. Use `lopt.save`.")
    types = {"class": str, "settings": dict, "leaves": list, "sha256": str}
    record = read_record(manifest, *MODULE_FORMAT, types)
    if record["class"] != "SoapController" or record["sha256"] != checksum(data):
        raise ValueError(f"{path} is not the .eqx file of a SoapController, or was altered.")
    file = io.BytesIO(data)
    arrays = {leaf["path"]: np.lib.format.read_array(file) for leaf in record["leaves"]}

    def saved(name: str) -> Any:
        """A setting is kept as text, unless it was given as an array."""
        array = arrays.get(f".array_settings[{name!r}]")
        return ast.literal_eval(record["settings"][f".{name}"]) if array is None else array.item()

    settings = {name: saved(name) if value is None else value for name, value in given.items()}
    has_mask = record["settings"].get(".mask") != "None"
    if has_mask and settings["weight_decay"] and given["weight_decay"] is None:
        raise ValueError(
            f"{path} decays the weights that its `mask` chooses in a JAX model. Pass "
            "`weight_decay=0`, and set it again in the groups of parameters that are to decay."
        )
    return arrays[".weights"], settings | {"axes": dict(settings["axes"])}


def _read(p: Tensor, name: str, holder: Any, axes: Mapping[str, str]) -> tuple[str, bool]:
    """A letter for each axis, and whether the parameter is an embedding."""
    if not isinstance(p, Tensor):
        raise TypeError(f"`params` must hold tensors, got a {type(p).__name__}.")
    if p.is_complex() or hasattr(p, "device_mesh") or nn.parameter.is_lazy(p):
        raise ValueError(
            "Pretrained takes no complex parameters, DTensors, or unbuilt lazy layers."
        )
    *_, layer, own = "", *name.lower().split(".")
    kind = layer if holder is None else type(holder).__name__.lower()
    tables = r"(^|_)emb(ed)?(_tokens|_positions|_in)?$|embedding(s|bag)?$|^w[tp]e$|^shared$"
    is_table = isinstance(holder, nn.Embedding) or (own == "weight" and re.search(tables, kind))
    if own == "bias" or re.search(r"norm(\d+d?)?$|^ln(_|\d|$)", kind):
        letters = "r" * p.ndim
    else:
        letters = "rcccc"[: p.ndim] if "conv" in kind and p.ndim < 6 else _guess_letters(p.shape)
    if (pattern := match_path(name, axes)) is not None:
        letters = axes[pattern]
    if not re.fullmatch(f"[src]{{{p.ndim}}}", letters):
        raise ValueError(f"`axes` must give {name} {p.ndim} of the letters s, r and c.")
    return letters, bool(is_table) and p.ndim == 2


def _guess_letters(shape: tuple[int, ...]) -> str:
    """A first axis that is short stacks layers, unless the tensor looks like a kernel."""
    is_kernel = len(shape) > 3 and len(set(shape[2:])) == 1 and shape[2] <= max(shape[:2])
    if len(shape) > 2 and not is_kernel and shape[0] <= min(shape[1], shape[-1]):
        return "s" + _guess_letters(shape[1:])
    return "r".ljust(len(shape), "c")[: len(shape)]


@dataclass(frozen=True)
class _Timetable:
    """Where the run stands. An open-ended one has no `end`, and behaves as if it were halfway."""

    step: int
    end: int | None
    horizon: float | int
    slope: float

    def steps_left(self) -> float | int:
        return math.inf if self.end is None else max(self.end - self.step, 1)

    def remaining(self) -> float:
        return 1 - self.step / self.horizon if self.end is None else self.slope * self.steps_left()

    def advance(self) -> "_Timetable":
        horizon = max(self.horizon, 2 * self.step + 2) if self.end is None else self.horizon
        return _Timetable(self.step + 1, self.end, horizon, self.slope)

    def ending_in(self, left: int) -> "_Timetable":
        horizon = max(2 * self.step, self.step + left) if self.end is None else self.horizon
        remaining = _Timetable(self.step, self.end, horizon, self.slope).remaining()
        if horizon < self.horizon and self.step:
            remaining = min(remaining, self.remaining() * math.sqrt(horizon / self.horizon))
        return _Timetable(self.step, self.step + left, horizon, remaining / left)


def _init_state(sizes: list[int], is_table: bool, device: torch.device) -> _State:
    def zeros(*shape: int) -> Tensor:
        return torch.zeros(sizes[0], *shape, dtype=torch.float32, device=device)

    _, rows, columns = sizes
    state = {"mean": zeros(rows, columns), "peak": zeros(), "recent": zeros(), "knobs": zeros(6)}
    state["num_used"] = zeros().long()
    state["averages"] = zeros(6) + state["peak"].new_tensor([0, 0, 1, 0.7, 0, 0])
    limit = min(max(2 * min(rows, columns), 800), 8192) if min(rows, columns) > 1 else 0
    is_rotated = rows <= limit and not is_table, columns <= limit
    if not any(is_rotated):
        return state | {"squares": zeros(rows, columns)}
    for side, size, rotates in zip(_SIDES, (rows, columns), is_rotated, strict=True):
        state[side] = zeros(size, size) if rotates else zeros(size)
        if rotates:
            state[f"{side} basis"] = torch.diag_embed(zeros(size) + 1)
    return state


def _choose_knobs(
    weights: Tensor, state: _State, scale: Tensor, is_table: bool, run: _Timetable
) -> Tensor:
    """Maps sixteen facts about each matrix to its six knobs, within limits that keep it safe."""
    agreement, repetition, density, evenness, long_agreement, past_rate = state["averages"].T
    (short, long), progress = sorted(state["mean"].shape[1:]), 1 - run.remaining()
    shared = [2, 1.5 * (short == 1), 2 * is_table]
    shared += [
        math.log(min(max(short, 4), 160) / 24) * (short > 1),
        math.log(min(max(long, 8), 256) / 48),
    ]
    shared += [max(2 * progress - 1, -1), 2 * math.exp(-20 * max(progress, 0)), 2 * progress**6]
    shared += [math.log(min(max(run.horizon, 100), 3000) / 500)]
    own = [
        (scale / 0.15).log().clamp(-2, 2.5),
        (0.35 * (state["recent"] + 1e-6).log() + 0.7).clamp(-2, 1),
        *(2 * x / (x.abs() + 0.04) for x in (agreement, long_agreement)),
        (-1.5 * (density + 1e-6).log()).clamp(0, 6),
        (5 * (evenness - 0.7)).clamp(-2, 2) * (short > 1),
        (0.5 * past_rate).clamp(-1.5, 1.5),
    ]
    inputs = torch.cat([scale.new_tensor(shared).expand(len(scale), -1), torch.stack(own, 1)], 1)
    wanted = (weights * inputs[:, None]).sum(2)
    bound = torch.where(wanted < 0, *scale.new_tensor(_KNOB_RANGES))
    knobs = bound * torch.tanh(wanted / bound)
    # While each gradient nearly repeats the last, only a higher rate is kept.
    stuck = ((repetition - 0.35) / 0.1).clamp(0, 1)
    faded = knobs * ((0.3 - agreement) / 0.15).clamp(min=0).minimum(1 - stuck)[:, None]
    rate = knobs[:, 0].maximum(faded[:, 0])
    faded[:, 0] = rate + stuck * (_KNOB_RANGES[1][0] - rate)
    forget = (1 / (state["num_used"].float() + 1)).clamp(min=0.05)
    return state["knobs"].lerp(faded, forget[:, None])


def _extend_history(
    state: _State, knobs: Tensor, measurements: list[Tensor], is_used: Tensor, run: _Timetable
) -> None:
    latest = torch.stack([*measurements, measurements[0], knobs[:, 0]], 1)
    forget = knobs.new_tensor([0.05] * 4 + [min(15 / run.horizon, 0.05)] * 2)
    for name, new in ("averages", state["averages"].lerp(latest, forget)), ("knobs", knobs):
        state[name].copy_(new.where(is_used[:, None], state[name]))


def _find_uphill(
    grad: Tensor, state: _State, knobs: Tensor, run: _Timetable
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Adam's direction in the eigenbases, whether each gradient was used, and four measurements."""
    _, momentum, memory, mix, power, damping = knobs.T[..., None, None]
    is_used, rescale = _admit(grad, state)
    is_large = min(grad.shape[1:]) >= 256
    spacing = (2 if run.step < 120 else 4) if is_large else 1
    sample = (..., *[slice(None, None, 5 if is_large else 1)] * 2)
    density = (grad[sample] != 0).float().mean((1, 2))
    bases = [state.get(f"{side} basis") for side in _SIDES]
    rotated = _change_bases(grad, *bases)

    forget_memory = torch.sigmoid(-math.log(19) - memory)
    forget_mean = torch.sigmoid(-math.log(9) - momentum).maximum(forget_memory)
    forget_mean = forget_mean.clamp(min=1 / (1 + run.steps_left() / 2))
    used, count = is_used[:, None, None], state["num_used"][:, None, None]
    new_mean, new_memory = (used * _share(x, count) for x in (forget_mean, forget_memory))
    earlier, latest = state["mean"][sample] * rescale, rotated[sample].clone()
    state["mean"].mul_((1 - new_mean) * rescale).addcmul_(rotated, new_mean)
    keep, damping = (1 - new_memory) * rescale**2, 1e-6 * (2 * damping).exp()
    if "squares" in state:
        state["squares"].mul_(keep).addcmul_(rotated.square(), new_memory)
        level = state["squares"].mean((1, 2), keepdim=True)
        level = torch.where(level > 0, level + 1e-30, 1)
        relative = state["squares"] / level + damping
        factors, evenness = [level.rsqrt() * relative.rsqrt()], relative.sqrt().mean((1, 2))
        whitener = factors[0][sample]
    else:
        _update_covariances(rotated, state, keep, new_memory, spacing * (run.step % spacing == 0))
        spectra = [_eigenvalues(state, side) for side in _SIDES]
        left, right = (level**-0.25 * (x + damping).rsqrt() for level, x in spectra)
        whitener = left[sample] * right[sample]
        factors = [
            w * (x + 0.01) ** (power / 16) for w, (_, x) in zip((left, right), spectra, strict=True)
        ]
        evenness = torch.stack([(x + damping).sqrt().mean((1, 2)) for _, x in spectra]).mean(0)
    direction = rotated.lerp_(state["mean"], torch.sigmoid(math.log(9) - mix))
    for factor in factors:
        direction.mul_(factor)
    uphill = _change_bases(direction, *(None if basis is None else basis.mT for basis in bases))
    if "squares" not in state and (run.step < 4 or (run.step + 1) % (10 * spacing) == 0):
        _refresh(state, 0.1 / (run.step + 1) ** 2 + 1e-7)
    agreement = _correlate(whitener * latest, whitener * earlier)
    return uphill, is_used, [agreement, _correlate(latest, earlier), density, evenness]


def _admit(grad: Tensor, state: _State) -> tuple[Tensor, Tensor]:
    """Clips the gradients in place, in units of the largest so far; zeroes any that is not finite.

    It returns whether each is used, and the factor that takes the moments to the new units.
    """
    largest = grad.amax((1, 2)).maximum(-grad.amin((1, 2)))
    unit = _rms(grad.div_(largest[:, None, None]).nan_to_num_(0, 0, 0))
    is_used = (largest * unit).isfinite() & (largest * unit > 1e-37)
    size, count = torch.where(is_used, largest * unit, 1), state["num_used"]
    old_peak = torch.where(count == 1, state["peak"].minimum(4 * size), state["peak"])
    clipped = size.minimum(4 * old_peak * (state["recent"] + 1e-30).sqrt()).where(count > 0, size)
    peak = old_peak.maximum(clipped.clamp(min=1e-37))
    rescale, relative = torch.where(is_used, old_peak / peak, 1), clipped / peak
    count += is_used
    share = is_used * _share(torch.full_like(size, 0.1), count)
    state["recent"].mul_(rescale**2).lerp_(relative**2, share)
    state["peak"].copy_(peak.where(is_used, state["peak"]))
    grad.mul_(torch.where(is_used, relative / unit, 0)[:, None, None])
    return is_used, rescale[:, None, None]


def _eigenvalues(state: _State, side: str) -> tuple[Tensor, Tensor]:
    """The eigenvalues' mean, and each over that mean, shaped to multiply the rows or columns."""
    values = state[side] if state[side].ndim == 2 else state[side].diagonal(0, 1, 2)
    values = torch.where((values > 0).any(1, keepdim=True), values + 1e-30, 1)
    mean = values.mean(1)[:, None, None]
    return mean, values.unsqueeze(2 if side == "left" else 1) / mean


def _update_covariances(
    rotated: Tensor, state: _State, keep: Tensor, add: Tensor, steps: int
) -> None:
    """Whitens each side by the other. Off the diagonals, this gradient stands for `steps` steps."""
    right, left = (1 / (_eigenvalues(state, side)[1] + 1e-3) for side in _SIDES)
    squares = rotated.square()
    diagonals = (squares @ left.mT)[:, :, 0], (right.mT @ squares)[:, 0]
    for side, weights, diagonal in zip(_SIDES, (left, right), diagonals, strict=True):
        covariance, share = state[side], add / weights[0].numel()
        if covariance.ndim == 2:
            covariance.mul_(keep[:, 0]).add_(share[:, 0] * diagonal)
            continue
        exact = keep[:, 0] * covariance.diagonal(0, 1, 2) + share[:, 0] * diagonal
        covariance.mul_(keep)
        if steps:
            weighted = torch.mul(rotated, steps * share * weights, out=squares)
            covariance.baddbmm_(
                *((weighted, rotated.mT) if side == "left" else (weighted.mT, rotated))
            )
        covariance.diagonal(0, 1, 2).copy_(exact)


def _refresh(state: _State, shift: float) -> None:
    """Takes one step of the QR algorithm on each side, and carries the moments to the new bases."""
    turns: dict[str, Tensor | None] = {"left": None, "right": None}
    for side in (side for side in _SIDES if f"{side} basis" in state):
        covariance, basis = state[side], state[f"{side} basis"]
        shifted = covariance / (covariance.diagonal(0, 1, 2).mean(1)[:, None, None] + 1e-30)
        values = shifted.diagonal(0, 1, 2).add_(shift)
        order = torch.argsort(-torch.round(4 * values.log()), stable=True)
        new = torch.linalg.qr(basis @ shifted.take_along_dim(order[:, None], 2)).Q
        turn = turns[side] = basis.mT @ new
        covariance.copy_(turn.mT @ covariance @ turn).diagonal(0, 1, 2).abs_()
        basis.copy_(new)
    state["mean"].copy_(_change_bases(state["mean"], *turns.values()))


def _change_bases(matrices: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    matrices = matrices if left is None else left.mT @ matrices
    return matrices if right is None else matrices @ right


def _rms(matrices: Tensor) -> Tensor:
    # Row by row, since PyTorch's norm of a million numbers loses several digits.
    return matrices.norm(dim=2).square().mean(1).div(matrices.shape[2]).sqrt()


def _correlate(latest: Tensor, earlier: Tensor) -> Tensor:
    return (latest * earlier).mean((1, 2)) / ((latest**2 + earlier**2).mean((1, 2)) + 1e-12)


def _share(forget: Tensor, count: Tensor) -> Tensor:
    """The weight of the newest of `count` values in a running mean, with Adam's correction."""
    return forget / -torch.expm1(count.clamp(min=1) * torch.log1p(-forget))
