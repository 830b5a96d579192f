"""Writes into a stored recipe the defaults of the release that began its run.

A run or a sweep of format version 1 was begun with other defaults than today's. Its recipe has to
mean what it meant then, or the run would go on as another experiment.
"""

from typing import Any

_SCALES = {"step_scale": 1e-3, "exp_scale": 1e-3}
_PERIODS = {"curvature_period": 1, "inverse_period": 5}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: {"sigma": 0.01} for name in ("PES", "NRES", "TruncatedES", "FullES")},
    "MLPOptimizer": _SCALES,
    "AdafactorMLPOptimizer": _SCALES,
    "HierarchicalOptimizer": _SCALES,
    "CoordinateRNN": {"step_scale": 1e-3},
    "KFAC": _PERIODS,
    "KFACController": _PERIODS,
    "pretrained": {"name": "v1"},
    "datasets.from_arrays": {"kind": "guess"},
    "datasets.from_file": {"kind": "guess"},
}
# Today's spelling of a value whose meaning has changed, by type, key and stored value.
_RENAMED = {
    ("pretrained", "name", "default"): "v1",
    ("datasets.from_arrays", "kind", "auto"): "guess",
    ("datasets.from_file", "kind", "auto"): "guess",
}


def with_earlier_defaults(node: Any) -> Any:
    """A copy of a recipe's data in which nothing depends on those defaults any more."""
    if isinstance(node, list):
        return list(map(with_earlier_defaults, node))
    if not isinstance(node, dict):
        return node
    kind = str(node.get("type")).removeprefix("lopt.")
    table = {
        key: _RENAMED.get((kind, key, x), x) if isinstance(x, str) else with_earlier_defaults(x)
        for key, x in node.items()
    }
    defaults = _DEFAULTS.get(kind, {})
    if kind == "InnerTraining" and "metric" in table:
        defaults = {"maximise": table["metric"] == "accuracy"}
    if kind == "pretrained" and table.get("name") == "kfac":
        defaults = _PERIODS
    return table | {key: value for key, value in defaults.items() if key not in table}
