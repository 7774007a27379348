"""Start, watch and stop runs on this machine."""

import json
import os
import platform
import secrets
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from control import snapshot
from control.backends.local import supervisor
from control.backends.local.outcome import record_outcome, stop_request_file
from control.backends.local.processes import TAG, end_tagged, tagged
from control.backends.local.request import Request, make_request
from control.environment.install import packages_of, prepare, training_python
from control.gpus import visible_gpus
from control.job import Job
from control.project import ROOT, RUNS
from control.settings import Settings
from runtime.cluster import LAUNCHER_VARIABLES
from runtime.errors import Refusal
from runtime.provenance import find_process, git_state, identify_process
from runtime.run_folder import ENDED, RunFolder

# From a shell inside another job, these would give every worker that job's identity or data.
NOT_INHERITED = {"TF_CONFIG", "DDL_DATA"}.union(*LAUNCHER_VARIABLES.values())
# Closing a supervisor's stdin tells it that we are gone, so these must outlive `submit`.
_supervisors: list[subprocess.Popen[bytes]] = []


def render(job: Job, settings: Settings) -> str:
    request, _ = _check(job, settings)
    return json.dumps(asdict(request), indent=2)


def submit(job: Job, settings: Settings, detach: bool) -> RunFolder:
    request, files = _check(job, settings)
    tag = secrets.token_hex(16)
    variables = _variables(request, settings)
    prepare(settings, [job.framework], job.strategy, bool(_gpus(job)), job.conda_file)

    run = RunFolder(RUNS / job.id)
    run.path.mkdir(parents=True)
    if job.script:
        snapshot.copy_files(Path(job.script).parent, files, Path(request.working_dir))
        Path(request.working_dir, "outputs").symlink_to("../outputs")
    run.create(
        workload=job.workload,
        experiment=job.experiment,
        backend="local",
        strategy=job.strategy,
        world_size=request.workers,
        command=request.command,
        git=git_state(Path(job.script).parent if job.script else ROOT),
        job=asdict(job),
        packages=packages_of(request.command[0]) if job.script else {},  # a workload notes its own
    )
    with run.launcher_log.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", supervisor.__name__, str(run.path)],
            cwd=ROOT,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            start_new_session=True,  # Ctrl-C reaches only us, and we end things in order
        )
    _supervisors.append(process)
    run.begin_attempt(process=identify_process(process.pid), tag=tag, world_size=request.workers)
    orders = {"launcher": request.launcher, "variables": {TAG: tag}, "detach": detach}
    assert process.stdin
    process.stdin.write(json.dumps(orders).encode() + b"\n")
    return run


def refresh(run: RunFolder) -> dict[str, Any]:
    record = run.read()
    if record["status"] in ENDED or not record["attempts"]:
        return record
    attempt = record["attempts"][-1]
    if attempt["process"]["host"] != platform.node():
        return record  # only the machine that runs it can tell
    alive = find_process(attempt["process"]) or tagged(attempt.get("tag"))
    # Read again: the supervisor may have finished in good order since the first look.
    if not alive and run.read()["status"] not in ENDED:
        record_outcome(run, otherwise="interrupted")
    return run.read()


def stop(run: RunFolder, status: str) -> None:
    attempt = run.read()["attempts"][-1]
    if (host := attempt["process"]["host"]) != platform.node():
        raise Refusal(f"{run.path.name} was started on {host}. Stop it from there.")
    stop_request_file(run).write_text(status)
    if "tag" in attempt:
        end_tagged(attempt["tag"])
    elif process := find_process(attempt["process"]):  # started by hand
        process.send_signal(signal.SIGINT)


def _gpus(job: Job) -> list[str]:
    return visible_gpus(job.variables.get("CUDA_VISIBLE_DEVICES"))


def _check(job: Job, settings: Settings) -> tuple[Request, list[Path]]:
    """The request, and the files to copy for a script."""
    if (RUNS / job.id).exists():
        raise Refusal(f"There is already a run called {job.id}. Choose another --name.")
    for name in job.secrets:
        settings.secret(name)
    gpus = _gpus(job)
    python = training_python(settings, job.framework, bool(gpus), job.conda_file)
    request = make_request(job, python, gpus)
    not_code = [RUNS, *([Path(job.data)] if job.data else [])]
    return request, snapshot.list_files(Path(job.script), not_code) if job.script else []


def _variables(request: Request, settings: Settings) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    variables |= request.worker_variables()
    variables |= {name: settings.secret(name) for name in request.secrets}
    for name, first in (("PATH", Path(request.command[0]).parent), ("PYTHONPATH", ROOT)):
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    return variables
