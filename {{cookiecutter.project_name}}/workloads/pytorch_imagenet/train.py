"""ResNet on ImageNet, or on any image folder, in PyTorch. See docs/imagenet.md.

inv pytorch-imagenet.submit.local.tfrecords --data /data/imagenet
inv pytorch-imagenet.submit.local.images -- --recipe short --weights timm/resnet50.a1_in1k
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from runtime.imagenet import recipes
from runtime.imagenet.crops import load_crops
from runtime.imagenet.pretrained import read_weights, weights_that_fit
from runtime.options import Options
from runtime.pytorch import gpu_decode
from runtime.pytorch.loop import train
from runtime.samples import Data

MODELS = ["resnet50", "resnet18", "resnet34", "resnet101", "resnet152"]


def build_model(data: Data, options: Options) -> nn.Module:
    model = models.get_model(options.model, num_classes=len(data.classes), zero_init_residual=True)
    nn.init.normal_(model.fc.weight, std=0.01)
    nn.init.zeros_(model.fc.bias)
    return model


def load_weights(model: nn.Module, options: Options) -> None:
    state = model.state_dict()
    shapes = {name: tuple(each.shape) for name, each in state.items() if "num_batches" not in name}
    for name, array in weights_that_fit(read_weights(options), shapes, options).items():
        state[name].copy_(torch.from_numpy(array))


def build_optimizer(model: nn.Module, options: Options) -> torch.optim.Optimizer:
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for layer in model.modules():
        (exempt if isinstance(layer, nn.BatchNorm2d) else decayed).extend(layer.parameters(False))
    return torch.optim.SGD(
        [
            {"params": decayed, "weight_decay": recipes.WEIGHT_DECAY},
            {"params": exempt, "weight_decay": 0.0},
        ],
        lr=recipes.peak_learning_rate(options),
        momentum=recipes.MOMENTUM,
        nesterov=True,
        fused=True,
    )


@cache
def mean_and_deviation(device: torch.device) -> Tensor:
    return torch.tensor([recipes.MEAN, recipes.DEVIATION], device=device)


def normalize(pixels: Tensor) -> Tensor:
    """From uint8 (N, H, W, 3) to floats (N, 3, H, W). The layout stays channels_last."""
    mean, deviation = mean_and_deviation(pixels.device)
    return (pixels - mean).div_(deviation).permute(0, 3, 1, 2)


def loss(smoothing: float, outputs: Tensor, targets: Any) -> Tensor:
    """`targets` are labels; with mixup, a dict that adds each partner's label and the weight."""
    entropy = partial(nn.functional.cross_entropy, reduction="none", label_smoothing=smoothing)
    if not isinstance(targets, dict):
        return entropy(outputs, targets)
    own, partners = entropy(outputs, targets["label"]), entropy(outputs, targets["partner"])
    return torch.lerp(partners, own, targets["weight"].to(own.dtype))


def in_top(k: int, outputs: Tensor, targets: Any) -> Tensor:
    labels = targets["label"] if isinstance(targets, dict) else targets
    return (outputs.topk(min(k, outputs.shape[1])).indices == labels[:, None]).any(dim=1)


def main() -> None:
    options, recipe = recipes.parse_options(MODELS, gpu_decode.add_flag)
    train(
        options,
        partial(load_crops, recipe=recipe),
        build_model,
        build_optimizer,
        loss=partial(loss, recipe.label_smoothing),
        metrics={"accuracy": partial(in_top, 1), "top5_accuracy": partial(in_top, 5)},
        schedule=recipe.schedule,
        prepare=normalize,
        load_weights=load_weights,
        decoder=gpu_decode.GpuDecoder() if options.gpu_decode else None,
    )


if __name__ == "__main__":
    main()
