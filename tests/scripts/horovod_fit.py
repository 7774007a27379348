"""Keras fit() under Horovod, as people wrote it before Keras 3."""

import horovod.tensorflow.keras as hvd
import numpy as np
from tensorflow import keras

hvd.init()
features = np.random.default_rng(hvd.rank()).normal(size=(64, 4)).astype("float32")
model = keras.Sequential([keras.layers.Dense(1, input_shape=(4,))])
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5)), "mse")
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(initial_lr=0.1, warmup_epochs=1),
]
model.fit(features, features.sum(axis=1), batch_size=8, epochs=3, callbacks=callbacks, verbose=0)
np.save(f"outputs/weights-{hvd.rank()}.npy", model.get_weights()[0])
