"""Processes that read samples, and hand their arrays over in memory that is used again and again.

They are processes, not tf.data's threads: Python code would hold the interpreter's lock there, and
threads share the random generators that are seeded anew for each sample.
"""

import itertools
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from runtime.errors import TrainingError
from runtime.plan import Share
from runtime.samples import Loaded, Reader, unpack

PREFETCH = 2  # shares per process
SLOT_BYTES = 2**28  # only what is written takes memory; what does not fit goes through a pipe
Places = list[slice]
_reader: Reader  # in a reader process
_slots: list[mmap.mmap]


class ReaderPool:
    def __init__(self, reader: Reader, processes: int) -> None:
        """Make this before TensorFlow starts its threads, which a fork does not survive."""
        self.ahead = processes * PREFETCH
        # Training keeps its slots while validation runs.
        self.slots = [mmap.mmap(-1, SLOT_BYTES) for _ in range(2 * self.ahead)]
        fork = multiprocessing.get_context("fork")
        self.pool = ProcessPoolExecutor(processes, fork, _start_process, (reader, self.slots))
        self.pool.submit(int).result()  # the first task starts the processes

    def read(self, shares: Iterable[Share]) -> Iterator[Loaded]:
        waiting: deque[tuple[int, Future[tuple[bytes, Places]]]] = deque()
        try:
            for share, turn in zip(shares, itertools.cycle(range(self.ahead))):
                done = [self._collect(*waiting.popleft())] if len(waiting) == self.ahead else []
                slot = turn + self.ahead * (share.phase != "train")
                waiting.append((slot, self.pool.submit(_read, share, slot)))
                yield from done
            yield from itertools.starmap(self._collect, waiting)
        except BrokenProcessPool as error:
            raise TrainingError(
                "A loader process has died, most often for lack of memory. Lower "
                "--loader-processes; with 0 you see the error itself."
            ) from error

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)

    def _collect(self, slot: int, future: Future[tuple[bytes, Places]]) -> Loaded:
        pickled, places = future.result()
        copies = [self.slots[slot][place] for place in places]  # TensorFlow may keep what it gets
        return unpack(pickle.loads(pickled, buffers=copies))


def _read(share: Share, slot: int) -> tuple[bytes, Places]:
    places: Places = []

    def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        start = places[-1].stop if places else 0
        place = slice(start, start + buffer.raw().nbytes)
        if place.stop <= SLOT_BYTES:
            _slots[slot][place] = buffer.raw()
            places.append(place)
        return place.stop > SLOT_BYTES

    return pickle.dumps(_reader[share], protocol=5, buffer_callback=keep_in_pickle), places


def _start_process(reader: Reader, slots: list[mmap.mmap]) -> None:
    global _reader, _slots
    _reader, _slots = reader, slots
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the worker's business
    threading.Thread(target=_die_with_worker, daemon=True).start()


def _die_with_worker() -> None:
    if worker := multiprocessing.parent_process():
        worker.join()
        os._exit(0)
