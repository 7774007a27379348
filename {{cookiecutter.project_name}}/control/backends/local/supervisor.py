"""One process for each local run. It starts the launcher, and sees to it that the run ends with a
true status and nothing left behind, even if `inv` is killed."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from control.backends.local.outcome import exit_records, record_outcome, stop_request_file
from control.backends.local.processes import TAG, end_tagged
from runtime.run_folder import RunFolder

SECONDS_AFTER_FAILURE = 10  # for the launcher to end the other workers


def supervise(run: RunFolder) -> None:
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: signals.append(number))
    orders = json.loads(sys.stdin.readline())
    workers = run.read()["world_size"]
    # Nothing more is sent, so stdin becomes readable only when `inv` has gone.
    watched = [] if orders["detach"] else [sys.stdin]
    try:
        launcher = subprocess.Popen(
            orders["launcher"], env=os.environ | orders["variables"], stdin=subprocess.DEVNULL
        )
        while launcher.poll() is None and not stop_request_file(run).exists():
            if select.select(watched, [], [], 0.1)[0] or signals:
                stop_request_file(run).write_text("interrupted")
            failures = [each for each in exit_records(run, workers).values() if each["status"]]
            if any(time.time() > each["time"] + SECONDS_AFTER_FAILURE for each in failures):
                break
    finally:
        end_tagged(orders["variables"][TAG])
        record_outcome(run, otherwise="failed")


if __name__ == "__main__":
    supervise(RunFolder(Path(sys.argv[1])))
