"""Commands of otx as processes that a test can watch, signal and outlive."""

import os
import socket
import subprocess
import time
from contextlib import suppress

import psutil

from tests.support import REPO, as_words, quick

PATIENCE = 900  # for what should take seconds, on a machine that may be very busy
ENDLESS = {"num_iters": 1000, "enable_early_stopping": False}


def until(condition, what=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, what()
        time.sleep(0.1)
    return found


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def train_words(data, output, *flags, template="ConvNeXt-Atto", **learning):
    return ["train", template, "--train-data-roots", data, "-o", output, *flags, *as_words(quick(**learning))]


class Command:
    def __init__(self, line, log, **environment):
        self.log, self.family = log, []
        imports = {"PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))}
        with log.open("w") as output:
            self.process = psutil.Popen(
                list(map(str, line)),
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env=os.environ | imports | environment,
            )

    @property
    def said(self):
        return self.log.read_text()

    def until_it_says(self, text):
        until(lambda: self.process.poll() is not None or text in self.said, lambda: self.said)
        assert text in self.said, self.said
        with suppress(psutil.Error):
            self.family = self.process.children(recursive=True)

    def ranks(self):
        return [each for each in self.family if "otx.training.distributed.processes" in each.cmdline()[:6]]

    def status(self):
        """Once it and all that it had started have ended."""
        until(lambda: self.process.poll() is not None and not any(map(is_alive, self.family)), lambda: self.said)
        return self.process.returncode

    def kill(self):
        with suppress(psutil.Error):
            self.family += self.process.children(recursive=True) if self.process.poll() is None else []
        for each in [self.process, *self.family]:
            with suppress(psutil.Error):
                each.kill()
        self.process.wait()
