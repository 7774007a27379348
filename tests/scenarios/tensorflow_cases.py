import keras

import cases
import runtime.options  # noqa: F401 (tells `inv submit` that this script suits both strategies)
from runtime.keras import loop
from runtime.schedule import constant, warmup_cosine
from workloads.tensorflow_experiment import train as starter


class StopAtStep3(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch == 2


def build_model(data, options):
    values = features = keras.Input((4,), name="features")
    if options.case in ("batch_statistics", *cases.STATEFUL):
        values = keras.layers.BatchNormalization(momentum=0.9, center=False, scale=False)(values)
    if options.case in cases.STATEFUL:
        values = keras.layers.Dropout(0.3)(values)
    outputs = keras.layers.Dense(3, kernel_initializer="zeros")(values)
    return keras.Model({"features": features}, outputs)


def build_callbacks(options):
    if options.case == "hooks":
        return [
            keras.callbacks.EarlyStopping("val_accuracy", min_delta=100, patience=1),
            keras.callbacks.CSVLogger(options.outputs / "log.csv", append=True),
            keras.callbacks.ModelCheckpoint(options.outputs / "epoch-{epoch}.keras"),
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 / 2**epoch),
        ]
    return [StopAtStep3()] if options.case == "stop" and options.rank == 1 else []


def train(options):
    stateful = options.case in cases.STATEFUL
    optimizer = keras.optimizers.Adam if stateful else keras.optimizers.SGD
    loop.train(
        options,
        cases.load_data,
        build_model,
        lambda options: optimizer(options.learning_rate),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None),
        metrics={"accuracy": keras.metrics.sparse_categorical_accuracy},
        schedule=warmup_cosine if stateful else constant,
        build_callbacks=build_callbacks,
    )


cases.run_cases(loop, starter, train)
