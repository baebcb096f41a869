"""Child processes, for ranks, trials and folds, and the file through which one reports to its parent.

This module is also their program. It imports torch only with the work, once it is safe from signals.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from otx.runtime.machine import tune_process
from otx.training.distributed.failures import TERMINATED, Failure
from otx.training.signals import Terminated, handling_signals, raise_oom_score

WORK, OUTPUT, ERROR = "work", "output", "error.json"


def make_child_arguments(folder: Path) -> list[str]:
    """Python's arguments for a process that calls the function pickled in the folder's WORK, and ends with this one."""
    return ["-u", "-P", "-m", __name__, str(folder), str(os.getpid())]


class Child:
    """Calls `work` in a new process, which imports what this one would. `folder` must be private."""

    def __init__(self, name: str, work: Callable[[], object], folder: Path, variables: Mapping[str, str]) -> None:
        self.name, self.folder, self._read = name, folder, 0
        folder.mkdir(exist_ok=True)
        (folder / WORK).write_bytes(pickle.dumps(work))
        imports = os.pathsep.join(str(Path(each).resolve()) for each in sys.path)
        with (folder / OUTPUT).open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, *make_child_arguments(folder)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "PYTHONPATH": imports, **variables},
                start_new_session=True,  # so Ctrl-C goes to the command alone
            )

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def find_failure(self, advice: str = "") -> Failure | None:
        """From its error file. If it died without one, from its status and output, with `advice`."""
        status = self.process.poll()
        if (self.folder / ERROR).exists():
            return Failure.read(self.folder / ERROR)
        if status:
            return Failure.of_exit(self.name, status, (self.folder / OUTPUT).read_text(errors="replace"), advice)
        return None

    def read_output(self) -> str:
        """What it has printed since the last call."""
        with (self.folder / OUTPUT).open("rb") as file:
            file.seek(self._read)
            content, self._read = file.read(), file.tell()
        return content.decode(errors="replace")

    def ask_for_stacks(self) -> None:
        self.process.send_signal(signal.SIGUSR1)

    def kill(self) -> None:
        """With whatever it has started."""
        pid = self.process.pid
        with suppress(psutil.Error):
            for descendant in () if self.has_ended else psutil.Process(pid).children(recursive=True):
                descendant.kill()
        self.process.kill()
        self.process.wait()
        # It leads a group, in which it may have left orphans. An id that another process now has is spared.
        if os.name == "posix" and not psutil.pid_exists(pid):
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


class MessageFile:
    """One process appends objects, and another reads on. To a `QueueHandler` it is a queue."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0

    def put_nowait(self, message: object) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(pickle.dumps(message))

    def poll(self) -> Iterator[object]:
        """The messages that have been written whole since the last call."""
        with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), self._path.open("rb") as file:
            file.seek(self._read)
            while True:
                message, self._read = pickle.load(file), file.tell()
                yield message


def call_work(folder: Path) -> None:
    pickle.loads((folder / WORK).read_bytes())()


def _end_with(parent: psutil.Process) -> None:
    with suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def main(folder: Path, parent: int) -> None:
    with suppress(Terminated), handling_signals():
        threading.Thread(target=_end_with, args=[psutil.Process(parent)], daemon=True).start()
        faulthandler.enable()
        raise_oom_score()
        tune_process()
        call_work(folder)
        os._exit(0)  # the interpreter's shutdown is slow, and could wait for ever on a collective call
    os._exit(TERMINATED)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
