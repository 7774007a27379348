"""How a run ended, judged from its workers' exit records."""

import json
import re
import signal
from pathlib import Path
from typing import Any

from runtime.run_folder import RunFolder, last_lines

# What the engines say when it is another worker that has failed.
LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by|Horovod has been shut down|HorovodInternalError|gloo/transport"
    r"|Collective ops is aborted|[Cc]oordination service|Socket closed|failed to connect to all"
)


def stop_request_file(run: RunFolder) -> Path:
    return run.path / "logs" / "stop-request"


def exit_records(run: RunFolder, workers: int) -> dict[int, dict[str, Any]]:
    files = {rank: run.exit_file(rank) for rank in range(workers)}
    return {rank: json.loads(file.read_text()) for rank, file in files.items() if file.exists()}


def record_outcome(run: RunFolder, otherwise: str) -> None:
    """`otherwise` is the status when no worker has told why the run is over."""
    workers = run.read()["world_size"]
    records = exit_records(run, workers)
    failed = [rank for rank, record in records.items() if record["status"]]

    def innocence(rank: int) -> tuple[bool, bool, float]:
        was_told_to = records[rank]["status"] == -signal.SIGTERM
        lost_a_peer = bool(LOST_A_PEER.search(last_lines(run.log_file(rank), 40)))
        return was_told_to, lost_a_peer, records[rank]["time"]

    # First, because a script may answer a request to stop with status 0.
    if stop_request_file(run).exists():
        run.end_attempt(stop_request_file(run).read_text() or "interrupted")
    elif len(records) == workers and not failed:
        run.end_attempt("completed")
    elif failed:
        rank = min(failed, key=innocence)
        run.end_attempt("failed", failed_rank=rank, exit_status=records[rank]["status"])
    else:
        run.end_attempt(otherwise)
