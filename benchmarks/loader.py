"""Our training loader beside torchvision's ImageFolder with Pillow, in images per CPU-second.

Each runs in a DataLoader with a process for each core, on the same real JPEGs, in batches of 32.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from commands import inv, python
from imagenet_tars import read_samples, write_tars


def time_image_folder(folder: Path, as_floats: bool) -> float:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    if as_floats:  # as PyTorch's own ImageNet example does
        steps += [transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.225] * 3)]
    else:
        steps += [transforms.PILToTensor()]
    images = datasets.ImageFolder(folder / "train", transforms.Compose(steps))
    before = sum(os.times()[:4])
    loader = DataLoader(images, 32, shuffle=True, num_workers=os.cpu_count() or 1)
    count = sum(len(labels) for _, labels in loader)
    return count / (sum(os.times()[:4]) - before)


def time_ours(folder: Path, *flags: str) -> float:
    result = json.loads(inv("data.speed", "--data", folder, "--json", *flags).stdout)
    return result["samples"] / result["cpu_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help=read_samples.__doc__)
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--peer", choices=["floats", "uint8"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(time_image_folder(options.samples, options.peer == "floats"))
        return

    train = {name: one * options.copies for name, one in read_samples(options.samples).items()}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_tars(Path(scratch), train, {})
        inv("storage.image.prepare-imagenet", "--target-dir", data)
        inv("storage.tfrecords.generate-tf-records", "--data", data, "--short-side", 256)
        keras, small = ["--workload", "tensorflow_imagenet"], ["--tfrecords", "--epochs", "3"]
        rows = {
            "ImageFolder": lambda: float(python(__file__, data, "--peer", "floats").stdout),
            "ImageFolder, uint8": lambda: float(python(__file__, data, "--peer", "uint8").stdout),
            "Ours, PyTorch, JPEGs": lambda: time_ours(data),
            "Ours, PyTorch, TFRecords at 256": lambda: time_ours(data, *small),
            "Ours, Keras, JPEGs": lambda: time_ours(data, *keras),
            "Ours, Keras, TFRecords at 256": lambda: time_ours(data, *keras, *small),
        }
        turns = [[measure() for measure in rows.values()] for _ in range(options.turns)]
    baseline = statistics.median(turn[0] for turn in turns)
    for name, speeds in zip(rows, zip(*turns, strict=True), strict=True):
        middle, spread = statistics.median(speeds), f"{min(speeds):.0f} to {max(speeds):.0f}"
        print(f"{name:32} {middle:5.0f} ({spread})  {middle / baseline:.2f}x")


if __name__ == "__main__":
    main()
