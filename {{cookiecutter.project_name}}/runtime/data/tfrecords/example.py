"""tf.train.Example, the message in each record, without TensorFlow."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

IMAGE, LABEL, SYNSET = "image/encoded", "image/class/label", "image/class/synset"
BYTES, NUMBERS = 1, 3  # the fields of a Feature

# The parts of TensorFlow's example.proto and feature.proto that images need.
SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type {
  name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "Numbers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
}
message_type {
  name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "numbers" number: 3 type_name: "Numbers" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_pool = descriptor_pool.DescriptorPool()  # our own, so that it cannot clash with TensorFlow's
_pool.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def encode_example(image: bytes, others: Mapping[str, bytes | int]) -> tuple[bytes, bytes, bytes]:
    """In pieces and by hand, so that the image is not copied. Numbers are from 0 up."""
    start = _entry_start(IMAGE, BYTES, len(image))
    rest = b"".join(map(_entry, others, others.values()))
    return _field_start(1, len(start) + len(image) + len(rest)) + start, image, rest


@lru_cache(maxsize=8192)  # sizes and classes come again and again
def _entry(name: str, value: bytes | int) -> bytes:
    kind, content = (BYTES, value) if isinstance(value, bytes) else (NUMBERS, _varint(value))
    return _short_entry_start(name, kind, len(content)) + content


def _entry_start(name: str, kind: int, length: int) -> bytes:
    """All that comes before a value of that length, built from the inside out."""
    start = b""
    for field in (1, kind, 2):  # a list's value, a feature's list, and an entry's feature
        start = _field_start(field, len(start) + length) + start
    start = _field_start(1, len(name.encode())) + name.encode() + start
    return _field_start(1, len(start) + length) + start


_short_entry_start = lru_cache(maxsize=1024)(_entry_start)


def _field_start(number: int, length: int) -> bytes:
    return (number << 3 | 2).to_bytes() + _varint(length)


def _varint(number: int) -> bytes:
    encoded = b""
    while number > 127:
        encoded += (number & 127 | 128).to_bytes()
        number >>= 7
    return encoded + number.to_bytes()


def decode_example(content: bytes) -> tuple[bytes | None, int | None, bytes | None]:
    """The image, the label and the class's name, each None where the record lacks it."""
    features = Example.FromString(content).features.feature
    lists = features[IMAGE].bytes, features[LABEL].numbers, features[SYNSET].bytes
    image, label, synset = (each.value[0] if each.value else None for each in lists)
    return image, label, synset or None
