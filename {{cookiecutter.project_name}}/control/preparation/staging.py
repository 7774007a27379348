"""Output grows under another name, and gets its own only when it is whole."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.errors import KnownError, Refusal
from runtime.run_folder import write_json

# Raise this when the same input would give other output, so that old parts are not continued.
PREPARATION_FORMAT = 1
RECORD = ".prepared.json"
GO_ON = "What is finished is kept: run the same command again to go on."


@dataclass(frozen=True)
class Output:
    path: Path
    settings: dict[str, Any]  # all that decides the content

    @property
    def unfinished(self) -> Path:
        return self.path.with_name(f"unfinished-{self.path.name}")

    def is_finished(self) -> bool:
        if self._is_ours(self.path):
            return True
        if self.path.is_symlink() or _has_content(self.path):
            raise Refusal(
                f"{self.path} exists, and was not made from this input with these flags. Nothing "
                "is overwritten: move it away, or choose another folder with --target-dir."
            )
        return False

    def begin(self) -> None:
        if not self._is_ours(self.unfinished):
            if (self.unfinished / RECORD).exists():  # begun with other input or flags
                shutil.rmtree(self.unfinished)
            elif any(RECORD not in each.name for each in self.unfinished.glob("*")):
                raise Refusal(f"{self.unfinished} is in the way, and is not ours. Move it away.")
            write_json(self.unfinished / RECORD, {"format": PREPARATION_FORMAT, **self.settings})
        for torn in self.unfinished.glob(".[0-9]*-*"):
            torn.unlink()

    def finish(self) -> None:
        self.unfinished.rename(self.path)

    def _is_ours(self, folder: Path) -> bool:
        try:
            record = json.loads((folder / RECORD).read_bytes())
        except (OSError, ValueError):
            return False
        return record == {"format": PREPARATION_FORMAT, **self.settings}


def _has_content(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


@contextmanager
def writing_into(target: Path) -> Iterator[None]:
    """Only one command at a time. A full disk or Ctrl-C gets a message."""
    target.mkdir(parents=True, exist_ok=True)
    lock = os.open(target, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"Another command is writing into {target}. Wait for it.") from None
        except OSError:  # some network file systems cannot lock
            pass
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise KnownError(f"The disk of {target} is full. Free some space. {GO_ON}") from error
    except KeyboardInterrupt:
        raise KnownError(f"Interrupted. {GO_ON}") from None
    finally:
        os.close(lock)


def check_free_space(target: Path, needed: int, files: int) -> None:
    if (free := shutil.disk_usage(target).free) < needed:
        raise Refusal(
            f"The disk of {target} has {free / 1e6:,.0f} MB free, and this needs "
            f"{needed / 1e6:,.0f} MB. Free some space, choose another --target-dir, or make "
            "TFRecords with --short-side 256, which take about a quarter."
        )
    disk = os.statvfs(target)
    if disk.f_files and disk.f_favail < files:
        raise Refusal(
            f"The disk of {target} has room for {disk.f_favail:,} more files, and this needs "
            f"{files:,}. Choose another --target-dir, or make TFRecords straight from the tars."
        )
