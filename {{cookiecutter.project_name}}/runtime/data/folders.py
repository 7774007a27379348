"""Image folders: train/<class>/* and validation/<class>/* (or val/)."""

import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from runtime.data.decode import open_rgb
from runtime.errors import Refusal

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


class ImageFolder:
    """Sorted by class, then by file name. That position is a sample's id."""

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        self.folder = folder
        self.files = [
            (f"{name}/{file}", label)
            for label, name in enumerate(classes)
            for file in _images_in(folder / name)
        ]
        if not self.files:
            raise Refusal(
                f"{folder} has no images in class folders. Lay them out as "
                f"{folder.name}/<class>/<image>, ending in {', '.join(IMAGE_SUFFIXES)}."
            )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        file, label = self.files[index]
        return open_rgb(self.folder / file), label


def read_folders(root: Path) -> tuple[ImageFolder, ImageFolder | None, list[str]]:
    """Training set, validation set and class names. Training alone numbers the classes."""
    classes = _classes_in(root / "train")
    train = ImageFolder(root / "train", classes)
    folder = next((root / name for name in ("validation", "val") if (root / name).is_dir()), None)
    if folder is None:
        return train, None, classes
    if unknown := sorted(set(_classes_in(folder)) - set(classes)):
        raise Refusal(
            f"{folder} has classes that {root / 'train'} lacks: {', '.join(unknown[:10])}. "
            "Add training images for them, or remove them from validation."
        )
    return train, ImageFolder(folder, classes), classes


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _classes_in(folder: Path) -> list[str]:
    return sorted(at.name for at in os.scandir(folder) if at.is_dir() and not _is_hidden(at.name))


def _images_in(folder: Path) -> list[str]:
    """Paths below `folder`, at any depth."""
    found = []
    for parent, subfolders, files in os.walk(folder, followlinks=True, onerror=_unreadable):
        subfolders[:] = [name for name in subfolders if not _is_hidden(name)]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [
            prefix + name
            for name in files
            if name.lower().endswith(IMAGE_SUFFIXES) and not _is_hidden(name)
        ]
    return sorted(found)


def _unreadable(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):  # validation need not have every class
        raise Refusal(f"Cannot list {error.filename}: {error.strerror}.")
