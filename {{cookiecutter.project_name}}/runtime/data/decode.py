"""Image files to RGB pixels."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from runtime.errors import TrainingError

Pixels = NDArray[np.uint8]  # height, width, 3


def open_rgb(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise TrainingError(
            f"Cannot read the image {path} ({error}). Replace or delete that file."
        ) from error


def to_square(image: Image.Image, size: int) -> Pixels:
    """The largest centred square, resized."""
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    return np.array(image)
