"""Made-up images that a model can learn: a pattern for each class, under noise."""

import numpy as np

from runtime.data.decode import Decoded, Picture


class SyntheticImages:
    def __init__(self, count: int, size: int, classes: int, first_id: int = 0) -> None:
        self.count, self.size, self.classes, self.first_id = count, size, classes, first_id
        self.patterns = np.random.default_rng(0).integers(0, 128, (classes, 4, 4, 3), np.uint8)

    def __len__(self) -> int:
        return self.count

    def fingerprint(self) -> str:
        return "synthetic"

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        label = index % self.classes
        noise = np.random.default_rng(self.first_id + index).integers(
            0, 128, (self.size, self.size, 3), np.uint8
        )
        cell = np.arange(self.size) * 4 // self.size
        return Decoded(self.patterns[label][cell][:, cell] + noise), label


def make_synthetic(size: int, classes: int) -> tuple[SyntheticImages, SyntheticImages, list[str]]:
    train = SyntheticImages(1024, size, classes)
    validation = SyntheticImages(256, size, classes, first_id=len(train))
    return train, validation, [str(label) for label in range(classes)]
