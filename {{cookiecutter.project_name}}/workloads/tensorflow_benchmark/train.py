"""Images per second for the usual networks in Keras, on synthetic data.

inv tf-benchmark.submit.local.synthetic -- --model resnet101 --per-worker-batch 64
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import applications, layers

from runtime.benchmark import CLASSES, parse_options
from runtime.keras.benchmark import benchmark
from runtime.options import Options


def small(**unused: Any) -> keras.Model:
    """For a quick check that the workers find each other."""
    return keras.Sequential(
        [
            layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
            layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(CLASSES),
        ]
    )


MODELS: dict[str, Callable[..., keras.Model]] = {
    "resnet50": applications.ResNet50,
    "resnet101": applications.ResNet101,
    "vgg16": applications.VGG16,
    "inception_v3": applications.InceptionV3,
    "small": small,
}


def build_model(options: Options) -> keras.Model:
    shape = (options.image_size, options.image_size, 3)
    network = MODELS[options.model](weights=None, input_shape=shape, classifier_activation=None)
    rescale = layers.Rescaling(1 / 127.5, offset=-1)
    return keras.Sequential([keras.Input(shape, dtype="uint8"), rescale, network])


def build_optimizer(options: Options) -> keras.Optimizer:
    return keras.optimizers.SGD(options.learning_rate, momentum=0.9)


if __name__ == "__main__":
    benchmark(parse_options(MODELS), build_model, build_optimizer)
