"""A tf.data pipeline that follows the plan.

Samples are read in processes, not in tf.data's threads: Python code would hold the interpreter's
lock there, and threads share the random generators that are seeded anew for each sample.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runtime import machine
from runtime.errors import KnownError, TrainingError
from runtime.keras.device import Device
from runtime.keras.trainer import Batches
from runtime.plan import Share
from runtime.run import Run
from runtime.samples import Data, Reader

PREFETCH = 2  # shares per loader process
_readers: dict[str, Reader] = {}  # by phase, in a loader process


class Loader:
    def __init__(self, data: Data, run: Run, device: Device) -> None:
        """Make this before TensorFlow starts its threads, which a fork does not survive."""
        options = run.options
        self.readers = {
            phase: Reader(dataset, options.seed, options.micro_batch, _stack)
            for phase, dataset in {"train": data.train, "validation": data.validation}.items()
            if dataset is not None
        }
        self.device = device
        processes = options.loader_processes
        if processes is None:
            processes = max(
                1, machine.default_loader_processes(run.cluster.local_size, device.is_gpu)
            )
        self.ahead = processes * PREFETCH
        self.pool = None
        if processes:
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            self.pool = ProcessPoolExecutor(processes, context, _start_process, (self.readers,))
            self.pool.submit(int).result()  # the first task starts the processes

    def load(self, shares: Callable[[], Iterable[Share]]) -> Iterator[tuple[Share, Batches]]:
        """`shares` is called twice: the pipeline's thread runs ahead on a copy of its own."""
        tensors = self._prefetch(self._read_ahead(self.pool, shares())) if self.pool else None
        for share in shares():
            reader = self.readers[share.phase]
            if tensors:
                yield share, [next(tensors) for _ in share.parts(reader.micro_batch)]
            else:
                yield share, keras.tree.map_structure(tf.constant, _checked(reader[share]))

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)

    def _read_ahead(self, pool: ProcessPoolExecutor, shares: Iterable[Share]) -> Iterator[Any]:
        waiting: deque[Future[list[Any] | KnownError]] = deque()
        try:
            for share in shares:
                waiting.append(pool.submit(_read, share))
                if len(waiting) > self.ahead:
                    yield from _checked(waiting.popleft().result())
            for future in waiting:
                yield from _checked(future.result())
        except BrokenProcessPool as error:
            raise TrainingError(
                "A loader process has died, most often for lack of memory. Lower "
                "--loader-processes; with 0 you see the error itself."
            ) from error

    def _prefetch(self, batches: Iterator[Any]) -> Iterator[Any]:
        first = next(batches)
        failures: list[Exception] = []

        def generate() -> Iterator[Any]:
            try:
                yield from itertools.chain([first], batches)
            except Exception as error:  # tf.data would turn it into an UnknownError
                failures.append(error)

        pipeline = tf.data.Dataset.from_generator(generate, output_signature=_signature(first))
        if self.device.is_gpu:  # through pinned memory
            yield from pipeline.apply(tf.data.experimental.prefetch_to_device("/GPU:0", PREFETCH))
        else:
            yield from pipeline.prefetch(PREFETCH)
        if failures:
            raise failures[0]


def _signature(batch: Any) -> Any:
    return tf.nest.map_structure(
        lambda array: tf.TensorSpec((None, *array.shape[1:]), tf.as_dtype(array.dtype)), batch
    )


def _stack(samples: list[Any]) -> Any:
    first = samples[0]
    if isinstance(first, dict):
        return {key: _stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(list(column)) for column in zip(*samples, strict=True))
    stacked = np.stack(samples)
    return stacked.astype(np.float32) if stacked.dtype == np.float64 else stacked


def _checked(batches: list[Any] | KnownError) -> list[Any]:
    if isinstance(batches, KnownError):
        raise batches
    return batches


def _read(share: Share) -> list[Any] | KnownError:
    return _readers[share.phase][share]


def _start_process(readers: dict[str, Reader]) -> None:
    _readers.update(readers)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the worker's business
    threading.Thread(target=_die_with_worker, daemon=True).start()


def _die_with_worker() -> None:
    if worker := multiprocessing.parent_process():
        worker.join()
        os._exit(0)
