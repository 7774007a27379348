"""Tars to TFRecords, beside extracting them and then decoding and converting each image.

The peer does what TensorFlow's build_imagenet_data.py does: it decodes each JPEG to check it and to
learn its size, and writes it with TFRecordWriter. Importing TensorFlow is not counted against it.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from commands import inv, python
from imagenet_tars import TRAIN_TAR, read_samples, write_tars


def time_peer(folder: Path) -> float:
    import tensorflow as tf

    before, output = sum(os.times()[:4]), folder / "output"
    output.mkdir()
    subprocess.run(["tar", "xf", folder / TRAIN_TAR, "-C", output], check=True)
    for inner in list(output.glob("*.tar")):
        inner.with_suffix("").mkdir()
        subprocess.run(["tar", "xf", inner, "-C", inner.with_suffix("")], check=True)
        inner.unlink()
    labels = {path: label for label, path in enumerate(sorted(output.iterdir()), start=1)}
    files = list(output.glob("*/*.JPEG"))
    random.shuffle(files)
    with tf.io.TFRecordWriter(str(output / "train-00000-of-00001")) as writer:
        for path in files:
            content, example = path.read_bytes(), tf.train.Example()
            height, width, _ = tf.io.decode_jpeg(content, channels=3).shape
            features = example.features.feature
            features["image/encoded"].bytes_list.value.append(content)
            features["image/height"].int64_list.value.append(height)
            features["image/width"].int64_list.value.append(width)
            features["image/class/label"].int64_list.value.append(labels[path.parent])
            writer.write(example.SerializeToString())
    return sum(os.times()[:4]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help=read_samples.__doc__)
    parser.add_argument("--classes", type=int, default=40, help="each gets all the samples")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(time_peer(options.samples))
        return

    samples = read_samples(options.samples)
    images = [image for [image] in samples.values()]
    train = dict.fromkeys(list(samples)[: options.classes], images)
    thousands = len(train) * len(images) / 1000
    with tempfile.TemporaryDirectory() as scratch:
        tars = write_tars(Path(scratch), train, {})
        where = ["--download-dir", tars, "--target-dir", tars / "output"]
        rows = {
            "Extract, decode, convert": lambda: float(python(__file__, tars, "--peer").stdout),
            "Ours, to TFRecords": lambda: (
                inv("storage.tfrecords.generate-tf-records", *where).cpu_seconds
            ),
            "Ours, to folders": lambda: inv("storage.image.prepare-imagenet", *where).cpu_seconds,
        }
        costs: dict[str, list[float]] = {name: [] for name in rows}
        for name in list(rows) * options.turns:
            costs[name].append(rows[name]() / thousands)
            shutil.rmtree(tars / "output")
    print("CPU-seconds for 1,000 images")
    baseline = statistics.median(costs["Extract, decode, convert"])
    for name, each in costs.items():
        middle = statistics.median(each)
        print(
            f"{name:26} {middle:.3f} ({min(each):.3f} to {max(each):.3f})  {baseline / middle:.1f}x"
        )


if __name__ == "__main__":
    main()
