"""Where things are in this project."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNS = ROOT / "runs"
ENVIRONMENTS = ROOT / "environments"
