"""ResNet on ImageNet, or on any image folder, in Keras. See docs/imagenet.md.

inv tf-imagenet.submit.local.tfrecords --data /data/imagenet
inv tf-imagenet.submit.local.images -- --recipe short --weights timm/resnet50.a1_in1k
"""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from runtime.imagenet import recipes
from runtime.imagenet.crops import load_crops
from runtime.keras.loop import train
from runtime.options import Options
from runtime.samples import Data
from workloads.tensorflow_imagenet.optimizer import NesterovSGD
from workloads.tensorflow_imagenet.resnet import MODELS, resnet
from workloads.tensorflow_imagenet.weights import load_weights


def build_model(data: Data, options: Options) -> keras.Model:
    return resnet(options.model, len(data.classes))


def build_optimizer(options: Options) -> keras.Optimizer:
    return NesterovSGD(recipes.peak_learning_rate(options))


def loss(smoothing: float, targets: Any, outputs: tf.Tensor) -> tf.Tensor:
    """`targets` are labels; with mixup, a dict that adds each partner's label and the weight."""
    classes = outputs.shape[-1]
    if isinstance(targets, dict):
        own, partners = (tf.one_hot(targets[name], classes) for name in ("label", "partner"))
        wanted = partners + targets["weight"][:, None] * (own - partners)
    else:
        wanted = tf.one_hot(targets, classes)
    wanted = wanted * (1 - smoothing) + smoothing / classes
    return tf.nn.softmax_cross_entropy_with_logits(wanted, outputs)


def in_top(k: int, targets: Any, outputs: tf.Tensor) -> tf.Tensor:
    # Not in_top_k, which counts every class in a tie as a hit.
    labels = targets["label"] if isinstance(targets, dict) else targets
    best = tf.math.top_k(outputs, min(k, outputs.shape[-1])).indices
    return tf.reduce_any(tf.cast(best, labels.dtype) == labels[:, None], axis=1)


def main() -> None:
    options, recipe = recipes.parse_options(MODELS)
    train(
        options,
        partial(load_crops, recipe=recipe),
        build_model,
        build_optimizer,
        loss=partial(loss, recipe.label_smoothing),
        metrics={"accuracy": partial(in_top, 1), "top5_accuracy": partial(in_top, 5)},
        schedule=recipe.schedule,
        load_weights=load_weights,
    )


if __name__ == "__main__":
    main()
