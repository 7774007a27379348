"""From a share of the plan to batches, with random draws that depend on the sample alone."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from runtime.errors import KnownError, Refusal
from runtime.plan import Share, derive_seed

Sample = tuple[Any, Any]  # inputs and target: arrays or numbers, or tuples or dicts of them


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Sample: ...


@dataclass(frozen=True)
class Data:
    train: Dataset
    validation: Dataset | None = None
    classes: Sequence[str] = ()

    @property
    def validation_samples(self) -> int:
        return 0 if self.validation is None else len(self.validation)

    def check(self, evaluate: bool) -> None:
        if len(self.train) == 0:
            raise Refusal("The training set is empty. Check --data and your load_data().")
        if evaluate and not self.validation_samples:
            raise Refusal("--evaluate needs validation data, and there is none. Check --data.")


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@dataclass(frozen=True)
class Reader:
    """Loads shares. It runs in the loader processes, and any of them gives the same result."""

    dataset: Dataset
    seed: int
    micro_batch: int | None
    collate: Callable[[list[Sample]], Any]
    seed_generators: Callable[[int], None] = seed_generators

    def __getitem__(self, share: Share) -> list[Any] | KnownError:
        """The share's micro-batches. An error is returned, since loaders garble raised ones."""
        try:
            return [
                self.collate([self.sample(share, index) for index in ids.tolist()])
                for ids in share.parts(self.micro_batch)
            ]
        except KnownError as error:
            return error

    def sample(self, share: Share, index: int) -> Sample:
        self.seed_generators(derive_seed(self.seed, share.phase, share.epoch, index))
        sample = self.dataset[index]
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise Refusal(
                f"Sample {index} is not a pair. A data set must return (inputs, target); put "
                "several inputs in a tuple or a dict."
            )
        return sample[0], sample[1]
