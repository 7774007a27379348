"""Send a job to its back end, and stay with it."""

import json
import signal
import sys

from control.backends import load_backend
from control.cli import say
from control.follow import follow
from control.job import Job
from control.runs import conclude, wait_for_end
from control.settings import Settings
from runtime.stopping import STOP_SIGNALS


def send(
    job: Job,
    settings: Settings,
    backend_name: str,
    *,
    dry_run: bool,
    detach: bool,
    as_json: bool,
    resuming: bool = False,
) -> None:
    backend = load_backend(backend_name)
    if dry_run:
        print(backend.render(job, settings, resuming))
        return
    run = (backend.resume if resuming else backend.submit)(job, settings, detach)
    if detach:
        say(f"Started. See it with `inv logs {job.id}`, and end it with `inv cancel {job.id}`.")
        print(json.dumps(run.read(), indent=2) if as_json else job.id)
        return

    stream = sys.stderr if as_json else sys.stdout
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        say(f"Started {job.id} on {run.read()['world_size']} worker(s), strategy {job.strategy}.")
        follow(
            run, stream, skip=max(each.get("log_starts_at", 0) for each in run.read()["attempts"])
        )
    except KeyboardInterrupt:
        for number in STOP_SIGNALS[1:]:
            signal.signal(number, signal.SIG_IGN)
        say("\nStopping the workers, which save first. Ctrl-C again ends them at once.")
        try:
            backend.stop(run, "interrupted")
            wait_for_end(run)
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            backend.stop(run, "interrupted", at_once=True)
            wait_for_end(run)
    if as_json:
        print(json.dumps(run.read(), indent=2))
    conclude(run)
