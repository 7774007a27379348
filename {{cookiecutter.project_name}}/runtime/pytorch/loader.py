"""A DataLoader that follows the plan."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from runtime import machine
from runtime.plan import Plan, Share
from runtime.pytorch.device import Device, seed_host_generators
from runtime.run import Run
from runtime.samples import Data, Loaded, Reader, unpack

PREFETCH = 2  # shares per loader process


class Loader:
    def __init__(self, data: Data, run: Run, device: Device) -> None:
        self.reader = Reader(data, run.options, default_collate, seed_host_generators)
        self.pin = device.is_gpu
        self.processes = run.options.loader_processes
        if self.processes is None:
            self.processes = machine.default_loader_processes(run.cluster.local_size, device.is_gpu)

    def shared_bytes(self, plan: Plan, workers: int) -> int:
        """How much shared memory this loader fills when it runs ahead."""
        if not self.processes:
            return 0
        sample = _bytes(self.reader.example(plan.epochs))  # in the last epoch, as images may grow
        return sample * len(plan.share(1, 0, workers).ids) * (self.processes * PREFETCH + 1)

    def load(self, shares: Iterable[Share]) -> Iterator[Loaded]:
        loader: DataLoader[Any] = DataLoader(
            cast(Any, self.reader),
            sampler=shares,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.processes or 0,
            prefetch_factor=PREFETCH if self.processes else None,
            pin_memory=self.pin,
        )
        for result in loader:
            yield unpack(result)


def _unchanged(batches: Any) -> Any:
    return batches


def _bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
