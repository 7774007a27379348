"""Generated images in which a network can tell the class: each class has its colour."""

import io
import struct

import numpy as np
from PIL import Image

from imagenet_tars import CLASSES

NAMES = [CLASSES[index] for index in (0, 65, 999)]


def jpeg(label, number, size=(48, 40)):
    noise = np.random.default_rng([label, number]).integers(0, 100, (size[1], size[0], 3))
    file = io.BytesIO()
    Image.fromarray((noise + 150 * np.eye(3)[label]).astype(np.uint8)).save(file, "JPEG")
    return file.getvalue()


def by_class(count, first=0, **options):
    return {
        name: [jpeg(label, first + number, **options) for number in range(count)]
        for label, name in enumerate(NAMES)
    }


def contents(folder):
    """All files but indexes and records, which have times in them."""
    files = (
        path
        for path in folder.rglob("*")
        if path.is_file() and path.suffix not in (".npz", ".json")
    )
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def records_in(folder, split):
    for shard in sorted(folder.glob(f"{split}-*")):
        content, at = shard.read_bytes(), 0
        while at < len(content):
            [length] = struct.unpack_from("<Q", content, at)
            yield content[at : at + length + 16]
            at += length + 16
