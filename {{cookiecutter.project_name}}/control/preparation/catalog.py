"""The images of one split, and where each one's bytes are."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from control.preparation.archive import Member
from control.preparation.direct_file import read_direct
from runtime.data.folders import ImageFolder
from runtime.data.names import Names
from runtime.errors import BadSample


class Entry(NamedTuple):
    file: str
    offset: int
    size: int
    name: str
    label: int
    class_name: str

    @property
    def title(self) -> str:
        return f"{self.name} in {self.file}" if self.offset else self.file

    def read(self) -> bytes:
        if self.offset:
            return read_direct(self.file, self.offset, self.size)
        try:
            return Path(self.file).read_bytes()
        except OSError as error:
            raise BadSample(f"{self.file} cannot be read: {error.strerror}.") from error


class Catalog:
    """About 50 bytes for each image."""

    def __init__(self, source: Path, classes: Sequence[str]) -> None:
        self.source, self.classes, self._is_folder = str(source), classes, source.is_dir()
        self.names, self.labels = Names(), array("i")
        self.offsets, self.sizes = array("q"), array("q")
        self._digest = hashlib.sha256()

    @classmethod
    def of_folder(cls, images: ImageFolder) -> "Catalog":
        catalog = cls(images.folder, images.classes)
        for index, label in enumerate(images.labels):
            size = 0
            with suppress(OSError):  # reading it will say what is wrong
                status = os.stat(images.path(index))
                size = status.st_size
                catalog._digest.update(str(status.st_mtime_ns).encode())
            catalog.add(label, [Member(images.names[index], 0, size)])
        return catalog

    def add(self, label: int, members: Iterable[Member]) -> None:
        members = list(members)
        self.names.extend(member.name for member in members)
        self.offsets.extend(member.offset for member in members)
        self.sizes.extend(member.size for member in members)
        self.labels.extend([label] * len(members))
        listing = "".join(
            f"{label}/{self.classes[label]}/{member.name}/{member.size}\n" for member in members
        )
        self._digest.update(os.fsencode(listing))

    @property
    def fingerprint(self) -> str:
        """Of the classes, names and sizes, and in a folder of the times of change."""
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Entry:
        name, label = self.names[index], self.labels[index]
        class_name = self.classes[label]
        file = f"{self.source}/{class_name}/{name}" if self._is_folder else self.source
        return Entry(file, self.offsets[index], self.sizes[index], name, label, class_name)
