"""Memory and start-up with as many samples as ImageNet has, as tiny images that fit any disk."""

import argparse
import io
import tempfile
from pathlib import Path

from PIL import Image

from commands import inv, python
from imagenet_tars import CLASSES, write_tars

# What a worker does before its first step, but for importing the framework.
START_WORKER = """
import sys, time, psutil
from runtime.imagenet import crops, recipes
options, recipe = recipes.parse_options(["resnet50"])
before, started = psutil.Process().memory_info().rss, time.perf_counter()
data = crops.load_crops(options, recipe)
[data.train[index] for index in options.plan(len(data.train), 1).share(1, 0, 1).ids.tolist()]
grown = (psutil.Process().memory_info().rss - before) / 2**20
print(f"first batch after {time.perf_counter() - started:.2f} s, {grown:.0f} MB")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folders", action="store_true", help="also extract: 1.28 million files")
    options = parser.parse_args()
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "JPEG", optimize=True)
    for per_class in (13, 128, 1282):
        with tempfile.TemporaryDirectory() as scratch:
            train = dict.fromkeys(CLASSES, [image.getvalue()] * per_class)
            data = write_tars(Path(scratch), train, {})
            done = inv("storage.tfrecords.generate-tf-records", "--data", data)
            print(f"{per_class},000: packed in {done.seconds:.0f} s, {done.megabytes:.0f} MB")
            print(
                "  TFRecords:",
                python("-c", START_WORKER, "--data", data, "--tfrecords").stdout,
                end="",
            )
            print(f"  index: {(data / 'tfrecords/index-train.npz').stat().st_size / 2**20:.1f} MB")
            if options.folders:
                done = inv("storage.image.prepare-imagenet", "--target-dir", data)
                print(f"  extracted in {done.seconds:.0f} s, {done.megabytes:.0f} MB")
                print("  folders:", python("-c", START_WORKER, "--data", data).stdout, end="")


if __name__ == "__main__":
    main()
