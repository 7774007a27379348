"""Save a model, and load its weights."""

from pathlib import Path

import keras

from runtime.errors import Refusal
from runtime.run_folder import replacing


def save_model(model: keras.Model, folder: Path) -> Path:
    path = folder / "model.keras"
    with replacing(path) as temporary:
        model.save(temporary)
    return path


def load_weights(model: keras.Model, path: Path) -> None:
    try:
        model.load_weights(path)
    except (OSError, ValueError, KeyError) as error:
        raise Refusal(f"--weights {path} is not a Keras file of this model: {error}") from error
