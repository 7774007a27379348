"""Write a large file past the page cache.

Filling the cache costs more than all the rest of packing, and pushes out what is still needed.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

BUFFER_BYTES = 2**22


def write_direct(path: Path, pieces: Iterable[bytes]) -> None:
    buffer, filled = memoryview(mmap.mmap(-1, BUFFER_BYTES)), 0  # aligned, as O_DIRECT needs
    with path.open("wb", buffering=0) as file:
        with suppress(OSError):  # not every file system has it
            fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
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
