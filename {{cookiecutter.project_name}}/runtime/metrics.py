"""Metrics over all workers, written to metrics.jsonl.

Each step leaves a row of sums on the device: the loss, then each metric. Rows are fetched and added
up across workers about once a second, so that the host does not wait for the device at every step.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runtime.errors import Refusal, TrainingError
from runtime.plan import Share
from runtime.run_folder import RunFolder, append_lines
from runtime.team import Floats, Team, gather

log = logging.getLogger(__name__)
Logs = dict[str, float]
Derived = Mapping[str, Callable[[Logs], float]]
FETCH_SECONDS = 1.0
LOG_SECONDS = 30.0
RESERVED = {"phase", "step", "epoch", "loss", "samples", "samples_per_second", "learning_rate"}


def check_per_sample(name: str, shape: Sequence[int | None], samples: int | None) -> None:
    """A value that is already reduced cannot be weighted rightly across uneven slices."""
    if len(shape) == 0 or (shape[0] and samples and shape[0] != samples):
        raise Refusal(
            f"{name} returned shape {tuple(shape)}, but it must return a value for each sample, "
            "as a loss does with reduction='none'. The loop takes the mean over all workers."
        )


@dataclass
class Metrics:
    team: Team
    folder: RunFolder
    names: Sequence[str]  # of the metrics, which follow the loss in a row
    fetch: Callable[[list[Any]], Floats]  # stacks rows on the host
    derived: Derived = field(default_factory=dict)
    warmup_steps: int = 1

    def __post_init__(self) -> None:
        if taken := RESERVED & {*self.names, *self.derived}:
            raise Refusal(
                f"A metric cannot be called {min(taken)!r}; metrics.jsonl uses that name."
            )
        self.timed_samples, self.timed_seconds = 0, 0.0
        self._pending: list[tuple[Share, Any, Any]] = []
        self._fetch_every = 1
        self._epoch_sums = np.zeros(1 + len(self.names))
        self._epoch_samples = 0
        self._clock = self._logged_at = time.perf_counter()

    @property
    def samples_per_second(self) -> float | None:
        """Over all training steps but the warm-up."""
        return self.timed_samples / self.timed_seconds if self.timed_samples else None

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def add_step(self, share: Share, learning_rate: Any, row: Any) -> None:
        self._pending.append((share, learning_rate, row))
        if len(self._pending) >= self._fetch_every or share.step <= self.warmup_steps:
            self.flush()

    def flush(self) -> Logs:
        """Write the pending steps, and return the means of the epoch so far."""
        if self._pending:
            self._write_pending()
        return self._means(self._epoch_sums, self._epoch_samples)

    def end_epoch(self) -> Logs:
        logs = self.flush()
        self._epoch_sums, self._epoch_samples = np.zeros_like(self._epoch_sums), 0
        return logs

    def add_validation(self, step: int, epoch: int, rows: list[Any], scored: int) -> Logs:
        """Takes this worker's rows and sample count, and returns the means over all workers."""
        own = self.fetch(rows).sum(axis=0) if rows else np.zeros_like(self._epoch_sums)
        *sums, samples = self.team.sum(np.append(own, scored))
        means = self._means(np.array(sums), int(samples))
        speed = samples / (time.perf_counter() - self._clock)
        self._write([self._line("validation", step, epoch, means, int(samples), speed)])
        return {f"val_{name}": value for name, value in means.items()}

    def _write_pending(self) -> None:
        pending, self._pending = self._pending, []
        shares = [share for share, _, _ in pending]
        own = self.fetch([row for _, _, row in pending])
        # Rank 0's clock serves all, so that they agree on when to meet next.
        elapsed = (time.perf_counter() - self._clock) * (self.team.rank == 0)
        self.restart_clock()
        summed = self.team.sum(np.append(own, elapsed))
        rows, seconds = summed[:-1].reshape(own.shape), float(summed[-1])
        self._fetch_every = min(200, max(1, int(FETCH_SECONDS * len(pending) / seconds)))

        samples = sum(share.batch_size for share in shares)
        warm = shares[0].step > self.warmup_steps
        if warm:
            self.timed_samples += samples
            self.timed_seconds += seconds
        lines: list[dict[str, Any]] = []
        for (share, rate, _), row, own_row in zip(pending, rows, own, strict=True):
            if not math.isfinite(row[0]):
                self._write(lines)
                raise self._diverged(share.step, own_row[0])
            means = self._means(row, share.batch_size)
            speed = samples / seconds
            line = self._line("train", share.step, share.epoch, means, share.batch_size, speed)
            lines.append(line | {"learning_rate": float(rate), "warmup": not warm})
        self._epoch_sums += rows.sum(axis=0)
        self._epoch_samples += samples
        self._write(lines)
        if time.perf_counter() - self._logged_at > LOG_SECONDS:
            self._logged_at = time.perf_counter()
            log.info("step %d: %s", shares[-1].step, describe(means))

    def _diverged(self, step: int, own_loss: float) -> TrainingError:
        losses = gather(self.team, np.array(own_loss))
        ranks = ", ".join(map(str, np.flatnonzero(~np.isfinite(losses))))
        return TrainingError(
            f"The loss is NaN or infinite at step {step}, on rank {ranks}. No model was saved. "
            "Lower --learning-rate, try --precision fp32, or look at that step's samples (--trace)."
        )

    def _means(self, sums: Floats, samples: int) -> Logs:
        means = dict(zip(["loss", *self.names], sums / max(samples, 1), strict=True))
        with np.errstate(all="ignore"):  # a ratio may well be 0/0 in one batch
            means |= {name: derive(means) for name, derive in self.derived.items()}
        return {name: float(value) for name, value in means.items()}

    @staticmethod
    def _line(
        phase: str, step: int, epoch: int, means: Logs, samples: int, speed: float
    ) -> dict[str, Any]:
        values = {name: value if math.isfinite(value) else None for name, value in means.items()}
        counts = {"samples": samples, "samples_per_second": speed}
        return {"phase": phase, "step": step, "epoch": epoch, **values, **counts}

    def _write(self, lines: list[dict[str, Any]]) -> None:
        if self.team.rank == 0:
            append_lines(self.folder.metrics_file, lines)


def describe(logs: Logs) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in logs.items())
