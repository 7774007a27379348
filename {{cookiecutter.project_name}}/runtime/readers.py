"""Processes that read samples, and hand their arrays over in memory that is used again and again.

A DataLoader takes new shared memory for every batch, which costs half as much as decoding small
JPEGs does. tf.data's threads would share Python's lock, and the generators that each sample seeds.
"""

import io
import mmap
import multiprocessing
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from queue import SimpleQueue

import numpy as np

from runtime.errors import TrainingError
from runtime.machine import die_with_parent
from runtime.plan import Share
from runtime.samples import Loaded, Reader, unpack
from runtime.stopping import STOP_SIGNALS

PREFETCH = 2  # shares per process
SLOT_BYTES = 2**28  # only what is written takes memory; what does not fit goes through a pipe
Parcel = tuple[bytes, list[slice]]  # a pickle, and where in the slot its arrays are
_pool: "ReaderPool"  # in a reader process


class ReaderPool:
    def __init__(
        self,
        reader: Reader,
        processes: int,
        pickler: type[pickle.Pickler] = pickle.Pickler,
        on_start: Callable[[], object] = lambda: None,  # in each process
        on_arrival: Callable[[Loaded], Loaded] = lambda loaded: loaded,  # in a thread of ours
    ) -> None:
        self.reader, self.pickler, self.on_arrival = reader, pickler, on_arrival
        self.slots = [mmap.mmap(-1, SLOT_BYTES) for _ in range(processes * PREFETCH)]
        self.free_slots: SimpleQueue[int] = SimpleQueue()
        for slot in range(len(self.slots)):
            self.free_slots.put(slot)
        fork = multiprocessing.get_context("fork")
        self.processes = ProcessPoolExecutor(processes, fork, _start_process, (self, on_start))
        self.processes.submit(int).result()  # the first task starts them
        self.collector = ThreadPoolExecutor(1)

    def read(self, shares: Iterable[Share]) -> Iterator[Loaded]:
        waiting: deque[Future[Loaded]] = deque()
        try:
            for share in shares:
                slot = self.free_slots.get()
                parcel = self.processes.submit(_read, share, slot)
                waiting.append(self.collector.submit(self._collect, parcel, slot))
                if len(waiting) == len(self.slots):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        except BrokenProcessPool as error:
            for process in multiprocessing.active_children():
                process.kill()  # the pool would wait for them to heed a SIGTERM
            raise TrainingError(
                "A loader process has died, most often for lack of memory. Lower "
                "--loader-processes; with 0 you see the error itself."
            ) from error

    def close(self) -> None:
        self.processes.shutdown(cancel_futures=True)
        self.collector.shutdown()

    def _collect(self, parcel: Future[Parcel], slot: int) -> Loaded:
        try:
            pickled, places = parcel.result()
            copies = [np.frombuffer(self.slots[slot], np.uint8)[place].copy() for place in places]
        finally:
            self.free_slots.put(slot)
        return self.on_arrival(unpack(pickle.loads(pickled, buffers=copies)))


def _read(share: Share, slot: int) -> Parcel:
    places: list[slice] = []

    def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        start = places[-1].stop if places else 0
        place = slice(start, start + buffer.raw().nbytes)
        if place.stop <= SLOT_BYTES:
            _pool.slots[slot][place] = buffer.raw()
            places.append(place)
        return place.stop > SLOT_BYTES

    pickled = io.BytesIO()
    _pool.pickler(pickled, 5, buffer_callback=keep_in_pickle).dump(_pool.reader[share])
    return pickled.getvalue(), places


def _start_process(pool: ReaderPool, on_start: Callable[[], object]) -> None:
    global _pool
    _pool = pool
    for number in STOP_SIGNALS:  # the worker needs us until it has saved
        signal.signal(number, signal.SIG_IGN)
    die_with_parent()
    on_start()
