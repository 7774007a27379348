"""Images per second for the usual networks in PyTorch, on synthetic data.

inv pytorch-benchmark.submit.local.synthetic -- --model resnet101 --per-worker-batch 64
"""

from collections.abc import Callable

import torch
from torch import nn
from torchvision import models

from runtime.benchmark import CLASSES, parse_options
from runtime.options import Options
from runtime.pytorch.benchmark import benchmark


def small() -> nn.Module:
    """For a quick check that the workers find each other."""
    return nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, CLASSES),
    )


MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": models.resnet50,
    "resnet101": models.resnet101,
    "vgg16": models.vgg16,
    "inception_v3": lambda: models.inception_v3(aux_logits=False, init_weights=False),
    "small": small,
}


def build_model(options: Options) -> nn.Module:
    return MODELS[options.model]()


def build_optimizer(model: nn.Module, options: Options) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=options.learning_rate, momentum=0.9, fused=True)


if __name__ == "__main__":
    benchmark(parse_options(MODELS), build_model, build_optimizer)
