"""Hand the disk many reads in one call, with Linux's io_submit(2), which Python does not wrap.

One at a time they take four times the CPU, and leave an SSD idle between them.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Sequence
from functools import cache

QUEUE_LENGTH = 64
IO_SETUP, IO_GETEVENTS, IO_SUBMIT = 206, 208, 209  # the calls' numbers on x86-64
# From linux/aio_abi.h. A request has our number for it, the file, an address, a length and an
# offset. An event has that number again, and the result.
REQUEST, EVENT = struct.Struct("=Q12xIQQq16x"), struct.Struct("=Q8xq8x")

Read = tuple[int, int, int]  # the place in the buffer, the length, and the offset in the file
_libc = ctypes.CDLL(None, use_errno=True)


def read_together(file: int, buffer: memoryview, reads: Sequence[Read]) -> list[int]:
    """How many bytes each read got: 0 or less if it failed, or if this system has no queue."""
    results = [0] * len(reads)
    if not (queue := _queue_of(os.getpid())):
        return results
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    requests = [
        REQUEST.pack(number, file, address + place, length, offset)
        for number, (place, length, offset) in enumerate(reads)
    ]
    pending = _call(IO_SUBMIT, queue, len(reads), (ctypes.c_char_p * len(reads))(*requests))
    while pending > 0:
        events = ctypes.create_string_buffer(pending * EVENT.size)
        if (done := _call(IO_GETEVENTS, queue, pending, pending, events, 0)) >= 0:
            for number, result in EVENT.iter_unpack(events.raw[: done * EVENT.size]):
                results[number] = result
            pending -= done
        elif (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return results


@cache
def _queue_of(process: int) -> int:
    """Each process needs its own. It is 0 if there is none to be had."""
    queue = ctypes.c_long()
    if sys.platform == "linux" and platform.machine() == "x86_64":
        _call(IO_SETUP, QUEUE_LENGTH, ctypes.byref(queue))
    return queue.value


def _call(*arguments: object) -> int:
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return _libc.syscall(*widened)
