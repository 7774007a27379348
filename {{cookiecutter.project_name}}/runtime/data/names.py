"""A list of a million file names that stays small.

As separate strings they would take several times the memory, and again in each loader process,
because Python writes to every object that it reads.
"""

import hashlib
import os
from array import array
from collections.abc import Iterable


class Names:
    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q", [0])

    def extend(self, names: Iterable[str]) -> None:
        for name in names:
            self._text += os.fsencode(name)
            self._ends.append(len(self._text))

    def fingerprint(self) -> str:
        return hashlib.sha256(self._text).hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self._text[self._ends[index] : self._ends[index + 1]]))
