import functools
import os
import runpy

import pytest
from hypothesis import settings

from projects import TESTS, generate

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def loopback_only(tmp_path_factory):
    log = tmp_path_factory.mktemp("guard") / "refused"
    os.environ["GUARD_LOG"] = str(log)
    runpy.run_path(str(TESTS / "guard" / "sitecustomize.py"))
    yield
    assert not log.exists(), log.read_text()


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """With everything in it, and shared. The space in its path is meant."""
    return generate(tmp_path_factory.mktemp("my projects"))


@pytest.fixture
def own_project(tmp_path):
    """For a test that edits it."""
    return generate(tmp_path)


@pytest.fixture(scope="session")
def digits(project):
    project.call("inv", "data.sample")
    return project.path / "data" / "digits"


@pytest.fixture(scope="session")
def alone(project):
    """Run a workload's train.py by hand, as one worker."""

    @functools.cache
    def train(workload, *arguments):
        run = project.new_run()
        module = f"workloads.{workload}.train"
        project.call("python", "-m", module, *arguments, DDL_RUN_DIR=run.path)
        return run

    return train
