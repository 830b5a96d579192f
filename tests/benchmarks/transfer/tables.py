"""What is measured for each of the three tables, and how it is printed."""

import statistics

import jax
import numpy as np

import lopt
from lopt.optimizers.muon_controller import ControllerKnobs
from tests.benchmarks.transfer import limits, unseen, validation
from tests.benchmarks.transfer.runs import Runs, mean

COLUMNS = "Adam", "Muon", "Starting rule", "Pretrained"
SHARES = 1 / 2, 1 / 4


def _load(files):
    return {str(file): lopt.load(file) for file in files} or {"Pretrained": lopt.pretrained()}


def _print(heading, rows):
    print()
    for row in heading, ["---"] * len(heading), *rows:
        print("|", " | ".join(row), "|")


def _geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(list(ratios)))))


def measure_test(name, files, results):
    runs, (optimizer,) = Runs(name, unseen.TASKS[name], results), _load(files).values()
    found = {"size": runs.size, "steps": runs.num_steps, "rates": {}}
    for baseline in "Adam", "Muon":
        *found["rates"][baseline], found[baseline] = runs.tuned(baseline)
    found["Starting rule"] = runs.untuned(lopt.MuonController())
    found["Pretrained"] = runs.untuned(optimizer)
    return found | {share: runs.untuned(optimizer, share) for share in SHARES}


def show_test(found):
    def loss(runs, split):
        error = statistics.stdev(run[split] for run in runs) / len(runs) ** 0.5
        return f"{mean(runs, split):#.4g} ± {error:.1g}"

    def rate(best, grid):
        return f"{best:g} ({grid[0]:g} to {grid[-1]:g})"

    for split in "train", "test":
        rows = [[name, *(loss(x[c], split) for c in COLUMNS)] for name, x in found.items()]
        _print([f"Final {split} loss", *COLUMNS], rows)
        for other in COLUMNS[:-1]:
            ratios = [mean(x["Pretrained"], split) / mean(x[other], split) for x in found.values()]
            wins = sum(ratio < 1 for ratio in ratios)
            print(
                f"Over {other}: geometric mean {_geometric_mean(ratios):.3f}, median "
                f"{statistics.median(ratios):.3f}, lower on {wins} of {len(ratios)}"
            )
    rows = [[n, *(f"{mean(x[c], 'seconds'):.1f}" for c in COLUMNS)] for n, x in found.items()]
    _print(["Seconds", *COLUMNS], rows)
    rows = [[n, *(f"{mean(x[s]) / mean(x['Adam']):.3f}" for s in SHARES)] for n, x in found.items()]
    _print(["Loss over Adam's, in", *(f"{share:g} of the steps" for share in SHARES)], rows)
    rows = [
        [name, f"{x['size']:,}", f"{x['steps']:,}", *(rate(*r) for r in x["rates"].values())]
        for name, x in found.items()
    ]
    _print(["Task", "Parameters", "Steps", "Adam's rate", "Muon's rate"], rows)


def measure_validation(name, files, results):
    runs = Runs(name, validation.TASKS[name], results)
    start = mean(runs.untuned(lopt.MuonController(), seeds=[0]))
    candidates = _load(files)
    if not files:
        candidates["Without whitening"] = _only("rate", "momentum", "memory", "mix")
        candidates["Only the rate"] = _only("rate")
    return {label: mean(runs.untuned(x, seeds=[0])) / start for label, x in candidates.items()}


def _only(*knobs):
    """The pretrained optimizer, with its other knobs as the starting rule has them."""
    kept = np.isin(ControllerKnobs._fields, knobs)[:, None]
    return jax.tree.map(lambda weights: weights * kept, lopt.pretrained())


def show_validation(found):
    rows = []
    for label in next(iter(found.values())):
        ratios = [task[label] for task in found.values()]
        rows.append([label, *(f"{x:.3f}" for x in [*ratios, _geometric_mean(ratios)])])
    _print(["Loss over the starting rule's", *found, "Geometric mean"], rows)


def measure_limits(name, files, results):
    runs, (optimizer,) = Runs(name, limits.TASKS[name], results), _load(files).values()
    found = [runs.untuned(optimizer, 0, [0]), runs.untuned(optimizer, 1, [0])]
    return [
        f"{runs.num_steps:,}",
        *(f"{mean(x):#.3g}" for x in [*found, runs.tuned("Adam", [0])[2]]),
    ]


def show_limits(found):
    _print(
        ["Task", "Steps", "At the start", "Pretrained", "Adam"], [[n, *x] for n, x in found.items()]
    )


TABLES = {
    "test": (list(unseen.TASKS), measure_test, show_test),
    "validation": (list(validation.TASKS), measure_validation, show_validation),
    "limits": (list(limits.TASKS), measure_limits, show_limits),
}
