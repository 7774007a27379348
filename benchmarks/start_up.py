"""`inv --list` and the dry runs beside bare Invoke, in a project that has everything.

The dry runs of `setup` and `delete` are left out: they ask the service what is there.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
from pathlib import Path

from commands import Done, inv

BARE_TASKS = "from invoke import task\n\n\n@task\ndef nothing(context):\n    pass\n"
SWEEP = "workload: pytorch-experiment.synthetic\nflags:\n  learning-rate: [0.1, 0.2, 0.4]\n"
REMOTE = "pytorch-experiment.submit.remote.synthetic --epochs 2 --dry-run --backend"
COMMANDS = [
    "--list",
    "pytorch-experiment.submit.local.synthetic --epochs 2 --dry-run",
    f"{REMOTE} azureml",
    f"{REMOTE} slurm",
    f"{REMOTE} batch",
    "submit {folder}/script.py --framework pytorch --dry-run",
    "submit {folder}/script.py --framework pytorch --dry-run --backend azureml",
    "check --dry-run --backend azureml",
    "verify pytorch-experiment.synthetic --dry-run",
    "scale pytorch-experiment.synthetic --dry-run",
    "scale pytorch-experiment.synthetic --dry-run --backend azureml --node-count 2",
    "sweep {folder}/sweep.yml --dry-run",
    "sweep {folder}/sweep.yml --dry-run --backend azureml",
]


def one_turn(folder: Path) -> list[Done]:
    with contextlib.chdir(folder):
        bare = inv("nothing")
    return [bare, *(inv(*(w.format(folder=folder) for w in each.split())) for each in COMMANDS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    count = parser.parse_args().turns
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile the project
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # each remote dry run leaves a snapshot there
        folder = Path(scratch)
        (folder / "tasks.py").write_text(BARE_TASKS)
        (folder / "script.py").write_text("print('hello')\n")
        (folder / "sweep.yml").write_text(SWEEP)
        one_turn(folder)  # fills the caches
        turns = [one_turn(folder) for _ in range(count)]
    bare = statistics.median(turn[0].seconds for turn in turns)
    names = ["bare Invoke", *(f"inv {each.replace('{folder}/', '')}" for each in COMMANDS)]
    for name, results in zip(names, zip(*turns, strict=True), strict=True):
        times = [each.seconds for each in results]
        median, cpu = statistics.median(times), statistics.median(e.cpu_seconds for e in results)
        spread = f"{min(times):.3f} to {max(times):.3f}"
        print(f"{median:.3f} s ({spread}), {cpu:.3f} CPU-s, {median / bare:.2f}x: {name}")


if __name__ == "__main__":
    main()
