"""TensorBoard's server never outlives the command, and never stops one."""

import logging
import subprocess
import sys

import psutil

from otx.experiments.trackers import serving_tensorboard

PARENT = """
import pathlib, sys
from otx.experiments.trackers import serving_tensorboard
with serving_tensorboard(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_the_server_ends_when_its_parent_is_killed(tmp_path):
    command = [sys.executable, "-c", PARENT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (server,) = psutil.Process(parent.pid).children(recursive=True)
        assert [connection.laddr.ip for connection in server.net_connections()] == ["127.0.0.1"]
        parent.kill()
    _, left = psutil.wait_procs([server], timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_a_server_that_cannot_start_is_a_warning(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "otx")
    (tmp_path / "tensorboard.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with serving_tensorboard(tmp_path):
        assert "did not start" in caplog.text and "curves at" not in caplog.text
