"""Read and write large files past the page cache.

Filling the cache costs more than all the rest of packing, and pushes out what is still needed.
"""

import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from control.preparation.queued_reads import QUEUE_LENGTH, Read, read_together

BUFFER_BYTES = 2**22
BLOCK = 4096  # past the cache, only whole ones can be read and written
Span = tuple[int, int]  # offset and size


def _aligned_buffer() -> memoryview:
    memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel pins each page for each transfer
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


# One of each for a process, since fresh memory is costly too.
_read_buffer, _write_buffer = _aligned_buffer(), _aligned_buffer()


class DirectReader:
    def __init__(self, path: Path) -> None:
        self._direct, self._plain = os.open(path, os.O_RDONLY), os.open(path, os.O_RDONLY)
        _bypass_cache(self._direct)
        if sys.platform == "linux":  # reading ahead would fetch what lies between the spans
            os.posix_fadvise(self._plain, 0, 0, os.POSIX_FADV_RANDOM)

    def close(self) -> None:
        os.close(self._direct)
        os.close(self._plain)

    def read(self, offset: int, size: int) -> bytes:
        """The usual way, which works everywhere."""
        return os.pread(self._plain, size, offset)

    def read_all(self, spans: Iterable[Span]) -> Iterator[bytes]:
        for batch, reads in _batches(spans):
            results = read_together(self._direct, _read_buffer, reads)
            for (offset, size), (place, _, _), got in zip(batch, reads, results, strict=True):
                skip = offset % BLOCK
                if got >= skip + size:
                    yield _read_buffer[place + skip : place + skip + size].tobytes()
                else:
                    yield self.read(offset, size)


def _batches(spans: Iterable[Span]) -> Iterator[tuple[list[Span], list[Read]]]:
    """As many spans as the buffer and the queue hold, each widened to whole blocks."""
    batch: list[Span] = []
    reads: list[Read] = []
    filled = 0
    for offset, size in spans:
        skip = offset % BLOCK
        length = min(-(-(skip + size) // BLOCK) * BLOCK, BUFFER_BYTES)
        if filled + length > BUFFER_BYTES or len(batch) == QUEUE_LENGTH:
            yield batch, reads
            batch, reads, filled = [], [], 0
        batch.append((offset, size))
        reads.append((filled, length, offset - skip))
        filled += length
    yield batch, reads


def _bypass_cache(file: int) -> None:
    with suppress(OSError):  # not every file system can
        fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))


def write_direct(path: Path, pieces: Iterable[bytes]) -> None:
    buffer, filled = _write_buffer, 0
    with path.open("wb", buffering=0) as file:
        _bypass_cache(file.fileno())
        for piece in pieces:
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
