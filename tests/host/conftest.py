import json
import os
import shutil
import signal
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from otx.testing.datasets import write_coco, write_mvtec
from tests.host.hub import Hub
from tests.support import REPO, quick

SERVER = [sys.executable, REPO / "examples/host/server.py"]


class Server:
    """The example host, started by its one command."""

    dataset, mislabelled = "<b>colours & co", "train/青/<i>red.png"

    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self.hub, self.port = Hub(), 0
        self.quick = quick() | {"model.pretrained_weights": "tiny.pth"}
        self.tiny = {name: value for name, value in self.quick.items() if name.startswith("model.")}

    def start(self):
        """With no pretrained weights at hand, and no hub but ours."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"PYTHONPATH": str(REPO), "HF_HOME": str(self.folder / "cache"), "HF_ENDPOINT": self.hub.url}
        environment["no_proxy"] = "127.0.0.1"
        line = [*SERVER, self.data, "--port", str(self.port)]
        self.process = subprocess.Popen(line, cwd=self.folder, env=environment, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().split()[-1]
        self.port = urlsplit(self.url).port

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


@pytest.fixture(scope="session")
def server(colours, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("host"))
    shutil.copytree(colours, server.data / server.dataset)
    shutil.move(server.data / server.dataset / "test/red one/0.png", server.data / server.dataset / server.mislabelled)
    write_coco(server.data / "outlines")
    write_mvtec(server.data / "stripes")
    parts = shutil.copytree(
        server.data / "stripes", server.data / "good only", ignore=shutil.ignore_patterns("val", "ground_truth")
    )
    for subset in ("train", "test"):
        (parts / subset / "good/empty.png").touch()
    shutil.move(min((parts / "test/blot").iterdir()), parts / "test/good/flawed.png")
    (server.data / "void").mkdir()
    shutil.copytree(colours, server.folder / "private")
    shutil.copy(quick()["model.pretrained_weights"], server.data)
    (server.data / "link").symlink_to(server.folder / "private")
    server.start()
    yield server
    server.hub.close()
    server.stop()
