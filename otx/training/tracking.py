"""Learning curves for TensorBoard."""

import logging
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from otx.training.events import EpochResult

logger = logging.getLogger(__name__)


class TensorBoardCurves:
    """Appends to an event file after each epoch. It keeps no thread or open file, and never ends a run."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.otx"

    def add(self, result: EpochResult) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in result.curves().items()]
        events = [] if self._path.exists() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        events.append(Event(wall_time=time.time(), step=result.epoch, summary=Summary(value=values)))
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            logger.warning(
                "%s: the curves of epoch %d were not written (%s).", self._path, result.epoch, error.strerror
            )
