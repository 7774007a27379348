"""The project's settings: .env, with DDL_<KEY> in the process environment above it."""

import difflib
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from control.backends import BACKENDS
from control.cli import say
from control.env_file import Entry, read_env_file
from control.project import ROOT
from runtime.cluster import STRATEGIES
from runtime.errors import Refusal


def _setting(default: Any, parse: Callable[[str], Any] = str) -> Any:
    """`parse` raises ValueError with the rule that the text breaks."""
    return field(default=default, metadata={"parse": parse})


def _one_of(*allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().lower() not in allowed:
            raise ValueError(" or ".join(allowed))
        return text.strip().lower()

    return parse


def _number_from(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise ValueError(f"a whole number from {minimum} up")
        return int(text)

    return parse


@dataclass(frozen=True)
class Settings:
    """Each field is the key of the same name in capitals. An empty value means the default."""

    backend: str = _setting("local", _one_of(*BACKENDS))
    strategy: str = _setting("horovod", _one_of(*STRATEGIES))
    data: str = _setting("")
    experiment_name: str = _setting("experiment")
    training_python: str = _setting("")
    cluster_min_nodes: int = _setting(0, _number_from(0))
    cluster_max_nodes: int = _setting(2, _number_from(1))
    cluster_priority: str = _setting("dedicated", _one_of("dedicated", "spot"))
    # Every key of .env, for --secret.
    entries: Mapping[str, Entry] = field(default_factory=dict, repr=False)

    @classmethod
    def load(cls, root: Path = ROOT, variables: Mapping[str, str] = os.environ) -> "Settings":
        path, example = root / ".env", root / ".env.example"
        if not path.exists() and example.exists():
            path.touch(mode=0o600)
            shutil.copyfile(example, path)
            say("Created .env from .env.example.")
        entries = read_env_file(path) if path.exists() else {}
        parsers = {
            each.name.upper(): each.metadata["parse"] for each in fields(cls) if each.metadata
        }
        _warn_of_near_misses(entries, list(parsers))
        for key in parsers:
            if f"DDL_{key}" in variables:
                entries[key] = Entry(variables[f"DDL_{key}"], f"DDL_{key} in the environment")

        values, problems = {}, []
        for key, parse in parsers.items():
            if (entry := entries.get(key)) and entry.value:
                try:
                    values[key.lower()] = parse(_on_one_line(entry.value))
                except ValueError as rule:
                    shown = entry.value.splitlines()[0]  # an open quote may swallow a secret
                    problems.append(f"{entry.place}: {key} is {shown!r}; it must be {rule}.")
        settings = cls(**values, entries=entries)
        if not problems and settings.cluster_min_nodes > settings.cluster_max_nodes:
            problems.append(
                f"{entries['CLUSTER_MIN_NODES'].place}: CLUSTER_MIN_NODES is "
                f"{settings.cluster_min_nodes}; it must be at most CLUSTER_MAX_NODES, which is "
                f"{settings.cluster_max_nodes}."
            )
        if problems:
            raise Refusal("\n".join(problems))
        return settings

    def place_of(self, key: str) -> str:
        return self.entries[key].place if key in self.entries else ".env"

    def data_folder(self, given: str | None, needed: bool = True) -> str | None:
        """--data counts from where you are, and DATA from the project's folder."""
        if given is not None:
            folder, source = Path(os.path.expanduser(given)).absolute(), "--data"
        elif self.data:
            folder, source = ROOT / os.path.expanduser(self.data), f"{self.place_of('DATA')}: DATA"
        elif needed:
            raise Refusal("Say where the data is, with --data DIR or with DATA in .env.")
        else:
            return None
        if not folder.is_dir() and (needed or given is not None):
            raise Refusal(
                f"{source} is {folder}, and there is no such folder. Point it at your data; "
                "`inv data.sample` writes a small set to try."
            )
        return str(folder)

    def secret(self, key: str) -> str:
        value = os.environ.get(key) or (self.entries[key].value if key in self.entries else "")
        if not value:
            raise Refusal(f"--secret {key} has no value. Set {key} in your shell or in .env.")
        return value


def _on_one_line(text: str) -> str:
    if any(character < " " for character in text):
        raise ValueError(
            "one line of text. Close its quotes, and put a value with backslashes in single quotes"
        )
    return text


def _warn_of_near_misses(entries: Mapping[str, Entry], known: list[str]) -> None:
    """Other keys are fine: they may be secrets, or belong to other tools."""
    for key in entries.keys() - known:
        if near := difflib.get_close_matches(key.upper().removeprefix("DDL_"), known, 1, 0.85):
            say(f"Warning: {entries[key].place}: {key} has no effect. Did you mean {near[0]}?")
