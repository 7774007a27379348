"""A loop of one's own with Horovod's tape."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

hvd.init()
model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(4,))])
optimizer = tf.keras.optimizers.SGD(0.1)
hvd.broadcast_variables(model.variables, root_rank=0)
for features in np.random.default_rng(hvd.rank()).normal(size=(24, 8, 4)).astype("float32"):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(features)[:, 0] - features.sum(axis=1)) ** 2)
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
np.save(f"outputs/weights-{hvd.rank()}.npy", model.get_weights()[0])
