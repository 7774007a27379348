"""A starter for your own PyTorch model. This is the only file that you have to change.

    inv pytorch-experiment.submit.local.images --processes 2 -- --learning-rate 0.01
    python -m workloads.pytorch_experiment.train --help    # one worker, as under a debugger

Write it as if for one worker: the loop takes care of the others. See docs/your-model.md.
"""

import torch
from torch import Tensor, nn

from runtime.data.images import load_images
from runtime.options import Options
from runtime.pytorch.images import normalize_images
from runtime.pytorch.loop import train
from runtime.samples import Data
from runtime.schedule import warmup_cosine


def load_data(options: Options) -> Data:
    """Any objects with len() whose items are (inputs, target) will do: Data(train, validation)."""
    return load_images(options.data, options.image_size)


def build_model(data: Data, options: Options) -> nn.Module:
    """It has no ReLU or max-pooling, whose kinks make a rounding error grow quickly."""
    side = (options.image_size + 3) // 4  # after halving twice
    model = nn.Sequential(
        nn.Conv2d(3, 32, kernel_size=5, stride=2, padding=2),
        nn.GELU(),
        nn.Conv2d(32, 64, kernel_size=5, stride=2, padding=2),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(64 * side * side, 128),
        nn.GELU(),
        nn.Linear(128, len(data.classes)),
    )
    for layer in model[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)  # PyTorch's default starts slowly
    return model


def build_optimizer(model: nn.Module, options: Options) -> torch.optim.Optimizer:
    return torch.optim.SGD(
        model.parameters(), lr=options.learning_rate, momentum=0.9, nesterov=True, fused=True
    )


def loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """A value for each sample. The loop takes the mean over all workers."""
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


def accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    return outputs.argmax(dim=1) == labels


def main() -> None:
    options = Options.from_command_line(
        models=["small"], epochs=8, batch_size=64, learning_rate=0.02, image_size=28
    )
    train(
        options,
        load_data,
        build_model,
        build_optimizer,
        loss=loss,
        metrics={"accuracy": accuracy},
        schedule=warmup_cosine,
        prepare=normalize_images,  # from uint8, on the device; drop it for other kinds of data
    )


if __name__ == "__main__":
    main()
