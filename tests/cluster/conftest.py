import sys
from itertools import count

import pytest

from otx.cluster.slurm import Slurm
from tests.cluster.commands import Command


@pytest.fixture(autouse=True)
def own_job_index_and_plugins(tmp_path, monkeypatch):
    monkeypatch.setattr("otx.api.plugins._added", [])
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setenv("OTX_JOBS_DIR", str(tmp_path / "index"))


@pytest.fixture
def start(tmp_path):
    """Start a command, which ends with the test at the latest."""
    started, numbers = [], count()

    def start(*line, **environment):
        started.append(Command(line, tmp_path / f"command-{next(numbers)}.txt", **environment))
        return started[-1]

    yield start
    for command in started:
        command.kill()


@pytest.fixture
def idle_slurm(monkeypatch):
    """Stands in for a Slurm that takes every job, and has forgotten it when asked."""
    monkeypatch.setattr(Slurm, "check", lambda self: None)
    monkeypatch.setattr(Slurm, "submit", lambda self: "7")
    monkeypatch.setattr(Slurm, "cluster_state", lambda self: None)
