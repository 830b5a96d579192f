"""Trains a GPT of 25 million parameters from scratch in PyTorch, with lopt, AdamW and Muon.

    python -m tests.benchmarks.gpt [--optimizers lopt AdamW Muon] [--figure FILE]

It learns the bytes of a dictionary, and sees none twice. Its products are in bfloat16. The
baselines are those of `fine_tuning`. Their rates double or halve until the validation loss is least
between two others, and the losses that are shown are from other text. Runs are kept with the
source, so a second call goes on from the first. `--figure` times the steps, which needs an idle
machine, and draws the losses.
"""

import argparse
import functools
import json
import statistics
import time
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure

from lopt._internal.records import checksum
from lopt._pretrained.shipped import NEWEST, shipped_optimizers
from tests.benchmarks import fine_tuning
from tests.benchmarks.transfer import dictionary
from tests.benchmarks.transfer.tables import print_table

RUNS_FILE = Path(__file__).parent / "transfer" / "baselines" / "gpt.jsonl"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NUM_STEPS, BATCH_SIZE, LENGTH, HELD_OUT, SCORE_EVERY = 300, 32, 128, 256, 25
FIRST_RATES = {"AdamW": 1e-3, "Muon": 2e-3}
USUAL_TOKENS = 2**19  # A batch of GPT-2's.


def make_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_positions": LENGTH, "n_embd": 512, "n_layer": 8, "n_head": 8}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu"}
    config = transformers.GPT2Config(
        bos_token_id=0, eos_token_id=0, use_cache=False, **sizes, **plain
    )
    return transformers.GPT2LMHeadModel(config).to(DEVICE)


@functools.cache
def splits():
    """Rows of bytes: for validation, for the test, and for each step."""
    size = (2 * HELD_OUT + NUM_STEPS * BATCH_SIZE) * LENGTH
    text = "\n".join(dictionary.paragraphs()).encode()[:size]
    rows = torch.tensor(list(text), device=DEVICE).view(-1, LENGTH)
    return *rows[: 2 * HELD_OUT].chunk(2), rows[2 * HELD_OUT :].split(BATCH_SIZE)


def loss_of(model, rows):
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(input_ids=rows, labels=rows).loss


@torch.no_grad()
def score(model, rows):
    return round(statistics.fmean(loss_of(model, x).item() for x in rows.split(BATCH_SIZE)), 4)


def make_step(name, rate, model):
    if name == "lopt":
        return fine_tuning.ours(1.0, None)(model, NUM_STEPS)
    return fine_tuning.baseline(name, rate)(model, NUM_STEPS)


def kept_run(name, rate=None):
    """The last validation loss, and the test losses along the way."""
    version = checksum(shipped_optimizers()[NEWEST].read_bytes())[:12]
    label = f"{name} {version if rate is None else f'at {rate:g}'}"
    known = dict(map(json.loads, RUNS_FILE.read_text().splitlines())) if RUNS_FILE.exists() else {}
    if label not in known:
        model, (valid, test, batches), losses = make_model(), splits(), []
        step = make_step(name, rate, model)
        for index, rows in enumerate(batches):
            model.zero_grad()
            loss_of(model, rows).backward()
            step(index)
            if (index + 1) % SCORE_EVERY == 0:
                losses.append(score(model, test))
        known[label] = {"valid": score(model, valid), "test": losses}
        with RUNS_FILE.open("a") as stream:
            print(json.dumps([label, known[label]]), file=stream)
    return known[label]


def tune(name):
    rates = [FIRST_RATES[name] * factor for factor in (1, 0.5, 2)]
    while (best := min(rates, key=lambda x: kept_run(name, x)["valid"])) in (
        min(rates),
        max(rates),
    ):
        rates.append(best / 2 if best == min(rates) else best * 2)
    return best


def time_steps(names):
    """The mean seconds of a gradient, and of each optimizer's step over a whole run.

    The optimizers take turns on one real gradient. lopt's cost varies, so it takes every step.
    """
    model, seconds = make_model(), {name: [] for name in ["gradient", *names]}
    steps = {name: make_step(name, 1e-4, model) for name in names}

    def timed(name, function, *arguments):
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        function(*arguments)
        torch.get_device_module(DEVICE).synchronize()
        seconds[name].append(time.perf_counter() - start)

    for index, rows in enumerate(splits()[2]):
        if index % SCORE_EVERY == 0:
            model.zero_grad()
            timed("gradient", lambda rows: loss_of(model, rows).backward(), rows)
        for name, step in steps.items():
            if name == "lopt" or index % SCORE_EVERY == 0:
                timed(name, step, index)
    return {name: statistics.fmean(each[1:]) for name, each in seconds.items()}


def draw(runs, seconds, file):
    figure = Figure(figsize=(8.6, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    steps = range(SCORE_EVERY, NUM_STEPS + 1, SCORE_EVERY)
    for (name, run), colour in zip(runs.items(), ("#0b62c4", "#9aa1aa", "#e08a00"), strict=False):
        minutes = [x * (seconds["gradient"] + seconds[name]) / 60 for x in steps]
        by_step.plot(steps, run["test"], color=colour, label=name)
        by_time.plot(minutes, run["test"], color=colour)
    by_step.set(xlabel="Steps", ylabel="Held-out loss, in nats a byte")
    by_time.set(xlabel="Minutes")
    by_step.legend(frameon=False)
    for axes in by_step, by_time:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizers", nargs="+", default=["lopt", *FIRST_RATES])
    parser.add_argument("--figure", type=Path)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    rates = {name: None if name == "lopt" else tune(name) for name in options.optimizers}
    runs = {name: kept_run(name, rate) for name, rate in rates.items()}
    rows = [[name, f"{rates[name] or '':}", f"{run['test'][-1]:.3f}"] for name, run in runs.items()]
    print_table(["Optimizer", "Rate", "Held-out loss"], rows)
    if options.figure:
        seconds, tokens = time_steps(options.optimizers), (BATCH_SIZE * LENGTH, USUAL_TOKENS)
        gradients = [seconds["gradient"] * count / tokens[0] for count in tokens]
        rows = [
            [
                name,
                f"{seconds[name]:.3f}",
                *(f"{seconds[name] / (seconds[name] + x):.2%}" for x in gradients),
            ]
            for name in runs
        ]
        print_table(["Optimizer", "Seconds", *(f"Share at {x:,} tokens" for x in tokens)], rows)
        print(f"A gradient of {tokens[0]:,} tokens takes {gradients[0]:.2f} s.")
        draw(runs, seconds, options.figure)


if __name__ == "__main__":
    main()
