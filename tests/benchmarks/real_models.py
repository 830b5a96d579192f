"""Jobs in PyTorch that people really run, most of them on published models from Hugging Face."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers
from torch import nn
from torch.nn import functional

import lopt
from tests.benchmarks.transfer import dictionary


class Job(NamedTuple):
    """`rows()` are tensors, whose first `held_out` rows are never trained on.

    The five rates of a baseline start at `least_rate`, and triple.
    """

    make: Callable[[], nn.Module]
    rows: Callable[[], tuple[torch.Tensor, ...]]
    loss: Callable[..., torch.Tensor]
    num_steps: int
    batch_size: int
    least_rate: float
    held_out: int = 256


def _loader(kind, name, **options):
    return functools.partial(getattr(transformers, kind).from_pretrained, name, **options)


def _with_lora(job, targets, head=None, **changes):
    """The job with adapters of rank 8 at PEFT's defaults. A new `head` is trained whole."""
    config = functools.partial(peft.LoraConfig, r=8, target_modules=targets, modules_to_save=head)
    adapted = job._replace(make=lambda: peft.get_peft_model(job.make(), config()))
    return adapted._replace(least_rate=10 * job.least_rate, **changes)


@functools.cache
def _text(name, length):
    """Runs of the dictionary's tokens, or with no `name` of its bytes."""
    text = "\n".join(dictionary.paragraphs()[:20_000])
    if name is None:
        tokens = torch.tensor(list(text.encode()))
    else:
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"])
    return (tokens[: len(tokens) // length * length].view(-1, length),)


@functools.cache
def definitions(name):
    """The tokens of a dictionary's definitions, and their subjects."""
    texts, subjects = dictionary.definitions_by_subject()
    tokenise = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenise(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    return tokens["input_ids"], torch.tensor(subjects)


@functools.cache
def _clothes(count):
    x, y = lopt.datasets.load("fashion-mnist").split("train")
    return torch.tensor(np.asarray(x)[:count]), torch.tensor(np.asarray(y)[:count]).long()


def _next_token(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def _continuation(model, tokens):
    start, rest = tokens.chunk(2, 1)
    return model(input_ids=start, labels=rest.contiguous()).loss


def _subject(model, tokens, labels):
    mask = tokens != model.config.pad_token_id
    return model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def _garment(side):
    def loss(model, images, labels):
        images = functional.interpolate((images - 0.45) / 0.225, side, mode="bilinear")
        return functional.cross_entropy(model(images.expand(-1, 3, -1, -1)).logits, labels)

    return loss


def _language_model(name, num_steps, kind="AutoModelForCausalLM", loss=_next_token):
    rows = functools.partial(_text, name, 32)
    return Job(_loader(kind, name, dtype=torch.float32), rows, loss, num_steps, 4, 2e-5, 64)


def _text_classifier(name):
    make = _loader("AutoModelForSequenceClassification", name, num_labels=len(dictionary.SUBJECTS))
    return Job(make, functools.partial(definitions, name), _subject, 60, 16, 2e-5, 512)


def _image_classifier(name, side, least_rate):
    kind, rows = "AutoModelForImageClassification", functools.partial(_clothes, 10_000)
    make = _loader(kind, name, num_labels=10, ignore_mismatched_sizes=True)
    return Job(make, rows, _garment(side), 40, 16, least_rate, 512)


def _byte_transformer():
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 384, "n_layer": 2, "n_head": 6}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **drops))


def _mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def _classes(model, x, y):
    return functional.cross_entropy(model(x), y)


_E5 = _text_classifier("intfloat/e5-small-v2")
_MINI_LM = _text_classifier("sentence-transformers/all-MiniLM-L6-v2")
VALIDATION = {
    "e5-small-v2": _E5,
    "e5-small-v2, LoRA": _with_lora(_E5, ["query", "value"], ["classifier"]),
    "all-MiniLM-L6-v2": _MINI_LM,
    "GPT-2": _language_model("openai-community/gpt2", 20),
    "ResNet-50": _image_classifier("microsoft/resnet-50", 64, 1e-4),
}

_GPT = _language_model("distilbert/distilgpt2", 30)
_T5 = _language_model("google-t5/t5-small", 30, "AutoModelForSeq2SeqLM", _continuation)
_DINO = _image_classifier("facebook/dinov2-small", 56, 4e-6)
TEST = {
    "distilgpt2": _GPT,
    "distilgpt2, LoRA": _with_lora(_GPT, ["c_attn"], num_steps=20),
    "A byte transformer, 384 wide": Job(
        _byte_transformer, functools.partial(_text, None, 64), _next_token, 150, 4, 1e-4
    ),
    "An MLP on 1,000 images": Job(
        _mlp, functools.partial(_clothes, 5000), _classes, 500, 64, 1e-4, 4000
    ),
    "t5-small": _T5._replace(least_rate=1e-4),
    "t5-small, LoRA": _with_lora(_T5._replace(least_rate=1e-4), ["q", "v"]),
    "dinov2-small": _DINO,
    "dinov2-small, LoRA": _with_lora(
        _DINO._replace(least_rate=2e-5), ["q_proj", "v_proj"], ["classifier"]
    ),
}
