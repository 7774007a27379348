"""Load --weights: a .keras file of ours, or safetensors as torchvision and timm name them."""

from pathlib import Path

import keras
import numpy as np

from runtime.errors import Refusal
from runtime.imagenet.pretrained import Weights, read_weights, weights_that_fit
from runtime.options import Options

TORCHVISION_NAMES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# By the number of axes: Keras has the outputs last, and torchvision first.
TO_TORCHVISION = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


def load_weights(model: keras.Model, options: Options) -> None:
    path = Path(str(options.weights))
    is_keras_file = path.suffix == ".keras" and path.is_file()
    given = as_torchvision(_open_model(path)) if is_keras_file else read_weights(options)
    shapes = {name: array.shape for name, array in as_torchvision(model).items()}
    variables = _by_name(model)
    for name, array in weights_that_fit(given, shapes, options).items():
        variables[name].assign(array.transpose(np.argsort(TO_TORCHVISION[array.ndim])))


def as_torchvision(model: keras.Model) -> Weights:
    return {
        name: variable.numpy().transpose(TO_TORCHVISION[variable.ndim])
        for name, variable in _by_name(model).items()
    }


def _by_name(model: keras.Model) -> dict[str, keras.Variable]:
    return {
        f"{layer.name}.{TORCHVISION_NAMES.get(variable.name)}": variable
        for layer in model.layers
        for variable in layer.weights
    }


def _open_model(path: Path) -> keras.Model:
    try:
        return keras.saving.load_model(path, compile=False)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"--weights {path} is not a Keras model: {error}") from error
