"""ResNet as torchvision builds it, layer for layer, so that recipes and weights carry over.

keras.applications differs: it strides in the 1x1 convolutions, has biases, and pads unevenly.
"""

from typing import Any

import keras
from keras import layers

from runtime.imagenet.recipes import DEVIATION, MEAN

# Blocks in each stage, and whether they are bottlenecks.
MODELS = {
    "resnet50": ((3, 4, 6, 3), True),
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}


def resnet(name: str, classes: int) -> keras.Model:
    """It takes uint8 images of any size, and gives logits."""
    stages, bottleneck = MODELS[name]
    pixels = keras.Input((None, None, 3), dtype="uint8")
    scale = [1 / deviation for deviation in DEVIATION]
    offset = [-mean / deviation for mean, deviation in zip(MEAN, DEVIATION, strict=True)]
    x = layers.Rescaling(scale, offset, dtype="float32")(pixels)
    x = layers.ReLU()(_normalize(_convolve(x, 64, 7, 2, "conv1"), "bn1"))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            x = _block(x, 64 * 2**stage, stride, bottleneck, f"layer{stage + 1}.{block}")
    start = keras.initializers.RandomNormal(stddev=0.01)
    head = layers.Dense(classes, kernel_initializer=start, name="fc")
    return keras.Model(pixels, head(layers.GlobalAveragePooling2D()(x)), name=name)


def _block(shortcut: Any, width: int, stride: int, bottleneck: bool, name: str) -> Any:
    if bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    x = shortcut
    for number, shape in enumerate(convolutions, start=1):
        last = number == len(convolutions)
        x = _convolve(x, *shape, f"{name}.conv{number}")
        x = _normalize(x, f"{name}.bn{number}", scale="zeros" if last else "ones")
        x = x if last else layers.ReLU()(x)
    if stride > 1 or shortcut.shape[-1] != x.shape[-1]:
        shortcut = _convolve(shortcut, x.shape[-1], 1, stride, f"{name}.downsample.0")
        shortcut = _normalize(shortcut, f"{name}.downsample.1")
    return layers.ReLU()(layers.Add()([x, shortcut]))


def _convolve(x: Any, filters: int, kernel: int, stride: int, name: str) -> Any:
    if stride > 1 and kernel > 1:  # "same" would put the padding on one side
        x = layers.ZeroPadding2D(kernel // 2)(x)
    padding = "same" if stride == 1 else "valid"
    start = keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal")
    return layers.Conv2D(
        filters, kernel, stride, padding, use_bias=False, kernel_initializer=start, name=name
    )(x)


def _normalize(x: Any, name: str, scale: str = "ones") -> Any:
    # PyTorch's defaults. Its momentum of 0.1 weights the new value, and Keras's the old one.
    return layers.BatchNormalization(
        momentum=0.9, epsilon=1e-5, gamma_initializer=scale, name=name
    )(x)
