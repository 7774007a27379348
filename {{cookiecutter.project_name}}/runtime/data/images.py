"""Labelled images from whichever layout a folder has, as uint8 arrays of one size."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runtime.data.decode import Pixels, to_square
from runtime.data.folders import read_folders
from runtime.data.idx import find_idx_files, read_idx
from runtime.data.synthetic import make_synthetic
from runtime.errors import Refusal
from runtime.samples import Data, Dataset

log = logging.getLogger(__name__)
Augment = Callable[[Pixels], Pixels]


@dataclass(frozen=True)
class SquareImages:
    source: Dataset
    size: int
    augment: Augment | None = None

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        image, label = self.source[index]
        pixels = to_square(image, self.size)
        # A flip is a view with negative strides, which a framework cannot wrap.
        return self.augment(pixels).copy() if self.augment else pixels, label


def load_images(folder: Path | None, size: int, augment: Augment | None = None) -> Data:
    """Image folders, IDX files, or synthetic images for None. `augment` is for training only."""
    train, validation, classes = _read(folder, size)
    data = Data(
        SquareImages(train, size, augment),
        None if validation is None else SquareImages(validation, size),
        classes,
    )
    log.info(
        "%s: %d training and %d validation images in %d classes",
        *(folder or "Synthetic data", len(train), data.validation_samples, len(classes)),
    )
    return data


def _read(folder: Path | None, size: int) -> tuple[Dataset, Dataset | None, list[str]]:
    if folder is None:
        return make_synthetic(size)
    if not folder.is_dir():
        raise Refusal(f"There is no folder {folder}. Check --data, or DATA in .env.")
    if (folder / "train").is_dir():
        return read_folders(folder)
    if find_idx_files(folder):
        return read_idx(folder)
    raise Refusal(
        f"{folder} has neither train/<class>/ folders of images nor IDX files. Check --data, or "
        "DATA in .env; `inv data.sample` writes an example."
    )
