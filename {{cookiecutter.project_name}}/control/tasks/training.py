"""`inv submit SCRIPT`, and the maker of each workload's `submit` tasks. They share their flags."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from invoke import Collection, Context, Task

from control.backends import BACKENDS
from control.cli import choice, count, script_arguments, task
from control.frameworks import FRAMEWORKS
from control.job import Job, parse_variables
from control.settings import Settings
from runtime.cluster import STRATEGIES
from runtime.errors import Refusal
from runtime.run_folder import new_run_id

HELP = {
    "name": "The run's id. By default the workload and the time.",
    "data": "The data folder, in place of DATA in .env.",
    "epochs": "Passed on to the training script.",
    "node_count": "How many machines.",
    "processes": "Workers on each machine. By default one for each GPU, or one.",
    "strategy": "horovod or native, in place of STRATEGY in .env.",
    "backend": f"Where to run: {', '.join(BACKENDS)}.",
    "env": "KEY=VALUE, a variable for the workers. May be repeated.",
    "secret": "KEY of a secret in your shell or in .env, for the workers only. May be repeated.",
    "max_restarts": "Restart a failed run up to this many times, from its newest checkpoint.",
    "dry_run": "Check the job and print the request, but start nothing.",
    "detach": "Return at once, and leave the run going.",
    "json": "Print only the run's record on stdout.",
}


@dataclass(frozen=True)
class Workload:
    module: str
    framework: str
    data: Sequence[str]


WORKLOADS: dict[str, Workload] = {}  # filled as each workload makes its tasks


@dataclass(frozen=True)
class Flags:
    name: str | None = None
    data: str | None = None
    epochs: str | None = None
    node_count: str | None = None
    processes: str | None = None
    strategy: str | None = None
    backend: str | None = None
    env: Sequence[str] | None = None
    secret: Sequence[str] | None = None
    max_restarts: str | None = None
    dry_run: bool = False
    detach: bool = False
    json: bool = False


def with_flags(**own_help: str) -> Callable[[Callable[..., None]], Task[Any]]:
    """Make a task of a function that takes the fields of Flags as **flags."""

    def decorate(body: Callable[..., None]) -> Task[Any]:
        *own, _ = inspect.signature(body).parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        shared = [
            inspect.Parameter(each.name, kind, default=each.default) for each in fields(Flags)
        ]
        body.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
        return task(help=HELP | own_help, iterable=["env", "secret"])(body)

    return decorate


def workload_tasks(name: str, module: str, framework: str, data: Sequence[str]) -> Collection:
    """`<name>.submit.local.<kind>`, for each kind of data."""

    WORKLOADS[name] = Workload(module, framework, data)

    def make_task(kind: str) -> Task[Any]:
        def train(context: Context, **given: Any) -> None:
            flags, settings = Flags(**given), Settings.load()
            if kind == "synthetic" and flags.data is not None:
                raise Refusal("This task makes up its own data. Leave out --data.")
            folder = None if kind == "synthetic" else settings.data_folder(flags.data)
            what = {"framework": framework, "module": module, "data": folder}
            _send(context, flags, settings, name, ["--tfrecords"] * (kind == "tfrecords"), **what)

        train.__doc__ = f"Run {name} on this machine ({kind}). Flags after -- go to its train.py."
        return with_flags()(train)

    local = Collection("local", **{kind: make_task(kind) for kind in data})
    return Collection(name, Collection("submit", local))


@with_flags(
    script="Any Python script. Its folder is copied into the run.",
    framework=f"What the script uses: {' or '.join(FRAMEWORKS)}.",
    environment="A conda file to run in, in place of this project's packages.",
)
def submit(
    context: Context,
    script: str,
    framework: str | None = None,
    environment: str | None = None,
    **given: Any,
) -> None:
    """Run a script of your own on several workers. Flags after -- go to it."""
    flags, settings = Flags(**given), Settings.load()
    if framework is None and len(FRAMEWORKS) > 1:
        raise Refusal(f"Say what {script} uses: --framework {' or '.join(FRAMEWORKS)}.")
    path = _existing_file(script)
    _send(
        context,
        flags,
        settings,
        workload=path.name,
        arguments=[],
        framework=choice("--framework", framework or FRAMEWORKS[0], FRAMEWORKS),
        script=str(path),
        data=settings.data_folder(flags.data, needed=False),
        conda_file=environment and str(_existing_file(environment)),
    )


def _send(
    context: Context,
    flags: Flags,
    settings: Settings,
    workload: str,
    arguments: list[str],
    **what: Any,
) -> None:
    deliver(context, flags, settings, make_job(flags, settings, workload, arguments, **what))


def make_job(
    flags: Flags, settings: Settings, workload: str, arguments: list[str], **what: Any
) -> Job:
    epochs = count("--epochs", flags.epochs)
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(workload).stem).strip("-")[:60] or "script"
    return Job(
        id=new_run_id(stem) if flags.name is None else flags.name,
        workload=workload,
        experiment=settings.experiment_name,
        strategy=choice("--strategy", flags.strategy or settings.strategy, STRATEGIES),
        arguments=(*arguments, *(["--epochs", str(epochs)] if epochs else []), *script_arguments()),
        node_count=count("--node-count", flags.node_count) or 1,
        processes=count("--processes", flags.processes),
        variables=parse_variables(flags.env or ()),
        secrets=tuple(flags.secret or ()),
        max_restarts=count("--max-restarts", flags.max_restarts, least=0) or 0,
        **what,
    )


def deliver(
    context: Context, flags: Flags, settings: Settings, job: Job, resuming: bool = False
) -> None:
    from control.submission import send  # late, to keep `inv --list` quick

    backend = choice("--backend", flags.backend or "local", list(BACKENDS))
    dry_run = flags.dry_run or context.config.run.dry  # Invoke's own --dry
    send(
        job,
        settings,
        backend,
        dry_run=dry_run,
        detach=flags.detach,
        as_json=flags.json,
        resuming=resuming,
    )


def _existing_file(name: str) -> Path:
    if not Path(name).is_file():
        raise Refusal(f"There is no file {Path(name).absolute()}.")
    return Path(name).resolve()


namespace = Collection(submit)
