"""A small network with every common kind of layer, and a loop that trains it. It imports no JAX."""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network(dtype=torch.float32, device=DEVICE):
    torch.manual_seed(0)
    layers = nn.Embedding(11, 8), nn.LayerNorm((3, 8)), nn.Flatten(), nn.Linear(24, 24), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 11)).to(device, dtype)


def loss_of(model, step=0, rows=slice(None)):
    tokens = torch.randint(11, (32, 3), generator=torch.Generator().manual_seed(step))[rows]
    tokens = tokens.to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(tokens).float(), tokens[:, 0])


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, step)).backward()
        return loss

    for step in steps:  # noqa: B007
        loss = optimizer.step(closure)
    return loss.item()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()
