"""The `inv data.*` tasks."""

import os
from pathlib import Path

from invoke import Collection, Context

from control.cli import say, task
from control.project import ROOT


@task(help={"to": "A new or empty folder; data/digits by default."})
def sample(context: Context, to: str | None = None) -> None:
    """Write 1,797 handwritten digits as an image folder. Nothing is downloaded."""
    from control.sample_data import write_digits  # scikit-learn takes a second to import

    target = Path(os.path.expanduser(to)).absolute() if to else ROOT / "data" / "digits"
    written = write_digits(target)
    say(f"{'Wrote the digits to' if written else 'The digits are already in'} {target}")


namespace = Collection("data", sample)
