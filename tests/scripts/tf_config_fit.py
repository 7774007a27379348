"""Keras fit() under MultiWorkerMirroredStrategy."""

import keras
import numpy as np
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
features = np.random.default_rng(rank).normal(size=(128, 4)).astype("float32")
with strategy.scope():
    model = keras.Sequential([keras.layers.Dense(1, input_shape=(4,))])
    model.compile(keras.optimizers.SGD(0.1), "mse")
batches = tf.data.Dataset.from_tensor_slices((features, features.sum(axis=1))).batch(16)
model.fit(batches, epochs=3, verbose=0)
np.save(f"outputs/weights-{rank}.npy", model.get_weights()[0])
