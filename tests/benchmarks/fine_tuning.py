"""Fully fine-tunes real pretrained models, with `fine_tune=True` and with AdamW at five rates.

    pip install torch transformers
    python -m tests.benchmarks.fine_tuning [MODEL ...] [--step-scales 0.3 1 3] [--seeds 3]

The models come from Hugging Face. PyTorch gives the gradients, and JAX the updates. Text models
learn the subject of a dictionary's definition, and image models Fashion-MNIST. AdamW's rate is
chosen on a seed of its own. Finished runs are kept in `--results`, and not repeated.
"""

import argparse
import functools
import json
import statistics
from pathlib import Path

import jax
import numpy as np
import optax
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

import lopt
from tests.benchmarks.transfer import dictionary
from tests.benchmarks.transfer.runs import TUNING_SEED, warm_cosine

BATCH_SIZE, HELD_OUT = 16, 2000


class TextClassifier(torch.nn.Module):
    """A linear head on the mean of an encoder's outputs, for the tokens that are not padding."""

    def __init__(self, name):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(dictionary.SUBJECTS))

    def forward(self, tokens):
        present = (tokens != self.encoder.config.pad_token_id).float()
        outputs = self.encoder(tokens, attention_mask=present).last_hidden_state
        return self.head((outputs * present[..., None]).sum(1) / present.sum(1, keepdim=True))


class ResNet18(torch.nn.Module):
    """The network that timm's weights are for, with a new head."""

    def __init__(self, name):
        super().__init__()
        saved = load_file(hf_hub_download(name, "model.safetensors"))
        self.layers, self.head = torch.nn.ModuleDict(), torch.nn.Linear(512, 10)
        for path in [path.removesuffix(".weight") for path, x in saved.items() if x.ndim == 4]:
            norm = path.replace("conv", "bn").replace("downsample.0", "downsample.1")
            outputs, inputs, side, _ = saved[f"{path}.weight"].shape
            layer = torch.nn.Sequential(
                torch.nn.Conv2d(
                    inputs, outputs, side, 1 + (inputs != outputs), side // 2, bias=False
                ),
                torch.nn.BatchNorm2d(outputs),
            )
            for part, prefix in zip(layer, (path, norm), strict=True):
                part.load_state_dict({key: saved[f"{prefix}.{key}"] for key in part.state_dict()})
            self.layers[path.replace(".", " ")] = layer

    def forward(self, images):
        x = functional.max_pool2d(self.layers["conv1"](_enlarge(images)).relu(), 3, 2, 1)
        for block in [f"layer{stage} {index}" for stage in (1, 2, 3, 4) for index in (0, 1)]:
            branch = self.layers[f"{block} conv2"](self.layers[f"{block} conv1"](x).relu())
            shortcut = f"{block} downsample 0"
            x = (branch + (self.layers[shortcut](x) if shortcut in self.layers else x)).relu()
        return self.head(x.mean((2, 3)))


class ImageClassifier(torch.nn.Module):
    """A linear head on a backbone from `transformers`."""

    def __init__(self, name):
        super().__init__()
        load = transformers.AutoModelForImageClassification.from_pretrained
        self.model = load(name, num_labels=10, ignore_mismatched_sizes=True)

    def forward(self, images):
        return self.model(_enlarge(images)).logits


def _enlarge(images):
    return functional.interpolate((images - 0.45) / 0.225, 64, mode="bilinear").expand(
        -1, 3, -1, -1
    )


REPORTED = {
    "sentence-transformers/all-MiniLM-L6-v2": TextClassifier,
    "timm/resnet18.a1_in1k": ResNet18,
}
# The length of a fine-tuning step was chosen on these.
VALIDATION = {"intfloat/e5-small-v2": TextClassifier, "microsoft/resnet-50": ImageClassifier}
MODELS = REPORTED | VALIDATION


@functools.cache
def examples(name):
    if MODELS[name] is not TextClassifier:
        x, y = lopt.datasets.load("fashion-mnist").split("train")
        return torch.tensor(np.asarray(x)), torch.tensor(np.asarray(y)).long()
    texts, subjects = dictionary.definitions_by_subject()
    tokenise = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenise(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    return tokens["input_ids"], torch.tensor(subjects)


def fine_tune(name, optimizer, num_steps, seed):
    """The accuracy on held-out examples, in percent."""
    torch.manual_seed(seed)
    model, (x, y) = MODELS[name](name).train(), examples(name)
    tensors = dict(model.named_parameters())
    params = {path: tensor.detach().numpy() for path, tensor in tensors.items()}
    state, update = optimizer.init(params), jax.jit(optimizer.update, donate_argnums=1)
    for _ in range(num_steps):
        batch = torch.randint(HELD_OUT, len(y), (BATCH_SIZE,))
        loss = functional.cross_entropy(model(x[batch]), y[batch])
        grads = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
        grads = {path: grad.numpy() for path, grad in zip(tensors, grads, strict=True)}
        updates, state = jax.block_until_ready(update(grads, state, params))
        for path, param in params.items():
            param += np.asarray(updates[path])
    with torch.no_grad():
        logits = torch.cat([model.eval()(part) for part in x[:HELD_OUT].split(100)])
    return 100 * (logits.argmax(1) == y[:HELD_OUT]).float().mean().item()


def compare(name, arguments):
    lines = arguments.results.read_text().splitlines() if arguments.results.exists() else []
    known, num_steps = dict(map(json.loads, lines)), arguments.steps

    def run(label, optimizer, seed):
        if (key := f"{name}, {label}, {num_steps} steps, seed {seed}") not in known:
            known[key] = fine_tune(name, optimizer, num_steps, seed)
            with arguments.results.open("a") as file:
                print(json.dumps([key, known[key]]), file=file)
        return known[key]

    def adamw(rate):
        return f"AdamW at {rate:g}", optax.adamw(warm_cosine(num_steps, rate))

    lowest = 3e-5 if MODELS[name] is TextClassifier else 2.5e-4
    sweep = {rate: run(*adamw(rate), TUNING_SEED) for rate in lowest * 2.5 ** np.arange(5)}
    print(f"\n{name}. AdamW's sweep:", *(f"{rate:.2g}: {x:.1f}," for rate, x in sweep.items()))
    sides = dict([adamw(max(sweep, key=sweep.get))])
    for scale in arguments.step_scales:
        ours = lopt.pretrained("v2", fine_tune=True, step_scale=scale)
        sides[f"v2 with a step_scale of {scale:g}"] = lopt.to_optax(ours, num_steps)
    seeds = range(arguments.seeds) or [TUNING_SEED]
    for label, optimizer in sides.items():
        found = [run(label, optimizer, seed) for seed in seeds]
        print(
            f"  {label}: {statistics.fmean(found):.1f}%, of",
            *(f"{x:.1f}" for x in found),
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(REPORTED), help=", ".join(MODELS))
    parser.add_argument("--step-scales", nargs="*", type=float, default=[1.0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3, help="with 0, the sweep's own seed")
    parser.add_argument("--results", type=Path, default=Path("runs/fine-tuning.jsonl"))
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        compare(name, arguments)


if __name__ == "__main__":
    main()
