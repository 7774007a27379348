"""These tests import a generated project and both frameworks, and train as one worker."""

import json

import pytest

# PyTorch's compiler crashes when it is loaded after TensorFlow.
import torch._dynamo  # noqa: F401

from runtime.checkpoints import own_state
from runtime.options import Options


@pytest.fixture
def flags(tmp_path, monkeypatch):
    def parse(*arguments, run=None):
        monkeypatch.setenv(
            "DDL_RUN_DIR", str(tmp_path / (run or f"{len(list(tmp_path.iterdir()))}"))
        )
        own_state.kept.clear()
        usual = ["--precision", "fp32", "--batch-size", "8", "--loader-processes", "0"]
        return Options.from_command_line(arguments=[*usual, *arguments])

    return parse


@pytest.fixture
def metrics_of():
    def read(options):
        lines = (options.run_dir / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    return read
