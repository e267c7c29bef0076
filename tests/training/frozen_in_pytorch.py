"""Repeats a `pycnn train --freeze` run in PyTorch, and prints its test accuracy.

python tests/training/frozen_in_pytorch.py RUN
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from pycnn.data import load
from pycnn.models import ARCHITECTURES
from pycnn.models.weights import Weights
from pycnn.train.folder import RunFolder


@torch.no_grad()
def features(body, split, preprocessing):
    mean, std = (torch.tensor(v).view(-1, 1, 1) for v in (preprocessing.mean, preprocessing.std))
    height, width = (round(side * preprocessing.crop) for side in preprocessing.stored)
    top, left = (preprocessing.stored[0] - height) // 2, (preprocessing.stored[1] - width) // 2
    batches = []
    for rows in np.array_split(np.arange(len(split)), -(-len(split) // 16)):
        pixels = split.read(rows, preprocessing.form)[:, top : top + height, left : left + width]
        x = torch.tensor(pixels).permute(0, 3, 1, 2) / preprocessing.scale.white
        batches.append(body((F.interpolate(x, preprocessing.size, mode="bilinear") - mean) / std))
    return torch.cat(batches), torch.tensor(split.labels)


def train_head(x, y, classes, recipe):
    head = torch.nn.Linear(x.shape[1], classes)
    optimiser = recipe.create_optimiser(torch.optim, head.parameters())
    epochs = (torch.randperm(len(x)).split(recipe.batch_size) for _ in range(recipe.epochs))
    batches = [rows for epoch in epochs for rows in epoch]
    for step, rows in enumerate(batches):
        optimiser.param_groups[0]["lr"] = recipe.rate(step, len(batches))
        optimiser.zero_grad()
        F.cross_entropy(head(x[rows]), y[rows], label_smoothing=recipe.label_smoothing).backward()
        optimiser.step()
    return head


def accuracy(run):
    settings, _ = RunFolder(run).read()
    torch.manual_seed(settings.seed)
    twin = ARCHITECTURES[settings.model].build(torch.nn)
    twin.load_state_dict(load_file(Weights.open(settings.weights).path))
    body, data = twin[:-1].eval().to(memory_format=torch.channels_last), load(settings.data)
    train, (x, y) = (features(body, s, settings.preprocessing) for s in (data.train, data.test))
    head = train_head(*train, len(settings.classes), settings.recipe)
    return (head(x).argmax(1) == y).double().mean().item()


if __name__ == "__main__":
    print(f"{accuracy(Path(sys.argv[1])):.2%}")
