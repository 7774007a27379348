"""Finds the `inv` tasks: the general ones in control/tasks, and those of each workload."""

import importlib
import pkgutil
from pathlib import Path

from invoke import Collection

import control.tasks

workloads = sorted(Path(__file__).parent.glob("workloads/*/tasks.py"))
modules = [f"control.tasks.{each.name}" for each in pkgutil.iter_modules(control.tasks.__path__)]
modules += [f"workloads.{path.parent.name}.tasks" for path in workloads]

namespace = Collection()
for module in modules:
    found = importlib.import_module(module).namespace
    if found.name in namespace.collections:
        raise SystemExit(f"{module} repeats the name {found.name!r}. Give it one of its own.")
    if found.name:
        namespace.add_collection(found)
    else:
        for task in found.tasks.values():
            namespace.add_task(task)
