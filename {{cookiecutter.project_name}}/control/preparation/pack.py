"""Write shuffled TFRecord shards as TensorFlow's own converter would, and their index."""

import io
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from control.cli import say
from control.preparation.catalog import Catalog, Entry
from control.preparation.checks import Checks
from control.preparation.direct_file import write_direct
from control.preparation.imagenet import class_texts
from control.preparation.parallel import in_parallel
from control.preparation.staging import Output, check_free_space, writing_into
from runtime.data.decode import Box, Jpeg, Picture
from runtime.data.resize import resize, size_with_short_side
from runtime.data.tfrecords.example import IMAGE, LABEL, SYNSET, encode_example
from runtime.data.tfrecords.index import Index, index_name
from runtime.data.tfrecords.records import framed
from runtime.errors import BadSample, Refusal
from runtime.plan import derive_seed, permute
from runtime.run_folder import replacing

# These give ImageNet its usual 1,024 and 128 shards.
IMAGES_PER_SHARD = {"train": 1252, "validation": 391}
FIRST_LABEL = 1  # TensorFlow keeps 0 for the background
QUICK_TO_DECODE, NEARLY_LOSSLESS = {"quality": 90}, {"quality": 98, "subsampling": 0}
BYTES_PER_RECORD = 400  # besides the image


@dataclass(frozen=True)
class Shard:
    path: Path
    catalog: Catalog
    positions: range  # in the shuffled catalog

    def ids(self) -> list[int]:
        positions = np.arange(self.positions.start, self.positions.stop)
        return permute(positions, len(self.catalog), derive_seed("shards")).tolist()

    def is_written(self) -> bool:
        return self.path.exists() and _own_index(self.path).exists()


def pack(
    catalogs: dict[str, Catalog], target: Path, short_side: int | None, checks: Checks
) -> None:
    settings = {split: catalog.fingerprint for split, catalog in catalogs.items()}
    output = Output(
        target / "tfrecords", settings | {"--short-side": short_side, "--decode": checks.decode}
    )
    with writing_into(target):
        if output.is_finished():
            say(f"The TFRecords are already in {output.path}")
            return
        output.begin()
        shards = {
            split: list(_shards(split, catalogs[split], output.unfinished)) for split in catalogs
        }
        due = [shard for split in shards for shard in shards[split] if not shard.is_written()]
        # A shrunken photograph takes about half of this.
        largest = short_side**2 if short_side else math.inf
        sizes = (shard.catalog.sizes[index] for shard in due for index in shard.ids())
        check_free_space(
            target, int(sum(min(size, largest) + BYTES_PER_RECORD for size in sizes)), len(due)
        )

        jobs = (
            (
                (shard.path, [shard.catalog[index] for index in shard.ids()], short_side, checks),
                len(shard.positions),
            )
            for shard in due
        )
        list(in_parallel(_write_shard, jobs, sum(len(shard.positions) for shard in due), "Packing"))
        for split, catalog in catalogs.items():
            _write_index(split, catalog, shards[split])
        output.finish()
        for part in output.path.glob(".index-*"):
            part.unlink()
    say(f"The TFRecords are in {output.path}")


def _shards(split: str, catalog: Catalog, folder: Path) -> Iterator[Shard]:
    images = len(catalog)
    # A small set gets a few shards too, so that several cores can work on it.
    count = max(math.ceil(images / IMAGES_PER_SHARD[split]), min(8, images // 64))
    for number in range(count):
        positions = range(images * number // count, images * (number + 1) // count)
        yield Shard(folder / f"{split}-{number:05}-of-{count:05}", catalog, positions)


def _own_index(shard: Path) -> Path:
    return shard.with_name(f".index-{shard.name}")


def _write_shard(path: Path, entries: list[Entry], short_side: int | None, checks: Checks) -> None:
    lengths, labels, texts = [], [], class_texts()
    # Quick decoding matters for training. In validation it would cost a point of accuracy.
    quality = QUICK_TO_DECODE if path.name.startswith("train") else NEARLY_LOSSLESS

    def pieces() -> Iterator[bytes]:
        for entry, original, picture in checks.open(entries):
            try:
                jpeg, (width, height) = _as_jpeg(original, picture, entry.title, short_side, quality)
            except BadSample as error:
                checks.refuse_or_skip(error)
                continue
            content = encode_example(
                {
                    IMAGE: jpeg,
                    "image/format": b"JPEG",
                    "image/filename": os.fsencode(entry.name),
                    "image/height": height,
                    "image/width": width,
                    "image/channels": 3,
                    "image/colorspace": b"RGB",
                    LABEL: entry.label + FIRST_LABEL,
                    SYNSET: os.fsencode(entry.class_name),
                    "image/class/text": os.fsencode(texts.get(entry.class_name, entry.class_name)),
                }
            )
            yield from framed(content)
            lengths.append(len(content))
            labels.append(entry.label + FIRST_LABEL)

    with replacing(path) as temporary:
        write_direct(temporary, pieces())
    Index.of_shard(path, lengths, labels, {}).save(_own_index(path))


def _as_jpeg(
    content: bytes, picture: Picture, name: str, short_side: int | None, quality: dict[str, int]
) -> tuple[bytes, tuple[int, int]]:
    """Any reader decodes the result. A usual JPEG that is small enough stays as it is."""
    size = whole = picture.width, picture.height
    if short_side and min(whole) > short_side:
        size = size_with_short_side(picture, short_side)
    if size == whole and isinstance(picture, Jpeg):
        return content, size
    if max(size) > 65_500:
        raise BadSample(f"{name} has a side of {max(size)} pixels, which a JPEG cannot hold.")
    encoded = io.BytesIO()
    quality = NEARLY_LOSSLESS if size == whole else quality
    Image.fromarray(resize(picture, Box(0, 0, *whole), *size)).save(encoded, "JPEG", **quality)
    return encoded.getvalue(), size


def _write_index(split: str, catalog: Catalog, shards: list[Shard]) -> None:
    parts = [Index.load(_own_index(shard.path)) for shard in shards]
    index = Index.join([part for part in parts if part])
    if split == "train" and (
        empty := set(range(len(catalog.classes))) - set(index.labels - FIRST_LABEL)
    ):
        raise Refusal(
            f"Every image of {catalog.classes[min(empty)]} was skipped. Remove that class."
        )
    names = dict(enumerate(catalog.classes, start=FIRST_LABEL))
    replace(index, names=names).save(shards[0].path.with_name(index_name(split)))
    written = len(index.labels)
    say(
        f"{split}: {written:,} images in {len(shards)} shard(s), {len(catalog) - written:,} skipped"
    )
