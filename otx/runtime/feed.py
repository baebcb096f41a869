"""An input of any kind, as the items that a model is to answer."""

import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from otx.api.errors import InputError
from otx.runtime.inputs import frame_items, is_video
from otx.runtime.items import Item
from otx.runtime.media.streams import FrameStream
from otx.runtime.pipeline import Pipeline

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Feed:
    """Files or a stream, and which of their frames are wanted."""

    source: Path | FrameStream
    frame_step: int = 1
    max_frames: int | None = None

    def __post_init__(self) -> None:
        for flag, value in {"--frame-step": self.frame_step, "--max-frames": self.max_frames}.items():
            if value is not None and value < 1:
                raise InputError(f"{flag} must be at least 1, not {value}.")

    @property
    def stream(self) -> FrameStream | None:
        return self.source if isinstance(self.source, FrameStream) else None

    @property
    def path(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None

    def items(self, pipeline: Pipeline) -> Iterable[Item]:
        """Files are checked at once. A stream is connected to when its first item is asked for."""
        window = pipeline.window
        if self.frame_step > 1 and window:
            raise InputError("An action model needs every frame. Use `params --postprocessing.window_step` instead.")
        if isinstance(self.source, FrameStream):
            step = (pipeline.window_step or window) if window else self.frame_step
            self.source.wanted_size = pipeline.training_image_size
            return self._limit(self.source.items(step, window or None))
        if self.frame_step == 1 or not self.source.exists():
            return islice(pipeline.input_reader().items(self.source), self.max_frames)
        if not is_video(self.source):
            raise InputError(
                f"{self.source}: is no video or stream, so it has no frames to skip. Leave out --frame-step."
            )
        return self._limit(frame_items(self.source, self.frame_step))

    def count(self, pipeline: Pipeline) -> int:
        """How many `items` gives; 0 if that is not known beforehand."""
        total = pipeline.input_reader().count(self.path) if self.path else 0
        return min(total, self.max_frames or total)

    def answers(
        self, items: Iterable[Item], answer: Callable[[Iterable[Item]], Iterable[T]]
    ) -> Generator[T, None, None]:
        """Files go to the model together. A stream's frames go one by one, since waiting for a batch would be lag."""
        if self.stream is None:
            yield from answer(items)
            return
        assert isinstance(items, Generator)
        try:
            with closing(items):
                for item in items:
                    yield from answer([item])
        finally:
            if self.stream.dropped:
                logger.info("Dropped %d frames to keep up with %s.", self.stream.dropped, self.stream)

    def raise_if_lost(self) -> None:
        """Call this once the results are kept: a stream that is lost for good is a failure, but they are not."""
        if self.stream and self.stream.loss:
            raise self.stream.loss

    def timing(self) -> dict[str, float]:
        """What the latest answer's record gains: when its frame arrived, if the source is live."""
        return {"time": round(self.stream.time, 3)} if self.stream and self.stream.is_live else {}

    def _limit(self, items: Generator[Item, None, None]) -> Generator[Item, None, None]:
        with closing(items):
            yield from islice(items, self.max_frames)
