"""--gpu-decode: the GPU decodes a share of the training JPEGs, for when the CPUs fall behind.

The crops stay the same, but the pixels differ a little between decoders. So the seed decides which
sample goes where, and never the load on the machine.
"""

import argparse
import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.io import ImageReadMode, decode_jpeg

from runtime.data.decode import Box, Jpeg, Pixels
from runtime.errors import BadSample, Refusal, TrainingError
from runtime.imagenet.crops import Crop, RandomCrops
from runtime.pytorch.device import Device
from runtime.samples import Dataset, Reader, Sample, Spread

log = logging.getLogger(__name__)


def add_flag(parser: argparse.ArgumentParser) -> None:
    how = "of the training JPEGs, from 0 to 1"
    parser.add_argument("--gpu-decode", type=_share, default=0.0, metavar="SHARE", help=how)


def _share(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1, such as 0.5")
    return share


class GpuDecoder:
    def unfinished(self, reader: Reader) -> Reader:
        if reader.data.mix:
            raise Refusal(
                "Mixup needs the pixels in the loader. Leave out --gpu-decode, or use a recipe "
                "without mixup."
            )
        data = replace(reader.data, train=_leaving_some(reader.data.train))
        return replace(reader, data=data, stack=partial(_stack, reader.stack))

    def finish(self, inputs: Any, device: Device) -> Any:
        if not isinstance(inputs, dict):
            return inputs
        crops, size = inputs["crops"], inputs["crops"][0].size
        batch = torch.empty(inputs["count"], size, size, 3, dtype=torch.uint8, device=device.place)
        for row, pixels in zip(inputs["rows"], _cut_out(crops, device.place), strict=True):
            batch[row] = pixels
        if "ready" in inputs:
            batch[device.put(inputs["ready_rows"])] = device.put(inputs["ready"])
        return batch


@dataclass(frozen=True)
class _SomeUndecoded:
    source: RandomCrops

    def set_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Crop | Pixels, int]:
        picture, label = self.source.source[index]
        crop = Crop.at_random(picture, self.source.size)
        leave = isinstance(picture, Jpeg) and random.random() < self.source.options.gpu_decode
        return crop if leave else crop.pixels(), label


def _leaving_some(train: Dataset) -> Dataset:
    if isinstance(train, Spread):
        return replace(train, source=_leaving_some(train.source))
    if not isinstance(train, RandomCrops):
        raise Refusal("--gpu-decode needs the training set of load_crops(). Leave it out.")
    return _SomeUndecoded(train)


def _stack(stack: Callable[[list[Sample]], Any], samples: list[Sample]) -> Any:
    rows = [row for row, (each, _) in enumerate(samples) if isinstance(each, Crop)]
    if not rows:
        return stack(samples)
    inputs = {"count": len(samples), "rows": rows, "crops": [samples[row][0] for row in rows]}
    if ready := sorted(set(range(len(samples))) - set(rows)):
        inputs["ready"] = stack([samples[row] for row in ready])[0]
        inputs["ready_rows"] = torch.tensor(ready)
    return inputs, torch.tensor([label for _, label in samples])


def _cut_out(crops: list[Any], place: torch.device) -> list[Tensor]:
    files = [torch.frombuffer(bytearray(crop.picture.content), dtype=torch.uint8) for crop in crops]
    if place.type == "cuda":  # nvJPEG heeds no stream, and would overwrite memory still in use
        torch.cuda.current_stream().synchronize()
    try:
        images = decode_jpeg(files, ImageReadMode.RGB, place)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:  # ours takes more kinds, or names the bad one
        log.warning("Warning: the CPU decodes this batch, since the GPU could not: %s", failure)
        try:
            return [torch.from_numpy(crop.pixels()) for crop in crops]
        except BadSample as error:
            raise TrainingError(
                f"{error} Replace it, or pass --skip-bad-samples in place of --gpu-decode."
            ) from error
    return [_resize(image, c.box, c.size, c.flip) for image, c in zip(images, crops, strict=True)]


def _resize(image: Tensor, box: Box, size: int, flip: bool) -> Tensor:
    left, top, across, down = map(int, box)
    part = image[None, :, top : top + down, left : left + across].float()
    smooth = min(across, down) >= 2 * size  # where the CPU's decoder scales down
    pixels = interpolate(part, (size, size), mode="bilinear", antialias=smooth)[0].round_()
    return (pixels.flip(2) if flip else pixels).permute(1, 2, 0)
