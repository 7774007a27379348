"""End a run that has stopped moving, and name the worker that the others wait for.

Each worker counts the meetings (sums over all workers) that it has come to, and writes that number
to a file every second. The one that hangs has come to the fewest, or no longer writes its file.
"""

import faulthandler
import json
import os
import sys
import threading
import time
from contextlib import suppress

from runtime.run_folder import RunFolder

HUNG_STATUS = 70
START_FACTOR = 6  # loading the data and compiling the first step may take that much longer
SILENT_SECONDS = 4
_meetings, _moved_at, _started = 0, time.monotonic(), False


def moved(started: bool = False) -> None:
    global _moved_at, _started
    _moved_at, _started = time.monotonic(), _started or started


def meeting() -> None:
    global _meetings
    _meetings += 1
    moved()


def watch(folder: RunFolder, rank: int, seconds: float, done: threading.Event) -> None:
    """For a thread."""
    moved()
    while time.monotonic() - _moved_at < (limit := seconds * (1 if _started else START_FACTOR)):
        with suppress(OSError):
            folder.pulse_file(rank).write_text(f"{_meetings:20}")
        if done.wait(1):
            return
    print(f"Nothing has moved for {limit:g} s (--hang-timeout). Rank {rank} is here:", flush=True)
    faulthandler.dump_traceback(sys.stdout)
    with suppress(OSError), folder.hang_file.open("x") as file:  # the first to notice says who
        json.dump(silent_ranks(folder, time.time()) or _furthest_behind(folder), file)
    time.sleep(2)  # for the others to say where they are
    os._exit(HUNG_STATUS)


def silent_ranks(folder: RunFolder, at: float) -> list[int]:
    """Those that are frozen as a whole."""
    pulses = folder.pulse_files()
    return [rank for rank, file in pulses.items() if at - file.stat().st_mtime > SILENT_SECONDS]


def _furthest_behind(folder: RunFolder) -> list[int]:
    def meetings_in(text: str) -> float:
        return int(text) if text else float("inf")  # it is being written, so that worker lives

    counts = {rank: meetings_in(file.read_text()) for rank, file in folder.pulse_files().items()}
    return [rank for rank, count in counts.items() if count == min(counts.values())]
