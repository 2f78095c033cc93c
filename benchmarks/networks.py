"""Models for the benchmark. As a script: save MODEL's weights to FILE, so that every tool loads the same."""

import sys
import time

import torch
from torch import nn


def trivial():
    """Costs next to nothing, which leaves the time of decoding and writing."""
    layers = [
        nn.Conv2d(3, 8, 1, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 10),
    ]
    return nn.Sequential(*layers)


class Sleeping(nn.Sequential):
    """Like a GPU, it takes its time for each image and leaves the cores free."""

    def __init__(self):
        super().__init__(*trivial())

    def forward(self, x):
        time.sleep(0.05 * len(x))
        return super().forward(x)


if __name__ == "__main__":
    from saliency_cli.models.load import load_model
    from saliency_cli.settings import Settings

    model, weights, file = sys.argv[1:]
    torch.save(load_model(Settings(model=model, weights=weights)).module.state_dict(), file)
