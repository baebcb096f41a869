"""One long job at a time, in a thread, with a state that the page polls."""

import logging
import math
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

from guards import Refused

from otx.api.errors import OTXError

logger = logging.getLogger(__name__)


class Stopped(Exception):
    """Unwinds a job that was cancelled."""


@dataclass
class State:
    number: int = 0  # tells a job from an earlier one that ended alike
    title: str = ""
    status: str = "idle"  # then running, perhaps cancelling, and done, cancelled or failed
    stage: str = ""
    detail: str = ""
    percent: float | None = None  # None where a stage cannot tell
    can_cancel: bool = True
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: str = ""
    model: int | None = None
    outcome: str = ""


class Worker(logging.Handler):
    """It is also a log handler, through which otx's warnings about a job, and news of a download, reach the page."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._state, self._changing = State(), threading.RLock()
        self._thread: threading.Thread | None = None
        self._on_cancel: Callable[[], None] | None = None
        self._numbers, self._shown_from = count(1), logging.WARNING

    def start(self, title: str, job: Callable[[], None]) -> None:
        with self._changing:
            self.check_idle()
            self._state = State(next(self._numbers), title, "running")
            self._thread = threading.Thread(target=self._run, args=(job,), name="job")
            self._thread.start()

    def check_idle(self) -> None:
        if self._state.status in ("running", "cancelling"):
            raise Refused(f"'{self._state.title}' is still running. Wait for it, or cancel it.", 409)

    def cancel(self) -> None:
        with self._changing:
            if self._state.status == "running" and self._state.can_cancel:
                self._state.status = "cancelling"
                if self._on_cancel:
                    self._on_cancel()

    def finish(self) -> None:
        self.cancel()
        if self._thread:
            self._thread.join()

    def state(self) -> dict[str, Any]:
        with self._changing:
            return asdict(self._state)

    def stage(
        self,
        name: str,
        percent: float | None = None,
        on_cancel: Callable[[], None] | None = None,
        shown_from: int = logging.WARNING,
    ) -> None:
        """Ends the job if it has been cancelled.

        Within the stage, a cancel calls `on_cancel`, and the page shows otx's log from the level `shown_from` on.
        """
        with self._changing:
            if self._state.status == "cancelling":
                raise Stopped
            self._state.stage, self._state.detail, self._state.percent = name, "", percent
            self._on_cancel, self._shown_from = on_cancel, shown_from

    def last_stage(self, name: str, shown_from: int = logging.ERROR) -> None:
        """One that follows a cancel too, and that runs to its end."""
        with self._changing:
            self._state.status, self._state.can_cancel = "running", False
            self.stage(name, shown_from=shown_from)

    def progress(self, percent: float) -> None:
        self._state.percent = percent

    def add_points(self, epoch: int, values: dict[str, float]) -> None:
        with self._changing:
            for name, value in values.items():
                if math.isfinite(value):  # JSON has no NaN
                    self._state.curves.setdefault(name, []).append((epoch, value))

    def made(self, model: int, outcome: str) -> None:
        with self._changing:
            self._state.model, self._state.outcome = model, outcome

    def forget(self, model: int) -> None:
        """Drop the news of a model that no longer exists."""
        with self._changing:
            if self._state.model == model:
                self._state = State()

    def warn(self, message: str) -> None:
        self._state.warnings.append(message)

    def emit(self, record: logging.LogRecord) -> None:
        if threading.current_thread() is not self._thread or record.levelno < self._shown_from:
            return
        if record.levelno >= logging.WARNING:
            self.warn(record.getMessage())
        else:
            self._state.detail = record.getMessage()

    def _run(self, job: Callable[[], None]) -> None:
        status, message = "done", ""
        try:
            job()
        except Stopped:
            status = "cancelled"
        except (OTXError, Refused) as error:
            status, message = "failed", str(error)
        except Exception as error:
            logger.exception("%s failed.", self._state.title)
            status, message = "failed", f"{type(error).__name__}: {error}"
        with self._changing:
            self._state.status, self._state.error, self._on_cancel = status, message, None
