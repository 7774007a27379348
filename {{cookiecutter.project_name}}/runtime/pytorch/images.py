"""Images travel as uint8, a quarter of the bytes, and become floats on the device."""

from torch import Tensor


def normalize_images(pixels: Tensor) -> Tensor:
    """From (N, H, W, 3) in 0..255 to (N, 3, H, W) in -1..1. The layout stays channels_last."""
    return pixels.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)
