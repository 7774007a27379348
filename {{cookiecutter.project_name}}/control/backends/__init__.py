"""A back end turns a job into a request, sends it, and answers for the run from then on."""

import importlib
from typing import TYPE_CHECKING, Any, Protocol, cast

from control.job import Job
from runtime.run_folder import RunFolder

if TYPE_CHECKING:
    from control.settings import Settings

# Loaded on use, so that `inv --list` stays quick.
BACKENDS = {"local": "control.backends.local.backend"}


class Backend(Protocol):
    def render(self, job: Job, settings: "Settings", resuming: bool = False) -> str:
        """The very request that `submit` sends. It checks the job, and changes nothing."""

    def submit(self, job: Job, settings: "Settings", detach: bool) -> RunFolder: ...

    def resume(self, job: Job, settings: "Settings", detach: bool) -> RunFolder:
        """Another attempt in the folder of a run that has ended."""

    def refresh(self, run: RunFolder) -> dict[str, Any]:
        """The run's record, with a status that is true now."""

    def stop(self, run: RunFolder, status: str, at_once: bool = False) -> None:
        """Have the run save and end, with that status. `at_once` does not wait for the saving."""


def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(BACKENDS[name]))
