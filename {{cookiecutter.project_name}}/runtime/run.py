"""A run as one worker sees it: how it starts, what it records, and how it ends."""

import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from runtime import provenance
from runtime.cluster import Cluster
from runtime.errors import KnownError, Refusal, TrainingError
from runtime.options import Options
from runtime.plan import PLAN_VERSION, Plan, Share
from runtime.run_folder import RunFolder, append_lines, write_json
from runtime.team import Team, anyone, check_same_facts, gather_json

log = logging.getLogger("runtime")


class Run:
    team: Team  # known from `begin` on

    def __init__(self, options: Options, cluster: Cluster) -> None:
        self.options, self.cluster = options, cluster
        self.folder = RunFolder(options.run_dir)
        # Under `inv`, the back end keeps the status. Started by hand, rank 0 does.
        self.keeps_status = False
        self.early_lines = BufferingHandler(capacity=1000)  # for the log file, once there is one

    def begin(self, team: Team, plan: Plan, device: str, precision: str, **facts: object) -> None:
        """Check that all workers mean the same run, `facts` included, and record what it is."""
        self.team = team
        self.options.batch_size = plan.batch_size  # also when it was given per worker
        shape = {"version": PLAN_VERSION, **vars(plan), "last_step": plan.last_step}
        check_same_facts(team, {**shape, "precision": precision, **facts})
        # Without `inv`, each worker has made up a name of its own.
        self.options.run_dir = Path(gather_json(team, str(self.folder.path))[0])
        self.folder = RunFolder(self.options.run_dir)
        if anyone(team, team.rank == 0 and self.folder.metrics_file.exists()):
            raise Refusal(f"{self.folder.path} already holds a run. Choose another DDL_RUN_DIR.")
        self.folder.outputs.mkdir(parents=True, exist_ok=True)
        if team.rank == 0:
            if not self.folder.record_file.exists():
                self._create_record()
            self.folder.update(
                seed=plan.seed,
                plan=shape,
                device=device,
                precision=precision,
                options=vars(self.options),
                packages=provenance.package_versions(),
            )
        log.info(
            "%d worker(s) on %s in %s, strategy %s, batch %d",
            *(team.size, device, precision, self.cluster.strategy or "none", plan.batch_size),
        )

    def trace(self, share: Share, step: int, epoch: int, targets: Iterable[Any]) -> None:
        """With --trace, note the share's samples. `targets` holds an array per micro-batch."""
        if not self.options.trace:
            return
        labels = [label for part in targets for label in _labels(part)]
        line = {
            "attempt": 1,
            "phase": share.phase,
            "step": step,
            "epoch": epoch,
            "samples": share.ids.tolist(),
            "labels": labels or [None] * len(share.ids),
        }
        append_lines(self.folder.trace_file(self.team.rank), [line])

    def save_classes(self, classes: Sequence[str]) -> None:
        if classes:
            write_json(self.folder.model / "classes.json", list(classes))

    def finish(self, **result: object) -> None:
        if self.team.rank == 0:
            self.folder.update(result=result)
        # Some engines take a worker that leaves early for one that has crashed.
        anyone(self.team, False)

    def _create_record(self) -> None:
        self.folder.create(
            workload=Path(sys.argv[0]).absolute().parent.name,
            backend="local",
            strategy=self.cluster.strategy,
            world_size=self.team.size,
            command=sys.orig_argv,
            git=provenance.git_state(Path.cwd()),
        )
        self.folder.begin_attempt(process=provenance.identify_process(os.getpid()))
        self.keeps_status = True
        log_file = logging.FileHandler(self.folder.log_file(0), encoding="utf-8")
        for line in self.early_lines.buffer:
            log_file.handle(line)
        log.addHandler(log_file)
        log.info("The run is in %s", self.folder.path)


def _labels(targets: Any) -> list[Any]:
    """One number per sample: the target, or its "label". Nothing where there is no such thing."""
    targets = targets.get("label") if isinstance(targets, dict) else targets
    return targets.numpy().tolist() if len(getattr(targets, "shape", ())) == 1 else []


@contextmanager
def running(options: Options) -> Iterator[Run]:
    """Turn whatever goes wrong inside into a message, a status, and an exit that cannot hang."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    log.propagate = False
    run = Run(options, Cluster())
    log.addHandler(run.early_lines)
    status = "failed"
    try:
        try:
            run.cluster = Cluster.detect()
            yield run
            status = "completed"
        except KeyboardInterrupt:
            status = "interrupted"
            raise TrainingError("Interrupted.") from None
        except SystemExit as leaving:
            if leaving.code:
                raise
            raise TrainingError(
                f"Rank {run.cluster.rank} called exit() in mid-run. To stop early, return True "
                "from a hook or set stop_training in a callback; all workers then stop together."
            ) from None
        finally:
            if run.keeps_status:
                run.folder.end_attempt(status)
    except BaseException as error:
        if not isinstance(error, KnownError) and run.cluster.strategy is None:
            raise  # for the debugger
        _leave(error, at_once=run.cluster.strategy is not None)


def _leave(error: BaseException, at_once: bool) -> None:
    if isinstance(error, KnownError):
        print(f"Error: {error}", file=sys.stderr)
        status = error.exit_status
    else:
        traceback.print_exception(error)
        status = error.code if isinstance(error, SystemExit) and type(error.code) is int else 1
    if at_once:
        # The engines' exit handlers would wait for peers that are still inside an all-reduce.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
