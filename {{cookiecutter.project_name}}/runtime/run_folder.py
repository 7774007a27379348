"""The files of one run. Every back end writes the same ones; docs/runs.md describes them."""

import json
import os
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from runtime.errors import Refusal

RUN_FORMAT = 1
ENDED = ("completed", "failed", "cancelled", "interrupted")


def new_run_id(workload: str) -> str:
    return f"{workload}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def outputs(self) -> Path:
        return self.path / "outputs"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def stop_file(self) -> Path:
        """Holds the status that the run is to end with."""
        return self.path / "logs" / "stop-request"

    @property
    def hang_file(self) -> Path:
        return self.path / "logs" / "hung-ranks"

    @property
    def launcher_log(self) -> Path:
        return self.path / "logs" / "launcher.log"

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def exit_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.exit"

    def trace_file(self, rank: int) -> Path:
        return self.path / "trace" / f"rank-{rank}.jsonl"

    def audit_file(self, rank: int) -> Path:
        return self.path / "audit" / f"rank-{rank}.jsonl"

    def pulse_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.pulse"

    def pulse_files(self) -> dict[int, Path]:
        return dict(sorted((int(at.stem[5:]), at) for at in self.path.glob("logs/rank-*.pulse")))

    def request_stop(self, status: str) -> None:
        with suppress(FileExistsError), self.stop_file.open("x") as file:
            file.write(status)

    def create(self, **fields: Any) -> None:
        for folder in (self.outputs, self.log_file(0).parent):
            folder.mkdir(parents=True, exist_ok=True)
        record = {
            "format": RUN_FORMAT,
            "id": self.path.name,
            "status": "queued",
            "created": now(),
            "seed": None,
            "packages": {},
            "attempts": [],
        }
        write_json(self.record_file, record | fields)

    def read(self) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.record_file.read_text(encoding="utf-8"))
            written_by = record["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Refusal(f"{self.record_file} is missing or damaged ({error}).") from error
        if written_by > RUN_FORMAT:
            raise Refusal(
                f"{self.record_file} has format {written_by}, and this project reads up to "
                f"{RUN_FORMAT}. Open it with the newer project that wrote it."
            )
        return record

    def update(self, **fields: Any) -> None:
        write_json(self.record_file, self.read() | fields)

    def begin_attempt(self, **facts: Any) -> None:
        endings = [*self.path.glob("logs/rank-*.exit"), *self.pulse_files().values()]
        for file in (*endings, self.hang_file):
            file.unlink(missing_ok=True)
        if self.read()["status"] != "running":  # in a restart, a request to stop still holds
            self.stop_file.unlink(missing_ok=True)
        attempts = [*self.read()["attempts"], {"started": now(), **facts}]
        self.update(status="running", attempts=attempts, world_size=facts["world_size"])

    def end_attempt(self, status: str, run: Mapping[str, Any] | None = None, **facts: Any) -> None:
        """`run` has fields for the record, where the run is not to be as the attempt leaves it."""
        attempts = self.read()["attempts"]
        if attempts:
            attempts[-1] |= {"ended": now(), "status": status, **facts}
        self.update(**{"status": status, "attempts": attempts, **(run or {})})


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, so that `path` is never seen half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.getpid()}-{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def append_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines))


def cut_back(path: Path, size: int | None = None) -> None:
    """Shorten a file of lines to at most `size` bytes, and drop a torn last line."""
    if path.exists():
        with path.open("rb+") as file:
            end = min(path.stat().st_size, sys.maxsize if size is None else size)
            while end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                end -= 1
            file.truncate(end)


def last_lines(path: Path, count: int) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 64_000))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-count:])
