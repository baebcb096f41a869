import json
import os
import shutil
import signal
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.support import REPO, quick

SERVER = [sys.executable, REPO / "examples/host/server.py"]


class Server:
    """The example host, started by its one command."""

    dataset = "<b>colours & co"

    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self.quick = quick() | {"model.pretrained_weights": "tiny.pth"}

    def start(self):
        environment = os.environ | {"PYTHONPATH": str(REPO)}
        line = [*SERVER, self.data, "--port", "0"]
        self.process = subprocess.Popen(line, cwd=self.folder, env=environment, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().split()[-1]

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=120)
        return self.process.returncode

    def ask(self, method, path, body=None, **headers):
        """The status and the JSON of the answer."""
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json"} | headers
        connection = HTTPConnection(urlsplit(self.url).netloc)
        try:
            connection.request(method, f"/api/{path}", body, headers)
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()


@pytest.fixture(scope="module")
def server(colours, tmp_path_factory):
    for package in ("fastapi", "uvicorn"):
        pytest.importorskip(package, reason="the `host` extra is not installed")
    server = Server(tmp_path_factory.mktemp("host"))
    shutil.copytree(colours, server.data / server.dataset)
    shutil.copytree(colours, server.folder / "private")
    shutil.copy(quick()["model.pretrained_weights"], server.data)
    (server.data / "link").symlink_to(server.folder / "private")
    server.start()
    yield server
    server.stop()
