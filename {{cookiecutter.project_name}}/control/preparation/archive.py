"""List the files in a tar archive, or in one that lies inside another, without unpacking it.

The tarfile module takes ten times as long for each member, which here is most of the work.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runtime.errors import Refusal

BLOCK = 512
PLAIN_FILE, LONG_NAME, EXTENDED_HEADER = b"0\0", ord("L"), ord("x")


class Member(NamedTuple):
    name: str  # the last part only, so that it can lead nowhere else
    offset: int  # of its content, in the outermost file
    size: int


def list_members(path: Path, inside: Member | None = None) -> Iterator[Member]:
    """Plain files only: links and folders are passed over."""
    where = f"{inside.name} in {path}" if inside else path
    at, end = (inside.offset, inside.offset + inside.size) if inside else (0, path.stat().st_size)
    long_name = None
    with path.open("rb", buffering=0) as file:
        if sys.platform == "linux":  # reading ahead would fetch the images too
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        while at + BLOCK <= end:
            header = os.pread(file.fileno(), BLOCK, at)
            if not header.strip(b"\0"):
                _check_rest_is_empty(file.fileno(), at, end, where)
                return
            size = _size_in(header)
            if size is None:
                raise Refusal(
                    f"{where} is damaged at byte {at:,}, or is not a plain tar file. If it is "
                    "compressed, unpack it once; otherwise download it again."
                )
            at, kind = at + BLOCK, header[156]
            if at + size > end:
                break
            if kind == LONG_NAME:
                long_name = os.pread(file.fileno(), min(size, 4096), at)
            elif kind == EXTENDED_HEADER:
                found = re.search(rb"\d+ path=(.*)", os.pread(file.fileno(), min(size, 4096), at))
                long_name = found[1] if found else None
            else:
                name, long_name = (long_name or header[:100]).partition(b"\0")[0], None
                if kind in PLAIN_FILE:
                    yield Member(os.fsdecode(name.rpartition(b"/")[2]), at, size)
            at += -(-size // BLOCK) * BLOCK
    raise Refusal(f"{where} is cut off after {end:,} bytes. Finish the download, or repeat it.")


def _size_in(header: bytes) -> int | None:
    """None unless the header is sound."""
    try:
        # The checksum counts its own field as spaces.
        if int(header[148:156].strip(b"\0 "), 8) != sum(header) - sum(header[148:156]) + 8 * 32:
            return None
        size = int(header[124:136].strip(b"\0 ") or b"0", 8)
    except ValueError:
        return None
    return size if size >= 0 else None


def _check_rest_is_empty(file: int, at: int, end: int, where: object) -> None:
    """A download that reserves its space first looks like an archive that ends early."""
    if end - at > 2**20 or os.pread(file, end - at, at).strip(b"\0"):
        raise Refusal(
            f"{where} has a gap at byte {at:,} of {end:,}. Finish the download, or repeat it."
        )
