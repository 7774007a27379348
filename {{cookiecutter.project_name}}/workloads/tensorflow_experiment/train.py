"""A starter for your own Keras model. This is the only file that you have to change.

    inv tf-experiment.submit.local.images --processes 2 -- --learning-rate 0.01
    python -m workloads.tensorflow_experiment.train --help    # one worker, as under a debugger

Write it as if for one worker: the loop takes care of the others. See docs/your-model.md.
"""

import keras
from keras import layers

from runtime.data.images import load_images
from runtime.keras.loop import train
from runtime.options import Options
from runtime.samples import Data
from runtime.schedule import warmup_cosine


def load_data(options: Options) -> Data:
    """Any objects with len() whose items are (inputs, target) will do: Data(train, validation)."""
    return load_images(options.data, options.image_size)


def build_model(data: Data, options: Options) -> keras.Model:
    """It has no ReLU or max-pooling, whose kinks make a rounding error grow quickly."""
    return keras.Sequential(
        [
            keras.Input((options.image_size, options.image_size, 3), dtype="uint8"),
            layers.Rescaling(1 / 127.5, offset=-1),  # images reach the device as uint8
            layers.Conv2D(32, 5, strides=2, padding="same", activation="gelu"),
            layers.Conv2D(64, 5, strides=2, padding="same", activation="gelu"),
            layers.Flatten(),
            layers.Dense(128, activation="gelu"),
            layers.Dense(len(data.classes)),
        ]
    )


def build_optimizer(options: Options) -> keras.Optimizer:
    return keras.optimizers.SGD(options.learning_rate, momentum=0.9, nesterov=True)


def build_callbacks(options: Options) -> list[keras.callbacks.Callback]:
    """For example keras.callbacks.EarlyStopping(), or CSVLogger(options.outputs / "log.csv")."""
    return []


def main() -> None:
    options = Options.from_command_line(
        models=["small"], epochs=8, batch_size=64, learning_rate=0.02, image_size=28
    )
    train(
        options,
        load_data,
        build_model,
        build_optimizer,
        # The loss and the metrics give a value for each sample. The loop takes the mean.
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None),
        metrics={"accuracy": keras.metrics.sparse_categorical_accuracy},
        schedule=warmup_cosine,
        build_callbacks=build_callbacks,
    )


if __name__ == "__main__":
    main()
