"""Choose this worker's device and precision, and tune the process for them."""

from dataclasses import dataclass
from typing import Any

import torch

from runtime import machine
from runtime.cluster import Cluster
from runtime.samples import seed_generators

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Device:
    place: torch.device
    precision: str

    @classmethod
    def claim(cls, cluster: Cluster, precision: str) -> "Device":
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        machine.check_gpu_count(cluster.local_size, gpus)
        machine.warn_of_unused_gpus(gpus)
        torch.set_num_threads(machine.compute_threads(cluster.local_size))
        if not gpus:
            machine.keep_freed_memory()
            return cls(torch.device("cpu"), machine.choose_precision(precision, None))
        place = torch.device("cuda", cluster.local_rank)
        torch.cuda.set_device(place)
        torch.backends.cudnn.benchmark = True
        capability = torch.cuda.get_device_capability(place)
        return cls(place, machine.choose_precision(precision, capability))

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    def autocast(self) -> torch.autocast:
        half = HALF_TYPES.get(self.precision)
        return torch.autocast(self.place.type, half, enabled=half is not None)

    def put(self, value: Any) -> Any:
        """Start copying the tensors in `value` to the device."""
        if isinstance(value, torch.Tensor):
            return value.to(self.place, non_blocking=True)
        if isinstance(value, dict):
            return {key: self.put(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.put(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else items
        return value

    def seed(self, seed: int) -> None:
        seed_host_generators(seed)
        if self.is_gpu:
            torch.cuda.manual_seed(seed)

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()


def seed_host_generators(seed: int) -> None:
    seed_generators(seed)
    torch.default_generator.manual_seed(seed)
