"""Find runs, and say how they went."""

import difflib
import signal
import time
from typing import Any

from control.backends import load_backend
from control.cli import say
from control.project import RUNS
from runtime.errors import Refusal, TrainingError
from runtime.run_folder import ENDED, RunFolder, last_lines


def all_runs() -> list[RunFolder]:
    return [RunFolder(path.parent) for path in sorted(RUNS.glob("*/run.json"))]


def find_run(run_id: str) -> RunFolder:
    runs = {run.path.name: run for run in all_runs()}
    if run_id not in runs:
        near = difflib.get_close_matches(run_id, runs, 1)
        hint = f"Did you mean {near[0]}?" if near else "`inv runs` lists them."
        raise Refusal(f"There is no run called {run_id!r}. {hint}")
    return runs[run_id]


def current_record(run: RunFolder) -> dict[str, Any]:
    return load_backend(run.read()["backend"]).refresh(run)


def wait_for_end(run: RunFolder) -> None:
    while current_record(run)["status"] not in ENDED:
        time.sleep(0.1)


def warn_if_unsaved(run: RunFolder) -> None:
    attempt = run.read()["attempts"][-1]
    if attempt["status"] != "failed" and "failed_rank" in attempt:
        say("Warning: it failed while stopping, and may not have saved.")
        say(last_lines(run.log_file(0), 3))


def conclude(run: RunFolder, shown_rank: int = 0) -> None:
    """Raise unless the run has completed. `shown_rank`'s log is on the screen already."""
    record = run.read()
    name, attempt = record["id"], record["attempts"][-1]
    status = attempt["status"]
    if status == "completed":
        say(f"{name} completed. Its files are in {run.path}")
        return
    if status != "failed":
        warn_if_unsaved(run)
        raise TrainingError(f"{name} was {status}. Go on with `inv resume {name}`.")
    rank, code = attempt.get("failed_rank"), attempt.get("exit_status", 1)
    log = run.launcher_log if rank is None else run.log_file(rank)
    # Ranks often fail alike, and once is enough.
    if rank is None or last_lines(log, 1) != last_lines(run.log_file(shown_rank), 1):
        say(f"--- the end of {log.name} ---\n{last_lines(log, 25)}\n---")
    cause = "its launcher ended early" if rank is None else f"rank {rank} {_describe_exit(code)}"
    if hung := attempt.get("hung_ranks"):
        cause = f"rank {' and '.join(map(str, hung))} hung"
    # For a script of the user's, status 2 may mean anything.
    refused = code == Refusal.exit_status and record.get("job", {}).get("module")
    raise (Refusal if refused else TrainingError)(f"{name} failed: {cause}. See {log}")


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), most often for lack of memory"
    return f"exited with status {code}" if code > 0 else f"died: {signal.strsignal(-code)}"
