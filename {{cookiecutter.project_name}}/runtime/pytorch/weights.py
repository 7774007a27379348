"""Save and load a model's weights as safetensors, which holds no code."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from runtime.errors import Refusal
from runtime.run_folder import replacing


def save_weights(model: nn.Module, folder: Path) -> Path:
    # Copies, because the format takes neither channels_last nor tied weights.
    weights = {name: each.cpu().contiguous().clone() for name, each in model.state_dict().items()}
    path = folder / "model.safetensors"
    with replacing(path) as temporary:
        temporary.write_bytes(save(weights))
    return path


def load_weights(model: nn.Module, path: Path) -> None:
    try:
        model.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError) as error:
        raise Refusal(
            f"--weights {path} is not a safetensors file of this model: {error}"
        ) from error
