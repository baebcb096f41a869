"""Going through an input, and writing what a model says of it. `otx predict` and a deployment package share this."""

import json
import logging
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage
from otx.runtime.files import atomic_write
from otx.runtime.inputs import is_video
from otx.runtime.items import Item
from otx.runtime.media.images import write_mask
from otx.runtime.model import Answer, Feed, Model, check_threshold
from otx.runtime.novelty import UNFAMILIAR_ABOVE
from otx.runtime.output import Output
from otx.runtime.prompts import attach_prompts, check_prompts
from otx.runtime.records import FORMAT_VERSION, start_of_file

logger = logging.getLogger(__name__)

PREDICTIONS_FILE, MASKS_FOLDER = "predictions.json", "masks"
STREAM_FILE = "predictions.jsonl"
_LONGEST_PART = 60  # characters, which may take four bytes each

T = TypeVar("T")
Advance = Callable[[int, int], None]  # items done, and their total if that is known


class Tally:
    """Reports progress over an input's answers, and keeps count of the images that cannot be read."""

    def __init__(self, path: object, total: int, advance: Advance | None = None) -> None:
        self.path, self.total, self._advance = path, total, advance
        self.skipped: dict[str, str] = {}

    def skip(self, item: Item, error: UnreadableImage) -> None:
        self.skipped[item.name] = str(error)

    def through(self, answers: Iterable[T]) -> Generator[T, None, None]:
        done = 0
        for done, answer in enumerate(answers, 1):
            yield answer
            if self._advance:
                self._advance(done + len(self.skipped), self.total)
        examples = " ".join(self.skipped[name] for name in sorted(self.skipped)[:3])
        if not done:
            raise InputError(f"{self.path}: holds no image that can be read, and no such video. {examples}")
        if self.skipped:
            logger.warning("Skipped %d unreadable images or videos. %s", len(self.skipped), examples)


class InputRunner:
    """A model with an input to answer. The input and the prompts are checked at once."""

    def __init__(self, model: Model, feed: Feed, prompts: Path | None = None, threshold: float | None = None) -> None:
        check_threshold(threshold)
        self.model, self.pipeline, self.feed, self.threshold = model, model.pipeline, feed, threshold
        if feed.stream and (prompts is not None or self.pipeline.needs_prompts):
            raise InputError("A stream's frames cannot be prompted. Use a model that needs no prompts, or give files.")
        check_prompts(self.pipeline, prompts is not None)
        self.labels, self.answered, self.unfamiliar = self.pipeline.reported_labels(), 0, 0
        self._items, self._total = feed.items(self.pipeline), feed.count(self.pipeline)
        if feed.path and feed.path.is_file() and not is_video(feed.path):  # one image, which then gets every core
            self._items = list(self._items)
        if prompts is not None:
            self._items = items = attach_prompts(self._items, prompts, self.labels)
            named = (prompt.label for item in items for prompt in item.prompts or ())
            self.labels, self._total = list(dict.fromkeys([*self.labels, *named])), len(items)

    def candidates(self, advance: Advance | None = None, with_features: bool = False) -> Generator[Answer, None, None]:
        self.tally = Tally(self.feed.source, self._total, advance)
        answer = partial(
            self.model.candidates, with_features=with_features, skip=self.tally.skip, threshold=self.threshold
        )
        with closing(self.feed.answers(self._items, answer)) as answers:
            for item, found in self.tally.through(answers):
                if (found.novelty or 0) > UNFAMILIAR_ABOVE:
                    self.unfamiliar += 1
                    if self.unfamiliar == 1:
                        logger.warning("%s: is unlike the training images, so its answer may be wrong.", item.name)
                yield item, found
                self.answered += 1
        if self.unfamiliar > 1:
            logger.warning("%d of %d images are unfamiliar.", self.unfamiliar, self.answered)

    def record(self, answer: Answer) -> dict[str, Any]:
        return self.model.result(*answer, self.threshold) | self.feed.timing()

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM are how a stream's run ends, so after its first answer they are no failure."""
        try:
            yield
        except KeyboardInterrupt:
            if not (self.feed.stream and self.answered):
                raise

    def written(self, candidates: Generator[Answer, None, None], output: Output) -> Generator[Answer, None, None]:
        """Passes each answer on as it writes it, so that memory does not grow with the input.

        Of a stream, predictions.json is also finished if this is interrupted or closed after its first answer.
        """
        count, names = 0, PictureNames()
        log = _StreamLog(output) if self.feed.stream else None
        with closing(candidates), atomic_write(output.path(PREDICTIONS_FILE)) as file:
            file.write(start_of_file(self.labels, self.pipeline.legend()))
            try:
                for answer in candidates:
                    record = self.record(answer)
                    if log:
                        log.add(record, self.labels)
                    elif (mask := record.get("mask")) is not None:
                        record["mask"] = f"{MASKS_FOLDER}/{names.new(answer[0], suffix='.png')}"
                        write_mask(output.path(record["mask"]), mask, self.labels)
                    file.write((b",\n" if count else b"\n") + _dump(record))
                    count += 1
                    yield answer
            except (KeyboardInterrupt, GeneratorExit):
                if not (log and self.answered):
                    raise
            file.write(b'\n], "skipped": %s}\n' % _dump(sorted(self.tally.skipped)))
        logger.info("Wrote %s, for %d images.", output.folder / PREDICTIONS_FILE, count)


class _StreamLog:
    """A stream cannot be read again, so each answer goes straight to its place, where a crash leaves it."""

    def __init__(self, output: Output) -> None:
        output.check(STREAM_FILE)
        output.manifest.claim(STREAM_FILE)
        self._folder = output.folder
        self._masks = f"{MASKS_FOLDER}/{datetime.now():%Y%m%d_%H%M%S_%f}"  # its own, so that no name is taken
        self._mode = "wb"  # the first answer replaces an earlier file, so a stream that gives none replaces nothing

    def add(self, record: dict[str, Any], labels: Sequence[str]) -> None:
        """Write the record as a line. Its mask becomes a file, and the record gets that file's name."""
        if (mask := record.get("mask")) is not None:
            record["mask"] = f"{self._masks}/{record['frame']:06d}.png"
            write_mask(self._folder / record["mask"], mask, labels)
        with (self._folder / STREAM_FILE).open(self._mode) as file:
            file.write(_dump({"format_version": FORMAT_VERSION} | record) + b"\n")
        self._mode = "ab"


class PictureNames:
    """File names that follow the input's folders, and never collide, not even on a disk that ignores letter case."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, item: Item, *parts: str, suffix: str) -> str:
        source = PurePosixPath(item.name)
        words = [source.stem[: 2 * _LONGEST_PART], *([] if item.frame is None else [f"{item.frame:06d}"])]
        words += [re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", part)[:_LONGEST_PART] for part in parts]
        first = name = str(source.parent / "_".join(words))
        number = 1
        while (name + suffix).casefold() in self._taken:
            number += 1
            name = f"{first}_{number}"
        self._taken.add((name + suffix).casefold())
        return name + suffix


def _dump(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
