"""Read and write large files past the page cache.

Filling the cache costs more than all the rest of packing, and pushes out what is still needed.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

BUFFER_BYTES = 2**22
BLOCK = 4096


def read_direct(path: str, offset: int, size: int) -> bytes:
    file, buffer = _open_for_reading(path)
    skip = offset % BLOCK
    if (length := -(-(skip + size) // BLOCK) * BLOCK) <= len(buffer):
        with suppress(OSError):
            if os.preadv(file, [buffer[:length]], offset - skip) >= skip + size:
                return bytes(buffer[skip : skip + size])
    with open(path, "rb") as plain:
        return os.pread(plain.fileno(), size, offset)


@cache
def _open_for_reading(path: str) -> tuple[int, memoryview]:
    file = os.open(path, os.O_RDONLY)
    _bypass_cache(file)
    return file, _aligned_buffer()


def _bypass_cache(file: int) -> None:
    with suppress(OSError):  # not every file system can
        fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))


def _aligned_buffer() -> memoryview:
    return memoryview(mmap.mmap(-1, BUFFER_BYTES))


def write_direct(path: Path, pieces: Iterable[bytes]) -> None:
    buffer, filled = _aligned_buffer(), 0
    with path.open("wb", buffering=0) as file:
        _bypass_cache(file.fileno())
        for piece in (memoryview(each) for each in pieces):
            while len(piece) >= (room := BUFFER_BYTES - filled):
                buffer[filled:], piece, filled = piece[:room], piece[room:], 0
                _write_all(file.fileno(), buffer)
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)
        _write_all(file.fileno(), buffer[:filled])


def _write_all(file: int, content: memoryview) -> None:
    while content:
        try:
            written = os.write(file, content)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fcntl.fcntl(file, fcntl.F_SETFL, 0)  # the rest is not aligned
            written = os.write(file, content)
        content = content[written:]
