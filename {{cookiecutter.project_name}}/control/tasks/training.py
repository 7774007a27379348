"""`inv submit SCRIPT`, and the maker of each workload's `submit` tasks. They share their flags."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from invoke import Collection, Context, Task

from control.backends import BACKENDS, REMOTE_BACKENDS, load_backend
from control.cli import choice, count, script_arguments, task
from control.durations import parse_duration
from control.frameworks import FRAMEWORKS
from control.job import Job, parse_variables
from control.settings import Settings
from runtime.cluster import STRATEGIES
from runtime.errors import Refusal
from runtime.run_folder import new_run_id

HELP = {
    "name": "The run's id. By default the workload and the time.",
    "data": "The data folder, in place of DATA in .env. For a remote run, a folder there.",
    "epochs": "Passed on to the training script.",
    "node_count": "How many machines.",
    "processes": "Workers on each machine. By default one for each GPU, or one.",
    "strategy": "horovod or native, in place of STRATEGY in .env.",
    "backend": f"Where to run: {', '.join(BACKENDS)}.",
    "env": "KEY=VALUE, a variable for the workers. May be repeated.",
    "secret": "KEY of a secret in your shell or in .env, for the workers only. May be repeated.",
    "max_restarts": "Restart a failed or preempted run up to this many times.",
    "time_limit": "Such as 90m or 12h. The run saves before it. TIME_LIMIT for a remote run.",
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
    time_limit: str | None = None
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
    """`<name>.submit.<local|remote>.<kind>`, for each kind of data."""

    WORKLOADS[name] = Workload(module, framework, data)

    def make_task(place: str, kind: str) -> Task[Any]:
        def train(context: Context, **given: Any) -> None:
            flags, settings = Flags(**given), Settings.load()
            is_local = place == "local" or flags.backend == "local"
            backend = _backend(flags) if is_local else remote_backend(flags.backend, settings)
            job = workload_job(flags, settings, backend, name, kind)
            deliver(replace(flags, backend=backend), settings, job)

        where = "this machine" if place == "local" else "BACKEND"
        train.__doc__ = f"Run {name} on {where} ({kind}). Flags after -- go to its train.py."
        return with_flags()(train)

    places = ["local", "remote"] if REMOTE_BACKENDS else ["local"]
    tasks = [Collection(at, **{kind: make_task(at, kind) for kind in data}) for at in places]
    return Collection(name, Collection("submit", *tasks))


@with_flags(
    script="Any Python script. Its folder is copied into the run.",
    framework=f"What the script uses: {' or '.join(FRAMEWORKS)}.",
    environment="A conda file to run in, in place of this project's packages.",
    image="A container image to run in instead, on a remote back end.",
)
def submit(
    context: Context,
    script: str,
    framework: str | None = None,
    environment: str | None = None,
    image: str | None = None,
    **given: Any,
) -> None:
    """Run a script of your own on several workers. Flags after -- go to it."""
    flags, settings = Flags(**given), Settings.load()
    if framework is None and len(FRAMEWORKS) > 1:
        raise Refusal(f"Say what {script} uses: --framework {' or '.join(FRAMEWORKS)}.")
    job = script_job(flags, settings, _backend(flags), Path(script), framework or FRAMEWORKS[0])
    conda_file = environment and str(_existing_file(environment))
    deliver(flags, settings, replace(job, conda_file=conda_file, image=image))


def workload_job(flags: Flags, settings: Settings, backend: str, name: str, kind: str) -> Job:
    if kind == "synthetic" and flags.data is not None:
        raise Refusal("This task makes up its own data. Leave out --data.")
    data = None if kind == "synthetic" else load_backend(backend).find_data(flags.data, settings)
    what = {"framework": WORKLOADS[name].framework, "module": WORKLOADS[name].module, "data": data}
    return make_job(flags, settings, name, ["--tfrecords"] * (kind == "tfrecords"), **what)


def script_job(flags: Flags, settings: Settings, backend: str, script: Path, framework: str) -> Job:
    path = _existing_file(str(script))
    return make_job(
        flags,
        settings,
        workload=path.name,
        arguments=[],
        framework=choice("--framework", framework, FRAMEWORKS),
        script=str(path),
        data=load_backend(backend).find_data(flags.data, settings, needed=False),
    )


def remote_backend(given: str | None, settings: Settings) -> str:
    if not given and settings.backend == "local":
        raise Refusal(
            f"{settings.place_of('BACKEND')}: BACKEND is local. Set it, or give --backend, to "
            f"{' or '.join(REMOTE_BACKENDS)}."
        )
    return choice("--backend", given or settings.backend, REMOTE_BACKENDS)


def _backend(flags: Flags) -> str:
    return choice("--backend", flags.backend or "local", list(BACKENDS))


def make_job(
    flags: Flags, settings: Settings, workload: str, arguments: list[str], **what: Any
) -> Job:
    epochs = count("--epochs", flags.epochs)
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(workload).stem).strip("-")[:60] or "script"
    restarts = count("--max-restarts", flags.max_restarts, least=0)
    try:
        time_limit = None if flags.time_limit is None else parse_duration(flags.time_limit)
    except ValueError as rule:
        raise Refusal(f"--time-limit is {flags.time_limit!r}; it must be {rule}.") from None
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
        max_restarts=restarts or 0,
        max_preemptions=Job.max_preemptions if restarts is None else restarts,
        time_limit=time_limit,
        **what,
    )


def deliver(flags: Flags, settings: Settings, job: Job, resuming: bool = False) -> None:
    backend = _backend(flags)
    if flags.dry_run:
        print(load_backend(backend).render(job, settings, resuming))
        return
    from control.submission import send  # late, to keep `inv --list` and a dry run quick

    send(job, settings, backend, detach=flags.detach, as_json=flags.json, resuming=resuming)


def _existing_file(name: str) -> Path:
    if not Path(name).is_file():
        raise Refusal(f"There is no file {Path(name).absolute()}.")
    return Path(name).resolve()


namespace = Collection(submit)
