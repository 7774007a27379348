import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from runtime.data.images import load_images
from runtime.errors import Refusal


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4), (200, 100, 50)).save(root / name, "PNG")


def write_idx(path, values):
    header = struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape)
    content = header + values.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def labels(dataset):
    return [dataset[index][1] for index in range(len(dataset))]


def test_a_class_that_validation_lacks_does_not_shift_the_labels(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png")
    write_images(tmp_path, "val/a/1.png", "val/c/1.png")
    assert labels(load_images(tmp_path, 4).validation) == [0, 2]


def test_a_class_that_only_validation_has_is_refused_by_name(tmp_path):
    write_images(tmp_path, "train/a/1.png", "validation/zebra/1.png")
    with pytest.raises(Refusal, match="zebra"):
        load_images(tmp_path, 4)


def test_hidden_files_are_neither_classes_nor_samples(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/a/._1.png", "train/.ipynb_checkpoints/1.png")
    data = load_images(tmp_path, 4)
    assert (data.classes, len(data.train)) == (["a"], 1)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_load(tmp_path, suffix):
    for split, count in (("train", 3), ("t10k", 2)):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte{suffix}", np.full((count, 4, 4), 9))
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte{suffix}", np.arange(count))
    data = load_images(tmp_path, 4)
    assert (labels(data.train), labels(data.validation)) == ([0, 1, 2], [0, 1])
    assert np.array_equal(data.train[0][0], np.full((4, 4, 3), 9))


def test_a_cut_off_idx_file_is_refused_by_name(tmp_path):
    images = tmp_path / "train-images-idx3-ubyte"
    write_idx(images, np.zeros((3, 4, 4)))
    write_idx(tmp_path / "train-labels-idx1-ubyte", np.arange(3))
    images.write_bytes(images.read_bytes()[:-5])
    with pytest.raises(Refusal, match=images.name):
        load_images(tmp_path, 4)
