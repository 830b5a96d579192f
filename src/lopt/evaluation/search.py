"""Searches a built-in baseline's settings, and records what was chosen for any baseline.

Every combination would take several hundred runs. So the search first tries all the rates. It then
changes one other setting at a time, and for each value it walks along the rates to the best, since
a setting such as weight decay moves that. At the end it looks between the values next to the best.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from lopt.evaluation.baselines import Baseline, BuiltInBaseline
from lopt.evaluation.tuning import Trials, means_with_neighbours
from lopt.storage.comparison_file import TuningResult

# A baseline's own rates are continued for six decades past either end.
_ADDED_RATES, _RATIO = 12, math.sqrt(10)


def find_best(
    baseline: Baseline | BuiltInBaseline,
    trials: Trials,
    measure: str,
    rates: Sequence[float] | None,
    refine: int,
    start: Any = None,
) -> Any:
    """The best setting that is found for `measure`. Any run that `trials` has made can win.

    `rates` replace a built-in baseline's own. With a `start`, its search begins from that setting,
    and does not try every rate.
    """
    if isinstance(baseline, Baseline):
        return min(baseline.settings, key=lambda setting: trials.score(setting, measure))
    for setting in [start] if start else map(baseline.setting, rates or baseline.rates):
        trials.score(setting, measure)
    ladder = rates or _continued(baseline.rates)
    _walk_along_rates(trials, trials.best(measure), ladder, measure)

    # Weight decay is there for held-out loss, so its many values are tried only for that.
    choices = {
        k: x for k, x in baseline.choices.items() if k != "weight_decay" or measure == "valid"
    }
    for name, values in choices.items():
        for value in values:
            _walk_along_rates(trials, trials.best(measure) | {name: value}, ladder, measure)
    for _ in range(refine):
        best = trials.best(measure)
        if "weight_decay" in choices and best["weight_decay"]:
            tried = [x["weight_decay"] for x in trials.settings if x["weight_decay"]]
            for decay in means_with_neighbours(best["weight_decay"], tried):
                trials.score(best | {"weight_decay": decay}, measure)
        best = trials.best(measure)
        _walk_along_rates(trials, best, ladder, measure)
        best = trials.best(measure)
        tried = [setting["rate"] for setting in _along_first_axis(trials, best)]
        for rate in means_with_neighbours(best["rate"], tried):
            trials.score(best | {"rate": rate}, measure)
    return trials.best(measure)


def describe_tuning(
    baseline: Baseline | BuiltInBaseline, trials: Trials, best: Any, measure: str
) -> TuningResult:
    """What was chosen, with the scores along the first setting, if that is a positive number."""
    line = _along_first_axis(trials, best)
    has_rate = all(_is_positive(_first_value(setting)) for setting in line)
    line = sorted(line, key=_first_value) if has_rate else []
    scores = [trials.score(setting, measure) for setting in line]
    named = best if isinstance(best, Mapping) else {"setting": best}
    return TuningResult(
        description="its own grid" if isinstance(baseline, Baseline) else baseline.description,
        rate=float(_first_value(best)) if has_rate else None,
        rates=[float(_first_value(setting)) for setting in line],
        scores=[score if math.isfinite(score) else math.nan for score in scores],
        setting={str(name): _as_plain(value) for name, value in named.items()},
    )


def find_doubts(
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
    doubts = []
    for index, (key, (chosen, tried)) in enumerate(axes.items()):
        if not all(isinstance(value, Real) for value in tried):
            continue
        # Two values of a later setting are a choice, such as on or off, and not a range.
        count, is_first = len(set(tried)), index == 0
        if is_first and count == 1 and (key == "rate" or len(trials.settings) == 1):
            doubts.append(f"{name} was given a single {key}, so it is not tuned.")
        elif count > 2 - is_first and chosen in (min(tried), max(tried)) and chosen != 0:
            beyond = "lower" if chosen == min(tried) else "higher"
            doubts.append(
                f"{name}'s best {key}, {chosen:.3g}, is at the edge of its grid. A {beyond} one "
                "may do better."
            )
    return doubts


def _continued(rates: Sequence[float]) -> list[float]:
    factors = [_RATIO ** (1 + power) for power in range(_ADDED_RATES)]
    return sorted([*rates, *(rates[0] / x for x in factors), *(rates[-1] * x for x in factors)])


def _walk_along_rates(
    trials: Trials, setting: dict[str, Any], ladder: Sequence[float], measure: str
) -> None:
    """Tries the rates of `ladder` from the nearest on, in whichever direction the score falls."""

    def score(index: int) -> float:
        return trials.score(setting | {"rate": ladder[index]}, measure)

    index = min(range(len(ladder)), key=lambda i: abs(math.log(ladder[i] / setting["rate"])))
    while index > 0 and score(index) == math.inf:
        index -= 1
    for step in 1, -1:
        while 0 <= index + step < len(ladder) and score(index + step) < score(index):
            index += step
    score(index)


def _first_value(setting: Any) -> Any:
    return next(iter(setting.values()), None) if isinstance(setting, Mapping) else setting


def _along_first_axis(trials: Trials, best: Any) -> list[Any]:
    """The settings that were tried, and differ from `best` in their first value alone."""

    def others(setting: Any) -> str:
        return repr(list(setting.items())[1:]) if isinstance(setting, Mapping) else ""

    return [setting for setting in trials.settings if others(setting) == others(best)]


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _as_plain(value: Any) -> float | str:
    """A setting's value as JSON can hold it."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    return float(value) if is_number else str(getattr(value, "__name__", value))
