"""Run a command in the generated project, on the CPU, and note what it cost."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Done:
    stdout: str
    seconds: float
    cpu_seconds: float  # with its children
    megabytes: float  # the peak of its largest process


def python(*arguments: object) -> Done:
    command = [sys.executable, *map(str, arguments)]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, env=on_cpu, stdout=output, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(output.read() + errors.read())
        return Done(output.read(), seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def inv(*arguments: object) -> Done:
    return python("-m", "invoke", *arguments)
