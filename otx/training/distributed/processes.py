"""Child processes, such as a command's ranks, and the file through which one reports to its parent."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from otx.runtime.machine import usable_cpus
from otx.training.devices import Devices
from otx.training.distributed.failures import ERROR_FILE, Failure


def start_child(
    command: Sequence[str], output: IO[bytes], variables: Mapping[str, str], stdin: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    """It imports what this process would import, and nothing from a working folder that this one would not."""
    imports = {"PYTHONPATH": os.pathsep.join(str(Path(each).resolve()) for each in sys.path)}
    return subprocess.Popen(
        command,
        stdin=stdin,
        stdout=output,
        stderr=output,
        bufsize=0,
        env={**os.environ, **imports, **variables},
        start_new_session=True,  # so Ctrl-C goes to the command alone
    )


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


class RankProcesses:
    """Runs a module for each local rank, with the folder, the local rank and this process's id as its arguments."""

    def __init__(self, module: str, folder: Path, devices: Devices, local_ranks: Iterable[int]) -> None:
        self.folder = folder
        self.children: dict[int, subprocess.Popen[bytes]] = {}  # by rank
        self._read: dict[int, tuple[int, int]] = {}  # how much of each output is read, and its size when last seen
        defaults = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // devices.ranks_on_node)), "PYTHONWARNINGS": "ignore"}
        defaults = {name: value for name, value in defaults.items() if name not in os.environ}
        for local_rank in local_ranks:
            rank = devices.base_rank + local_rank
            own = devices.variables(local_rank) | {ERROR_FILE: str(folder / f"error-{rank}.json")}
            with (folder / f"output-{rank}").open("ab") as output:
                command = [sys.executable, "-u", "-P", "-m", module, str(folder), str(local_rank), str(os.getpid())]
                self.children[rank] = start_child(command, output, defaults | own)

    @property
    def have_ended(self) -> bool:
        return all(child.poll() is not None for child in self.children.values())

    def failure(self) -> Failure | None:
        for rank, child in self.children.items():
            status, error_file = child.poll(), self.folder / f"error-{rank}.json"
            if error_file.exists():
                return Failure.read(error_file)
            if status:
                return Failure.of_exit(rank, status, self.output(rank))
        return None

    def output(self, rank: int) -> str:
        return (self.folder / f"output-{rank}").read_text(errors="replace")

    def new_output(self) -> Iterator[str]:
        """What each rank has printed since the last call, once it has stopped printing."""
        for rank, child in self.children.items():
            path, (start, before) = self.folder / f"output-{rank}", self._read.get(rank, (0, 0))
            size = path.stat().st_size
            is_at_rest = size == before or child.returncode is not None
            self._read[rank] = size if is_at_rest else start, size
            if start < size and is_at_rest:
                with path.open("rb") as file:
                    file.seek(start)
                    text = file.read(size - start).decode(errors="replace").rstrip()
                yield f"Rank {rank} (process {child.pid}):\n{text}"

    def ask_for_stacks(self) -> None:
        for child in self.children.values():
            child.send_signal(signal.SIGUSR1)

    def close(self) -> None:
        """Kill the ranks, and whatever they have started."""
        for child in self.children.values():
            with suppress(psutil.Error):
                for descendant in psutil.Process(child.pid).children(recursive=True) if child.poll() is None else ():
                    descendant.kill()
            child.kill()
            child.wait()
            # Each rank leads a group, in which it may have left orphans. An id that another process now has is spared.
            if os.name == "posix" and not psutil.pid_exists(child.pid):
                with suppress(OSError):
                    os.killpg(child.pid, signal.SIGKILL)
