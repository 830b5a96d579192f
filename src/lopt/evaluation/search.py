"""Searches a built-in baseline's settings, and records what was chosen for any baseline.

Every combination would take several hundred runs. So the search first tries all the rates. It then
changes one other setting at a time. For each value it searches the rates again, since a setting
such as weight decay moves the best rate. At the end it tries values between the best and its
neighbours.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from lopt.evaluation.baselines import Baseline, BuiltInBaseline
from lopt.evaluation.tuning import Trials, means_with_neighbours
from lopt.storage.comparison_file import TuningResult

# A baseline's own rates are continued for six decades past either end.
_NUM_EXTRA_RATES = 12
_RATE_RATIO = math.sqrt(10)


def find_best(
    baseline: Baseline | BuiltInBaseline,
    trials: Trials,
    measure: str,
    rates: Sequence[float] | None,
    refine: int,
    start: Any = None,
) -> Any:
    """Searches for the setting with the lowest score by `measure`.

    For a user's `Baseline`, it tries the whole grid. For a built-in one, any setting that `trials`
    has run can win, even one from an earlier search. `rates` replace the baseline's own. With a
    `start`, the search begins from that setting, and does not try every rate.
    """
    if isinstance(baseline, Baseline):
        return min(baseline.settings, key=lambda setting: trials.score(setting, measure))
    first_settings = [start] if start else map(baseline.setting, rates or baseline.rates)
    for setting in first_settings:
        trials.score(setting, measure)
    rate_grid = rates or _extend_rates(baseline.rates)
    _search_rates(trials, trials.best(measure), rate_grid, measure)

    # Weight decay is there for held-out loss, so its many values are tried only for that.
    choices = {
        name: values
        for name, values in baseline.choices.items()
        if name != "weight_decay" or measure == "valid"
    }
    for name, values in choices.items():
        for value in values:
            _search_rates(trials, trials.best(measure) | {name: value}, rate_grid, measure)
    for _ in range(refine):
        best = trials.best(measure)
        if "weight_decay" in choices and best["weight_decay"]:
            tried = [x["weight_decay"] for x in trials.settings if x["weight_decay"]]
            for decay in means_with_neighbours(best["weight_decay"], tried):
                trials.score(best | {"weight_decay": decay}, measure)
        best = trials.best(measure)
        _search_rates(trials, best, rate_grid, measure)
        best = trials.best(measure)
        tried = [setting["rate"] for setting in _along_first_axis(trials, best)]
        for rate in means_with_neighbours(best["rate"], tried):
            trials.score(best | {"rate": rate}, measure)
    return trials.best(measure)


def describe_tuning(
    baseline: Baseline | BuiltInBaseline, trials: Trials, best: Any, measure: str
) -> TuningResult:
    """Records the chosen setting, and the score at each rate with its other values held fixed.

    A setting's first value is taken to be its rate, if it is a positive number in every such trial.
    Otherwise no rates are recorded.
    """
    rate_sweep = _along_first_axis(trials, best)
    has_rate = all(_is_positive(_first_value(setting)) for setting in rate_sweep)
    rate_sweep = sorted(rate_sweep, key=_first_value) if has_rate else []
    scores = [trials.score(setting, measure) for setting in rate_sweep]
    named = best if isinstance(best, Mapping) else {"setting": best}
    return TuningResult(
        description="its own grid" if isinstance(baseline, Baseline) else baseline.description,
        rate=float(_first_value(best)) if has_rate else None,
        rates=[float(_first_value(setting)) for setting in rate_sweep],
        scores=[score if math.isfinite(score) else math.nan for score in scores],
        setting={str(name): _as_json_value(value) for name, value in named.items()},
    )


def tuning_warnings(
    baseline: Baseline | BuiltInBaseline, trials: Trials, best: Any, measure: str
) -> list[str]:
    """Says why a baseline may be weaker than it could be, if there is a reason to think so."""
    name = baseline.name
    if trials.score(best, measure) == math.inf:
        return [f"{name} diverged on some seed at every rate, so it is not tuned. Try lower rates."]
    if isinstance(best, Mapping):
        keys = list(best) if isinstance(baseline, Baseline) else ["rate"]
        axes = {key: (best[key], [x.get(key) for x in trials.settings]) for key in keys}
    else:
        axes = {"setting": (best, trials.settings)}
    warnings = []
    for index, (key, (chosen, tried)) in enumerate(axes.items()):
        if not all(isinstance(value, Real) for value in tried):
            continue
        # Two values of a later setting are a choice, such as on or off, and not a range.
        count = len(set(tried))
        is_first = index == 0
        is_range = count >= (2 if is_first else 3)
        if is_first and count == 1 and (key == "rate" or len(trials.settings) == 1):
            warnings.append(f"{name} was given a single {key}, so it is not tuned.")
        elif is_range and chosen in (min(tried), max(tried)) and chosen != 0:
            beyond = "lower" if chosen == min(tried) else "higher"
            warnings.append(
                f"{name}'s best {key}, {chosen:.3g}, is at the edge of its grid. A {beyond} one "
                "may do better."
            )
    return warnings


def _extend_rates(rates: Sequence[float]) -> list[float]:
    """Adds geometrically spaced rates below and above `rates`, which must be ascending."""
    factors = [_RATE_RATIO ** (1 + power) for power in range(_NUM_EXTRA_RATES)]
    lower = [rates[0] / factor for factor in factors]
    higher = [rates[-1] * factor for factor in factors]
    return sorted([*rates, *lower, *higher])


def _search_rates(
    trials: Trials, setting: dict[str, Any], rate_grid: Sequence[float], measure: str
) -> None:
    """Searches the ascending `rate_grid` for a local minimum of the score, recorded in `trials`.

    It starts at the rate nearest to that of `setting`, and lowers it while the runs diverge. It
    then moves up, and then down, for as long as the score falls.
    """

    def score(index: int) -> float:
        return trials.score(setting | {"rate": rate_grid[index]}, measure)

    index = min(range(len(rate_grid)), key=lambda i: abs(math.log(rate_grid[i] / setting["rate"])))
    while index > 0 and score(index) == math.inf:
        index -= 1
    for step in 1, -1:
        while 0 <= index + step < len(rate_grid) and score(index + step) < score(index):
            index += step
    score(index)  # The loops may not have run this rate, if the grid has no other.


def _first_value(setting: Any) -> Any:
    return next(iter(setting.values()), None) if isinstance(setting, Mapping) else setting


def _along_first_axis(trials: Trials, best: Any) -> list[Any]:
    """The settings that were tried, and differ from `best` in their first value alone."""

    def others(setting: Any) -> str:
        return repr(list(setting.items())[1:]) if isinstance(setting, Mapping) else ""

    return [setting for setting in trials.settings if others(setting) == others(best)]


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _as_json_value(value: Any) -> float | str:
    """A setting's value as JSON can hold it."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    return float(value) if is_number else str(getattr(value, "__name__", value))
