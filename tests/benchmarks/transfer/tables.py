"""What is measured for each of the tables, and how it is printed."""

import jax
import jax.numpy as jnp
import numpy as np

import lopt
from lopt.optimizers.soap.rule import Knobs
from tests.benchmarks.transfer import limits, unseen, validation
from tests.benchmarks.transfer.runs import SEEDS, TUNED, TUNING_SEED, Runs, celo2, mean

COLUMNS = *TUNED, "v1", "Starting rule", "v2"
# What the `test` table's search finds, so that timing the tasks need not repeat that search.
ADAM_RATES = dict(
    zip(
        unseen.TASKS,
        [0.002, 0.002, 0.032, 0.016, 0.064, 0.016, 0.004, 0.016, 0.016, 0.016, 0.032, 2.048],
        strict=True,
    )
)


def _load(files):
    return {str(file): lopt.load(file) for file in files} or {"v2": lopt.pretrained("v2")}


def print_table(heading, rows):
    print()
    for row in heading, ["---"] * len(heading), *rows:
        print("|", " | ".join(row), "|")


def _summarise(ratios):
    ratios = np.sort(list(ratios))
    whole, trimmed = (np.exp(np.mean(np.log(x))) for x in (ratios, ratios[2:]))
    return (
        f"geometric mean {whole:.3f} ({trimmed:.3f} without the lowest two), median "
        f"{np.median(ratios):.3f}, highest {ratios[-1]:.3f}, below 1 on {sum(ratios < 1)} of "
        f"{len(ratios)}"
    )


def best_baseline(found, split="train"):
    """The lowest of the tuned baselines' mean losses on one task."""
    return min(mean(found[baseline], split) for baseline in TUNED)


def measure_test(name, files, results):
    runs, (optimizer,) = Runs(name, unseen.TASKS[name], results), _load(files).values()
    rates = {baseline: runs.tune(baseline, SEEDS) for baseline in TUNED}
    untuned = {"v1": lopt.pretrained("v1"), "Starting rule": lopt.SoapController(), "v2": optimizer}
    found = {column: [] for column in COLUMNS}
    for seed in SEEDS:
        for baseline, (rate, _) in rates.items():
            found[baseline].append(runs.at_rate(baseline, rate, seed))
        for column, candidate in untuned.items():
            found[column].append(runs.untuned(candidate, seed))
    return found | {"size": runs.size, "steps": runs.num_steps, "rates": rates}


def _loss(runs, split):
    error = np.std([run[split] for run in runs], ddof=1) / len(runs) ** 0.5
    return f"{mean(runs, split):#.4g} ± {error:.1g}"


def show_test(found):
    for split in "train", "test":
        over_best = {n: mean(x["v2"], split) / best_baseline(x, split) for n, x in found.items()}
        rows = [
            [name, *(_loss(x[column], split) for column in COLUMNS), f"{over_best[name]:.3f}"]
            for name, x in found.items()
        ]
        print_table([f"Final {split} loss", *COLUMNS, "v2 over the best baseline"], rows)
        print("Over the best baseline:", _summarise(over_best.values()))
        for other in COLUMNS[:-1]:
            ratios = (mean(x["v2"], split) / mean(x[other], split) for x in found.values())
            print(f"Over {other}:", _summarise(ratios))

    def settings(x):
        rates = (f"{best:g} ({grid[0]:g} to {grid[-1]:g})" for best, grid in x["rates"].values())
        return f"{x['size']:,}", f"{x['steps']:,}", *rates

    heading = ["Task", "Parameters", "Steps", *(f"{baseline}'s rate" for baseline in TUNED)]
    print_table(heading, [[name, *settings(x)] for name, x in found.items()])


def measure_time(name, files, results):
    """Whole runs of Adam and v2, and a run of v2 that is a little shorter in time than Adam's."""
    runs, (optimizer,) = Runs(name, unseen.TASKS[name], results), _load(files).values()
    adam, whole = runs.at_rate("Adam", ADAM_RATES[name], 0), runs.untuned(optimizer, 0)
    steps = int(min(0.85 * adam["seconds"] / whole["seconds"], 1) * runs.num_steps)
    short = runs.untuned(optimizer, 0, steps)
    return {
        "A whole run's time": whole["seconds"] / adam["seconds"],
        "A short run's time": short["seconds"] / adam["seconds"],
        "A short run's loss": short["train"] / adam["train"],
    }


def measure_published(name, files, results):
    """The folder holds `celo.state` and `celo2.state`.

    Celo2's rate is tuned with its vectors at the same rate. Its authors' multiple of 20 for those
    is then tried, and if that is better the rate is tuned again.
    """
    runs, (folder,) = Runs(name, unseen.TASKS[name], results), files
    runs.baselines |= {f"Celo2 x{x}": celo2(folder / "celo2.state", x) for x in (1, 20)}
    rate = runs.tune("Celo2 x1")[0]
    same, authors = (runs.at_rate(f"Celo2 x{x}", rate, TUNING_SEED)["train"] for x in (1, 20))
    label = "Celo2 x20" if authors < same else "Celo2 x1"
    rate = runs.tune(label, SEEDS)[0]
    celo = lopt.load_published("celo", folder / "celo.state")
    return {
        "Celo": [runs.untuned(celo, seed) for seed in SEEDS],
        "Celo2": [runs.at_rate(label, rate, seed) for seed in SEEDS],
        "rate": f"{rate:g}, {label.split()[1]}",
    }


def show_published(found):
    columns = [(column, split) for split in ("train", "test") for column in ("Celo", "Celo2")]
    rows = [[n, *(_loss(x[c], split) for c, split in columns), x["rate"]] for n, x in found.items()]
    print_table(["Task", *map(", ".join, columns), "Celo2's rate"], rows)


def measure_validation(name, files, results):
    runs, candidates = Runs(name, validation.TASKS[name], results), _load(files)
    if not files:
        kept = np.equal(Knobs._fields, "rate")[:, None]
        candidates["Only the rate"] = jax.tree.map(lambda weights: weights * kept, candidates["v2"])
    start = runs.untuned(lopt.SoapController(), TUNING_SEED)["train"]
    return {label: runs.untuned(x, TUNING_SEED)["train"] / start for label, x in candidates.items()}


class CooledDown(lopt.AbstractOptimizer):
    """Runs an optimizer open-ended, and tells it of the end when `share` of the run is left."""

    optimizer: lopt.SoapController
    share: jax.Array

    def init(self, params, *, num_steps, **extra):
        return self.optimizer.init(params), jnp.asarray(num_steps, jnp.float32)

    def update(self, grads, state, params, **extra):
        left = state[1] - state[0].timetable.step
        left = jnp.where(left <= self.share * state[1], left, jnp.inf)
        updates, inner = self.optimizer.update(grads, state[0], params, steps_left=left)
        return updates, (inner, state[1])


def measure_open_ended(name, files, results):
    runs, (optimizer,) = Runs(name, unseen.TASKS[name], results), _load(files).values()
    known, cooled = (
        mean([runs.untuned(x, seed) for seed in SEEDS])
        for x in (optimizer, CooledDown(optimizer, jnp.float32(0.3)))
    )
    return {"Open-ended, over a known length": cooled / known}


def show_ratios(found):
    labels = list(next(iter(found.values())))
    print_table(
        ["Task", *labels], [[n, *(f"{x:.3f}" for x in task.values())] for n, task in found.items()]
    )
    for label in labels:
        print(f"{label}:", _summarise(task[label] for task in found.values()))


def measure_limits(name, files, results):
    runs, (optimizer,) = Runs(name, limits.TASKS[name], results), _load(files).values()
    found = [runs.untuned(optimizer, TUNING_SEED, num_steps) for num_steps in (0, None)]
    found.append(runs.at_rate("Adam", runs.tune("Adam")[0], TUNING_SEED))
    return [f"{runs.num_steps:,}", *(f"{x['train']:#.3g}" for x in found)]


def show_limits(found):
    print_table(
        ["Task", "Steps", "At the start", "v2", "Adam"], [[n, *x] for n, x in found.items()]
    )


TABLES = {
    "test": (list(unseen.TASKS), measure_test, show_test),
    "time": (list(unseen.TASKS), measure_time, show_ratios),
    "published": (list(unseen.TASKS), measure_published, show_published),
    "open-ended": (list(unseen.TASKS), measure_open_ended, show_ratios),
    "validation": (list(validation.TASKS), measure_validation, show_ratios),
    "limits": (list(limits.TASKS), measure_limits, show_limits),
}
