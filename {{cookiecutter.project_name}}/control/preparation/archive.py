"""List the files in a tar archive, or in one that lies inside another, without unpacking it.

The tarfile module takes ten times as long for each member, which here is most of the work.
"""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from control.preparation.direct_file import DirectReader
from runtime.errors import Refusal

BLOCK = 512
PLAIN_FILE, LONG_NAME, EXTENDED_HEADER = b"0\0", ord("L"), ord("x")
END_OF_ARCHIVE = bytes(BLOCK)


class Member(NamedTuple):
    name: str  # the last part only, so that it can lead nowhere else
    offset: int  # of its content, in the outermost file
    size: int


def list_members(path: Path) -> list[Member]:
    """Plain files only, sorted by name: links and folders are passed over."""
    with closing(DirectReader(path)) as file:
        walk = _Walk(file, 0, path.stat().st_size, str(path))
        while not walk.finished:
            walk.step(file.read(walk.at, BLOCK))
    return walk.sorted_members()


def list_inner_members(path: Path, inner_tars: Sequence[Member]) -> list[list[Member]]:
    """A header says where the next one is, so only those of different tars can be read at once."""
    with closing(DirectReader(path)) as file:
        walks = [
            _Walk(file, offset, offset + size, f"{name} in {path}")
            for name, offset, size in inner_tars
        ]
        while going := [walk for walk in walks if not walk.finished]:
            headers = file.read_all([(walk.at, BLOCK) for walk in going])
            for walk, header in zip(going, headers, strict=True):
                walk.step(header)
    return [walk.sorted_members() for walk in walks]


class _Walk:
    """From header to header through one archive."""

    def __init__(self, file: DirectReader, start: int, end: int, where: str) -> None:
        self.file, self.at, self.end, self.where = file, start, end, where
        self.members: list[Member] = []
        self.long_name: bytes | None = None
        self.finished = False

    def step(self, header: bytes) -> None:
        start = self.at + BLOCK
        self._check_reaches(start)
        if header == END_OF_ARCHIVE:
            self._finish()
            return
        if (size := _size_in(header)) is None:
            raise Refusal(
                f"{self.where} is damaged at byte {self.at:,}, or is not a plain tar file. If it "
                "is compressed, unpack it once; otherwise download it again."
            )
        self._check_reaches(start + size)
        kind = header[156]
        if kind == LONG_NAME:
            self.long_name = self.file.read(start, min(size, 4096))
        elif kind == EXTENDED_HEADER:
            found = re.search(rb"\d+ path=(.*)", self.file.read(start, min(size, 4096)))
            self.long_name = found[1] if found else None
        else:
            name, self.long_name = (self.long_name or header[:100]).partition(b"\0")[0], None
            if kind in PLAIN_FILE:
                self.members.append(Member(os.fsdecode(name.rpartition(b"/")[2]), start, size))
        self.at = start + -(-size // BLOCK) * BLOCK

    def sorted_members(self) -> list[Member]:
        self.members.sort()
        for first, second in pairwise(member.name for member in self.members):
            if first == second and not first.startswith("."):
                raise Refusal(f"{self.where} has two files called {first}. Pack it with only one.")
        return self.members

    def _check_reaches(self, offset: int) -> None:
        if offset > self.end:
            raise Refusal(
                f"{self.where} is cut off after {self.end:,} bytes. Finish the download, or "
                "repeat it."
            )

    def _finish(self) -> None:
        # A download that reserves its space first looks like an archive that ends early.
        rest = self.end - self.at
        if rest > 2**20 or self.file.read(self.at, rest).strip(b"\0"):
            raise Refusal(
                f"{self.where} has a gap at byte {self.at:,} of {self.end:,}. Finish the download, "
                "or repeat it."
            )
        self.finished = True


def _size_in(header: bytes) -> int | None:
    """None unless the header is sound."""
    try:
        checksum = int(header[148:156].strip(b"\0 "), 8)
        size = int(header[124:136].strip(b"\0 ") or b"0", 8)
    except ValueError:
        return None
    # The checksum adds up the bytes, with spaces in its own place. So does the low half of
    # Adler-32, modulo 65,521 and ten times as fast as sum().
    total = zlib.adler32(header[:148] + b" " * 8 + header[156:], 0) & 0xFFFF
    return size if size >= 0 and total == checksum % 65_521 else None
