"""A DataLoader that follows the plan."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from runtime import machine
from runtime.errors import KnownError
from runtime.plan import Share
from runtime.pytorch.device import Device, seed_host_generators
from runtime.pytorch.trainer import Batches
from runtime.run import Run
from runtime.samples import Dataset, Reader

PREFETCH = 2  # shares per loader process


class Loader:
    def __init__(self, dataset: Dataset, run: Run, device: Device) -> None:
        options = run.options
        self.reader = Reader(
            dataset, options.seed, options.micro_batch, default_collate, seed_host_generators
        )
        self.pin = device.is_gpu
        self.processes = options.loader_processes
        if self.processes is None:
            self.processes = machine.default_loader_processes(run.cluster.local_size, device.is_gpu)

    def shared_bytes(self, share: Share) -> int:
        """How much shared memory this loader fills when it runs ahead."""
        if not self.processes or len(share.ids) == 0:
            return 0
        sample = default_collate([self.reader.sample(share, int(share.ids[0]))])
        return _bytes(sample) * len(share.ids) * (self.processes * PREFETCH + 1)

    def load(self, shares: Iterable[Share]) -> Iterator[tuple[Share, Batches]]:
        ahead, current = itertools.tee(shares)
        loader: DataLoader[Any] = DataLoader(
            cast(Any, self.reader),
            sampler=ahead,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.processes or 0,
            prefetch_factor=PREFETCH if self.processes else None,
            pin_memory=self.pin,
        )
        for batches, share in zip(loader, current, strict=True):
            if isinstance(batches, KnownError):
                raise batches
            yield share, batches


def _unchanged(batches: Any) -> Any:
    return batches


def _bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
