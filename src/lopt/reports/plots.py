"""Draws a comparison's curves and a run's metrics, as the bytes of an SVG or a PNG.

Each figure is drawn in a style of its own and without pyplot. So it needs no window system, and
neither depends on the user's matplotlib settings nor changes them.
"""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lopt.reports.table import format_number, printable
from lopt.storage.comparison_file import ComparisonRecord, OptimizerResult, TaskResults

_MetricSeries = tuple[Sequence[float], Sequence[float]]

# Most colour-blind readers can tell these apart. A baseline keeps its colour from plot to plot.
_COLOURS = ("#0b62c4", "#cc3366", "#00a6c7", "#8a8a00", "#8a5a1e", "#101820")
_BASELINE_COLOURS = {
    "Adam": "#e08a00",
    "AdamW": "#b8430a",
    "SGD": "#7d8590",
    "Muon": "#1a9463",
    "SOAP": "#d57fc0",
    "K-FAC": "#8c6bb1",
    "Prodigy": "#5f9ea0",
    "Schedule-Free AdamW": "#b5a642",
}
_DASHES = ("-", "--", "-.", ":")
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa1aa",
    "axes.grid": True,
    "axes.labelcolor": "#424a53",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.xmargin": 0.01,
    "font.size": 9.5,
    "grid.color": "#e8ebef",
    "legend.edgecolor": "none",
    "lines.linewidth": 1.6,
    "svg.fonttype": "none",
    "svg.hashsalt": "lopt",
    "text.parse_math": False,  # A `$` in a user's name is a dollar sign.
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
}


def comparison_png(comparison: ComparisonRecord) -> bytes:
    """Every task's training curves, in a grid."""
    count = len(comparison.tasks)
    across = min(count, 2 if count <= 4 else 3)
    down = math.ceil(count / across)

    def draw(figure: Figure) -> None:
        for index, task in enumerate(comparison.tasks):
            axes = figure.add_subplot(down, across, index + 1)
            _draw_curves(axes, comparison, task, title=task.name)
        note = f"Moving averages, with their mean and range over {comparison.num_seeds} seeds."
        figure.supxlabel(note if comparison.num_seeds > 1 else "", color="#57606a", fontsize=8.5)

    return _render(draw, (6.4 * across, 4.0 * down + 0.2), "png")


def curves_svg(comparison: ComparisonRecord, task: TaskResults) -> bytes:
    """One task's training curves, with their range over the seeds."""

    def draw(figure: Figure) -> None:
        _draw_curves(figure.add_subplot(), comparison, task, "Training")

    return _render(draw, (6.4, 3.8))


def tuning_svg(comparison: ComparisonRecord, task: TaskResults) -> bytes:
    """Each baseline's score at every rate that was tried, with a dot on the chosen one."""

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot()
        scores = []
        for result, style in zip(task.results, _optimizer_styles(task.results), strict=True):
            tuning = result.tuning
            if tuning and tuning.rate:
                axes.plot(tuning.rates, tuning.scores, marker=".", ms=4, lw=1.1, **style)
                chosen = np.where(np.equal(tuning.rates, tuning.rate), tuning.scores, np.nan)
                axes.plot(tuning.rates, chosen, "o", ms=7, mec="white", color=style["color"])
                # The scores of rates that are far too high would hide the minimum, so they are left
                # out of view. The limit is set by the lowest rate, which barely trains the model.
                untrained = tuning.scores[0]
                ceiling = untrained + 2 * abs(untrained) if abs(untrained) > 0 else math.inf
                scores += [s for s in tuning.scores if s <= ceiling]
        axes.set(xscale="log", xlabel="Rate", title="Tuning")
        measure = "Validation" if comparison.measure == "valid" else comparison.measure.capitalize()
        axes.set_ylabel(f"{measure} loss")
        lowest, highest = axes.get_xlim()
        _label_log_axis(axes.xaxis, (1.0, 2.0, 5.0) if highest < 120 * lowest else (1.0,))
        _fit_y_axis(axes, np.array(scores))

    return _render(draw, (3.9, 3.8))


def metric_svg(title: str, x_label: str, series: Mapping[str, _MetricSeries | None]) -> bytes:
    """One metric of several runs. A run that lacks it is given as `None`, to keep its colour."""

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot()
        lines, shown = {}, []
        for index, (name, points) in enumerate(series.items()):
            if points is not None:
                lines[name], values = _draw_metric(axes, *points, _line_style(index))
                shown.append(values)
        axes.set(xlabel=x_label, title=_shorten(title))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        _fit_y_axis(axes, np.concatenate(shown))
        if len(series) > 1:
            axes.legend(list(lines.values()), [_shorten(name) for name in lines])

    return _render(draw, (5.15, 3.1))


def sweep_svg(
    title: str, key: str, values: Sequence[Any], lines: Mapping[str, Sequence[tuple[float, float]]]
) -> bytes:
    """A score's mean and standard error at each of a key's `values`, which are numbers or text."""

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot()
        are_text = isinstance(values[0], str)
        x = np.arange(len(values)) if are_text else np.array(values, float)
        order = np.argsort(x)
        drawn, shown = [], []
        for index, points in enumerate(lines.values()):
            mean, error = np.array(points)[order].T
            style: dict[str, Any] = _line_style(index) | ({"ls": ""} if are_text else {})
            drawn.append(axes.errorbar(x[order], mean, error, marker="o", ms=4, capsize=3, **style))
            shown += [mean, mean - error, mean + error]
        if x.min() > 0 and x.max() > 5 * x.min():
            axes.set_xscale("log")
        ticks = order[:: math.ceil(len(x) / 8)]
        axes.set_xticks(x[ticks], [_shorten(values[i]) if are_text else f"{x[i]:g}" for i in ticks])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.set(xlabel=_shorten(key), title=_shorten(title), xmargin=0.25 if are_text else 0.05)
        _fit_y_axis(axes, np.concatenate(shown))
        if any(lines):
            axes.legend(drawn, list(map(_shorten, lines)))

    return _render(draw, (5.15, 3.3))


def _draw_curves(axes: Axes, comparison: ComparisonRecord, task: TaskResults, title: str) -> None:
    """Draws each optimizer's mean and range over the seeds that did not diverge.

    If every seed diverged, their median is drawn dotted, and only its start is kept in view.
    """
    lines, labels = [], []
    shown = [np.empty(0)]  # The values that the y-axis must keep in view.
    for result, style in zip(task.results, _optimizer_styles(task.results), strict=True):
        curves, diverged = np.array(result.curves), np.array(result.diverged)
        style["marker"] = "o" if len(comparison.steps) == 1 else ""
        style["zorder"] = 2.5 if result.tuning else 3.0  # Baselines lie beneath the others.
        if diverged.all():
            style["ls"] = ":"
            lines += axes.plot(comparison.steps, np.median(curves, 0), **style)
            shown.append(curves[:, 0])
        else:
            smoothed = _smooth(curves[~diverged])
            low, mean, high = smoothed.min(axis=0), smoothed.mean(axis=0), smoothed.max(axis=0)
            lines += axes.plot(comparison.steps, mean, **style)
            axes.fill_between(comparison.steps, low, high, color=style["color"], alpha=0.13, lw=0)
            # One lucky seed, decades below the rest, should not flatten all the curves.
            shown += [np.where(low >= 0, np.maximum(low, mean / 2), low), high]
        tuned = result.tuning.rate if result.tuning else None
        rate = f", rate {format_number(tuned, 2)}" if tuned else ""
        failures = f" ({diverged.sum()} of {len(diverged)} diverged)" if diverged.any() else ""
        labels.append(_shorten(result.name) + rate + failures)
    axes.set(xlabel="Step", ylabel="Training loss", title=_shorten(title))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    _fit_y_axis(axes, np.concatenate(shown))
    if lines:
        axes.legend(lines, labels)


def _smooth(curves: np.ndarray) -> np.ndarray:
    """A moving average over a fifteenth of the run, and over less at first, where losses plunge."""
    count = curves.shape[1]
    half_widths = np.minimum(np.arange(count) // 8, count // 30)
    windows = [curves[:, i - half : i + half + 1] for i, half in enumerate(half_widths)]
    return np.stack([window.mean(axis=1) for window in windows], 1)


def _draw_metric(
    axes: Axes, steps: Sequence[float], values: Sequence[float], style: dict[str, Any]
) -> tuple[Any, np.ndarray]:
    """Draws a series, and returns its line and the values to keep in view.

    A long series is drawn as a moving average, over a band of its range.
    """
    x = np.array(steps, float)
    y = np.ma.masked_invalid(np.array(values, float))
    if len(x) < 200:
        marker = "." if len(x) <= 30 else ""
        return axes.plot(x, y, marker=marker, **style)[0], y.filled(np.nan)
    half_width = max(5, len(x) // 100)
    centres = np.linspace(0, len(x) - 1, 200).round().astype(int)
    # The window starts narrow, so that the first value is shown as it was.
    windows = [y[max(0, i - half_width) : i + min(i + 1, half_width)] for i in centres]
    middle = x[centres]
    mean, low, high = (
        np.array([reduce(window) if window.count() else np.nan for window in windows])
        for reduce in (np.ma.mean, np.ma.min, np.ma.max)
    )
    axes.fill_between(middle, low, high, color=style["color"], alpha=0.13, lw=0)
    return axes.plot(middle, mean, **style)[0], np.concatenate([low, high])


def _fit_y_axis(axes: Axes, values: np.ndarray) -> None:
    """Fits the axis to `values`: logarithmically, unless some are negative or all are close."""
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return
    positive = values[values > 0]
    if values.min() >= 0 and positive.max() > 5 * positive.min():
        span = positive.max() / positive.min()
        axes.set_yscale("log")
        axes.set_ylim(positive.min() / span**0.04, positive.max() * span**0.04)
        _label_log_axis(axes.yaxis, (1.0, 2.0, 5.0) if span < 500 else (1.0,))
    else:
        margin = 0.04 * (values.max() - values.min())
        axes.set_ylim(values.min() - margin, values.max() + margin)


def _label_log_axis(axis: Any, multiples: tuple[float, ...]) -> None:
    axis.set_major_locator(ticker.LogLocator(subs=multiples))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: format_number(value, 1)))
    axis.set_minor_locator(ticker.NullLocator())


def _optimizer_styles(results: Sequence[OptimizerResult]) -> list[dict[str, Any]]:
    """A baseline has its own colour, and the other optimizers take theirs in turn."""
    styles: list[dict[str, Any]] = []
    num_others = 0
    for result in results:
        if result.tuning and result.name in _BASELINE_COLOURS:
            styles.append({"color": _BASELINE_COLOURS[result.name], "ls": "-"})
        else:
            styles.append(_line_style(num_others))
            num_others += 1
    return styles


def _line_style(index: int) -> dict[str, Any]:
    cycle, place = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[place], "ls": _DASHES[cycle % len(_DASHES)]}


def _shorten(name: str) -> str:
    name = printable(name)
    return name if len(name) <= 40 else f"{name[:19]}…{name[-20:]}"


def _render(draw: Callable[[Figure], None], size: tuple[float, float], kind: str = "svg") -> bytes:
    """The bytes of the figure that `draw` fills. They hold no date, so equal plots are equal."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure, file = Figure(figsize=size), io.BytesIO()
        figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.08)
        draw(figure)
        metadata = {"Date": None, "Creator": None} if kind == "svg" else {"Software": None}
        figure.savefig(file, format=kind, dpi=150, metadata=metadata)
    return file.getvalue()
