"""Fine-tunes a model from the Hugging Face hub with `transformers.Trainer`, beside tuned AdamW.

    pip install torch transformers accelerate peft
    python -m tests.benchmarks.hf_trainer [--steps 200]

all-MiniLM-L6-v2 learns the subject of a dictionary's definition. AdamW has the Trainer's linear
decay, a warm-up, and the best of five rates, chosen on a seed of its own.
"""

import argparse
import statistics
import tempfile

import transformers

import lopt.torch
from tests.benchmarks.real_models import definitions
from tests.benchmarks.transfer.dictionary import SUBJECTS

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, HELD_OUT, SEEDS, TUNING_SEED = 16, 2000, (0, 1, 2), 100
RATES = (3e-5, 7.5e-5, 1.9e-4, 4.7e-4, 1.2e-3)


def fine_tune(rate, num_steps, seed):
    """The held-out accuracy in percent, and the seconds of training. With no rate, it is lopt's."""
    transformers.set_seed(seed)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(NAME, num_labels=len(SUBJECTS))
    rows = [
        {"input_ids": x, "attention_mask": x != model.config.pad_token_id, "labels": y}
        for x, y in zip(*definitions(NAME), strict=True)
    ]
    if rate is None:
        optimizer = lopt.torch.Pretrained(model, num_steps)
        settings = {"lr_scheduler_type": "constant"}
    else:
        optimizer, settings = None, {"learning_rate": rate, "warmup_steps": num_steps // 10}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=num_steps,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=100,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows[HELD_OUT:], optimizers=(optimizer, None)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
        logits, labels, _ = trainer.predict(rows[:HELD_OUT])
    return 100 * (logits.argmax(1) == labels).mean(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    num_steps = parser.parse_args().steps
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sweep = {rate: fine_tune(rate, num_steps, TUNING_SEED)[0] for rate in RATES}
    print("AdamW's sweep:", *(f"{rate:g}: {x:.1f}," for rate, x in sweep.items()), flush=True)
    best = max(sweep, key=sweep.get)
    for label, rate in (f"AdamW at {best:g}", best), ("lopt", None):
        found, seconds = zip(*(fine_tune(rate, num_steps, seed) for seed in SEEDS), strict=True)
        each = ", ".join(f"{x:.1f}" for x in found)
        print(
            f"{label}: {statistics.fmean(found):.1f}% ({each}) in {min(seconds):.0f} s", flush=True
        )


if __name__ == "__main__":
    main()
