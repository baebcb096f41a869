"""Why a run on several ranks ended early, in a form that passes between processes and nodes."""

import json
import os
import signal
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from otx.api.errors import InputError, OTXError
from otx.api.utils.secrets import redacted
from otx.runtime.files import write_json
from otx.training.signals import KILLED, MEMORY_ADVICE, SIGKILL, Terminated, is_out_of_memory

FAILED, BAD_INPUT, TERMINATED = 1, 2, 128 + signal.SIGTERM
ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
ROOT_CAUSE_SECONDS = 3  # for which a rank keeps a broken collective call to itself, so that the cause is reported first
RESUME_ADVICE = "`otx train --resume-from` goes on from the last checkpoint."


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
