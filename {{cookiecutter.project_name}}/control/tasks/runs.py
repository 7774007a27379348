"""Look at runs, and end them."""

import sys
from json import dumps
from typing import Any

from invoke import Collection, Context

from control.backends import load_backend
from control.cli import say, task
from control.runs import all_runs, conclude, current_record, find_run, wait_for_end, warn_if_unsaved
from runtime.errors import Refusal
from runtime.run_folder import ENDED

RUN = {"run": "The run's id."}
JSON = {"json": "Print the whole record, as JSON."}


@task(help=dict(JSON))
def runs(context: Context, json: bool = False) -> None:
    """List the runs, oldest first."""
    records = []
    for run in all_runs():
        try:
            records.append(current_record(run))
        except Refusal as error:  # one damaged run must not hide the others
            say(f"Warning: {error}")
    records.sort(key=lambda record: record["created"])
    print(dumps(records, indent=2) if json else _table(records))


@task(help=RUN | JSON)
def status(context: Context, run: str, json: bool = False) -> None:
    """Show whether a run is going, or how it ended."""
    record = current_record(find_run(run))
    print(dumps(record, indent=2) if json else _table([record]))


@task(help=RUN | {"rank": "Whose log; 0 by default."})
def logs(context: Context, run: str, rank: str = "0") -> None:
    """Show a run's log until it ends. Ctrl-C leaves the run going."""
    from control.follow import follow

    folder = find_run(run)
    workers = folder.read()["world_size"]
    if not rank.isdecimal() or int(rank) >= workers:
        raise Refusal(f"--rank is {rank!r}; {run} has ranks 0 to {workers - 1}.")
    follow(folder, sys.stdout, int(rank))
    conclude(folder, int(rank))


@task(help=dict(RUN))
def cancel(context: Context, run: str) -> None:
    """End a run. Its files stay."""
    folder = find_run(run)
    record = current_record(folder)
    if record["status"] not in ENDED:
        load_backend(record["backend"]).stop(folder, "cancelled")
        wait_for_end(folder)
        warn_if_unsaved(folder)
    say(f"{run}: {folder.read()['status']}")


def _table(records: list[dict[str, Any]]) -> str:
    keys = ["id", "status", "workload", "backend", "strategy", "world_size"]
    rows = [keys, *([str(record[key] or "-") for key in keys] for record in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


namespace = Collection(runs, status, logs, cancel)
