"""What a checkpoint holds of a Keras run."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from runtime.errors import Refusal
from runtime.keras.callbacks import Callbacks
from runtime.keras.trainer import Trainer


def to_array(value: Any) -> tuple[NDArray[Any], Any] | None:
    if not isinstance(value, keras.Variable | tf.Variable | tf.Tensor):
        return None
    array = np.asarray(value.numpy())  # already a copy
    is_bf16 = array.dtype.name == "bfloat16"  # NumPy cannot store that type
    return array.astype(np.float32) if is_bf16 else array, array.dtype.name


def from_array(array: NDArray[Any], dtype: str) -> tf.Tensor:
    with tf.device("CPU"):
        return tf.cast(array, dtype)


def capture(trainer: Trainer, callbacks: Callbacks) -> dict[str, Any]:
    optimizer, scale = _split(trainer.optimizer)
    return {
        "weights": list(trainer.model.weights),
        "optimizer": optimizer,
        "optimizer_kind": _kind(trainer.optimizer),
        "loss_scale": scale,
        "callbacks": callbacks.state(),
    }


def restore(trainer: Trainer, callbacks: Callbacks, state: dict[str, Any]) -> None:
    optimizer, scale = _split(trainer.optimizer)
    same_shapes = [tuple(v.shape) for v in optimizer] == [
        tuple(v.shape) for v in state["optimizer"]
    ]
    if state["optimizer_kind"] != _kind(trainer.optimizer) or not same_shapes:
        raise Refusal(
            "The checkpoint is from another optimizer, or one for other weights. Change that back, "
            "or start a new run with --weights."
        )
    assign(trainer.model.weights, state["weights"])
    assign(optimizer, state["optimizer"])
    if scale and state["loss_scale"]:  # the precision may have changed
        assign(scale, state["loss_scale"])
    callbacks.restore(state["callbacks"])


def assign(variables: Sequence[keras.Variable], values: Sequence[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _kind(optimizer: keras.Optimizer) -> str:
    return type(getattr(optimizer, "inner_optimizer", optimizer)).__name__


def _split(optimizer: keras.Optimizer) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """The optimizer's variables, and those of the loss scaling around it."""
    inner = list(getattr(optimizer, "inner_optimizer", optimizer).variables)
    ids = set(map(id, inner))
    return inner, [each for each in optimizer.variables if id(each) not in ids]
