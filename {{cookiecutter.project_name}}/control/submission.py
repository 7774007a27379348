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


def send(
    job: Job, settings: Settings, backend_name: str, *, dry_run: bool, detach: bool, as_json: bool
) -> None:
    backend = load_backend(backend_name)
    if dry_run:
        print(backend.render(job, settings))
        return
    run = backend.submit(job, settings, detach)
    if detach:
        say(f"Started. See it with `inv logs {job.id}`, and end it with `inv cancel {job.id}`.")
        print(json.dumps(run.read(), indent=2) if as_json else job.id)
        return

    stream = sys.stderr if as_json else sys.stdout
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        say(f"Started {job.id} on {run.read()['world_size']} worker(s), strategy {job.strategy}.")
        follow(run, stream)
    except KeyboardInterrupt:
        for number in (signal.SIGINT, signal.SIGTERM):  # stopping takes a few seconds at most
            signal.signal(number, signal.SIG_IGN)
        say("\nStopping the workers.")
        backend.stop(run, "interrupted")
        wait_for_end(run)
    if as_json:
        print(json.dumps(run.read(), indent=2))
    conclude(run)
