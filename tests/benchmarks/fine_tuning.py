"""The held-out loss of `lopt.torch.Pretrained` on real jobs, beside AdamW and Muon at five rates.

    pip install torch transformers peft
    python -m tests.benchmarks.fine_tuning {validation,test} [--jobs NAME ...] [--step-scales 1 ...]

The baselines have clipping, a warm-up and a linear decay, and Muon leaves embeddings, heads and
vectors to AdamW. Their five rates move until the best is not at an end. The best is chosen by the
very figure that is reported, which favours them. Every run has the same seed.

The baselines' runs are kept with the source, and lopt's in `--results`.
"""

import argparse
import json
import math
from pathlib import Path

import torch
import transformers

import lopt.torch
from lopt._internal.records import checksum
from lopt._pretrained.shipped import NEWEST, shipped_optimizers
from tests.benchmarks import real_models
from tests.benchmarks.transfer.tables import print_table

SUITES = {"validation": real_models.VALIDATION, "test": real_models.TEST}
BASELINES_FILE = Path(__file__).parent / "transfer" / "baselines" / "real-models.jsonl"
_NOT_FOR_MUON = "embed", "wte", "wpe", "shared", "relative_attention", "lm_head", "classifier"


def held_out_loss(job, make_step):
    """`make_step(model, num_steps)` gives the function that updates the model."""
    torch.manual_seed(0)
    model, rows = job.make().train(), job.rows()
    step, generator = make_step(model, job.num_steps), torch.Generator().manual_seed(0)
    for index in range(job.num_steps):
        batch = torch.randint(job.held_out, len(rows[0]), (job.batch_size,), generator=generator)
        model.zero_grad()
        job.loss(model, *(x[batch] for x in rows)).backward()
        step(index)
    with torch.no_grad():
        parts = zip(*(x[: job.held_out].split(32) for x in rows), strict=True)
        loss = torch.stack([job.loss(model.eval(), *part) for part in parts]).mean().item()
    return loss if math.isfinite(loss) else 1e9


def baseline(name, rate):
    def make_step(model, num_steps):
        named = {x: p for x, p in model.named_parameters() if p.requires_grad}
        is_hidden = {
            x: p.ndim == 2 and not any(map(x.count, _NOT_FOR_MUON)) for x, p in named.items()
        }
        hidden = [p for x, p in named.items() if is_hidden[x] and name == "Muon"]
        rest = [p for x, p in named.items() if not (is_hidden[x] and name == "Muon")]
        optimizers = [torch.optim.AdamW(rest, betas=(0.9, 0.95), fused=True)] if rest else []
        if hidden:
            optimizers.append(
                torch.optim.Muon(hidden, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
            )

        def step(index):
            torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
            share = min((index + 1) / (num_steps // 10), (num_steps - index) / (0.9 * num_steps))
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate * share
                optimizer.step()

        return step

    return make_step


def ours(step_scale, weights):
    def make_step(model, num_steps):
        optimizer = lopt.torch.Pretrained(model, num_steps, step_scale=step_scale, weights=weights)
        return lambda _: optimizer.step()

    return make_step


def kept_run(file, label, job, make_step):
    known = dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}
    if label not in known:
        known[label] = round(held_out_loss(job, make_step), 4)
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as stream:
            print(json.dumps([label, known[label]]), file=stream)
    return known[label]


def tune(name, job, optimizer):
    """The least loss of a baseline, and its rate."""
    rates = [job.least_rate * 3**power for power in range(5)]

    def loss(rate):
        label = f"{name}: {optimizer} at {rate:.3g}"
        return kept_run(BASELINES_FILE, label, job, baseline(optimizer, rate))

    while (best := min(rates, key=loss)) in (min(rates), max(rates)):
        rates.append(best / 3 if best == min(rates) else best * 3)
    return loss(best), best


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--jobs", nargs="+")
    parser.add_argument("--step-scales", nargs="*", type=float, default=[1.0])
    parser.add_argument("--baselines", nargs="*", default=["AdamW", "Muon"])
    parser.add_argument("--weights", type=Path, default=shipped_optimizers()[NEWEST])
    parser.add_argument("--results", type=Path, default=Path("runs/fine-tuning.jsonl"))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows, version = [], checksum(options.weights.read_bytes())[:12]
    for name in options.jobs or SUITES[options.suite]:
        job = SUITES[options.suite][name]
        row = [name, f"{job.num_steps}"]
        for scale in options.step_scales:
            label, make_step = f"{name}: {version} at {scale:g}", ours(scale, options.weights)
            row.append(f"{kept_run(options.results, label, job, make_step):.3f}")
        rows.append(
            row + ["{:.3f} at {:.2g}".format(*tune(name, job, x)) for x in options.baselines]
        )
    scales = (f"lopt, step_scale {scale:g}" for scale in options.step_scales)
    print_table(["Job", "Steps", *scales, *options.baselines], rows)


if __name__ == "__main__":
    main()
