"""`inv runs` on 1,000 runs, beside `inv --list`."""

import json
import shutil
import statistics
from pathlib import Path

from commands import inv

RUNS = Path("runs")
COMMANDS = ["--list", "runs"]


def main() -> None:
    real = json.loads(
        inv("pytorch-experiment.submit.local.synthetic", "--epochs", 1, "--json").stdout
    )
    names = [f"listed-{number}" for number in range(999)]
    try:
        for name in names:
            (RUNS / name).mkdir()
            (RUNS / name / "run.json").write_text(json.dumps(real | {"id": name}, indent=2))
        turns = [[inv(command).seconds for command in COMMANDS] for _ in range(7)]
    finally:
        for name in [*names, real["id"]]:
            shutil.rmtree(RUNS / name, ignore_errors=True)
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    for command, median, times in zip(COMMANDS, medians, zip(*turns, strict=True), strict=True):
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"inv {command}: {median:.2f} s ({spread}), {median / medians[0]:.1f}x")


if __name__ == "__main__":
    main()
