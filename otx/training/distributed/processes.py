"""Child processes, for ranks, trials and folds: how one reports to its parent, and why it failed.

This module is also their program. It imports torch only with the work, once it is safe from signals.
"""

import faulthandler
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar

import psutil

from otx.api.errors import InputError, OTXError
from otx.api.utils.secrets import redacted
from otx.runtime.files import write_json
from otx.runtime.machine import tune_process
from otx.training import signals
from otx.training.signals import KILLED, MEMORY_ADVICE, SIGKILL, Terminated, is_out_of_memory

FAILED, BAD_INPUT, TERMINATED = 1, 2, 128 + signal.SIGTERM
ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
RESUME_ADVICE = "`otx train --resume-from` goes on from the last checkpoint."
WORK, OUTPUT, ERROR = "work", "output", "error.json"
Message = TypeVar("Message")


@dataclass(frozen=True)
class Failure:
    message: str
    status: int = FAILED
    trace: str = ""

    @classmethod
    def of_error(cls, error: BaseException, who: str) -> Self:
        if isinstance(error, Terminated):
            return cls("Stopped by SIGTERM.", TERMINATED)
        if isinstance(error, OTXError):
            message = str(error)
        elif is_out_of_memory(error):
            message = f"{who} ran out of memory: {error}\n{MEMORY_ADVICE}"
        elif is_collective_error(error):
            message = (
                f"{who} lost the others: {error}\nAnother rank or its node {KILLED}, or hangs, or its "
                f"link is down. Look at each node's log. If a rank was only slow, raise TORCH_DIST_TIMEOUT. "
                f"{RESUME_ADVICE}"
            )
        else:
            message = f"{who} failed: {error!r}"
        status = BAD_INPUT if isinstance(error, InputError) else FAILED
        return cls(redacted(message), status, redacted("".join(traceback.format_exception(error))))

    @classmethod
    def of_exit(cls, who: str, status: int, output: str, advice: str) -> Self:
        """For a process that wrote no error file. NCCL, for one, prints its reason and aborts."""
        if status in (-signal.SIGTERM, TERMINATED):
            return cls("Stopped by SIGTERM.", TERMINATED)
        if status == -SIGKILL:
            return cls(f"{who} {KILLED}. {MEMORY_ADVICE} {advice}".strip())
        ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        summary = f"{who} {ending}. {advice}".strip()
        return cls(f"{summary} Its output ends:\n{redacted(output)[-2000:].strip()}")

    @classmethod
    def read(cls, error_file: Path) -> Self:
        content = json.loads(error_file.read_bytes())["message"]
        return cls(content["message"], content["extraInfo"]["status"], content["extraInfo"]["py_callstack"])

    def write_error_file(self) -> None:
        """In torchrun's format, if whoever started this process has asked for one."""
        if path := os.environ.get(ERROR_FILE):
            details = {"py_callstack": self.trace or self.message, "timestamp": int(time.time()), "status": self.status}
            write_json(Path(path), {"message": {"message": self.message, "extraInfo": details}})

    def error(self) -> BaseException:
        if self.status == TERMINATED:
            return Terminated()
        error = (InputError if self.status == BAD_INPUT else OTXError)(self.message)
        if self.trace:
            error.add_note(self.trace)
        return error


def is_collective_error(error: BaseException) -> bool:
    """Whether it is a collective call that broke, which is how a rank learns that another has failed."""
    return isinstance(error, RuntimeError) and any(name in str(error).lower() for name in ("gloo", "nccl"))


def root_cause_seconds(error: BaseException) -> int:
    """For which a rank keeps a broken collective call to itself, so that the cause is reported first."""
    return 3 if is_collective_error(error) else 0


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


class MessageFile(Generic[Message]):
    """One process appends objects, and another reads on. To a `QueueHandler` it is a queue."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0

    def put_nowait(self, message: Message) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(pickle.dumps(message))

    def poll(self) -> Iterator[Message]:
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
    with suppress(Terminated), signals.handling_signals():
        threading.Thread(target=_end_with, args=[psutil.Process(parent)], daemon=True).start()
        faulthandler.enable()
        signals.raise_oom_score()
        tune_process()
        call_work(folder)
        os._exit(0)  # the interpreter's shutdown is slow, and could wait for ever on a collective call
    os._exit(TERMINATED)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
