"""A loaded model: a pipeline with its graphs, whichever runtime holds them."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage
from otx.runtime.drawing.saliency import CLASS_WISE
from otx.runtime.inputs import frame_items, is_video
from otx.runtime.items import Item, Prediction
from otx.runtime.machine import chunks, map_ahead
from otx.runtime.media.streams import RECONNECT_SECONDS, FrameStream, file_input, open_input
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.pipeline import Graphs, Pipeline, pipeline_for
from otx.runtime.prompts import check_prompts, parse_prompts
from otx.runtime.result import Result
from otx.runtime.seen_images import SeenImages

logger = logging.getLogger(__name__)

_BATCH_PIXELS = 1 << 26
_MUCH_LARGER = 3

T = TypeVar("T")
Answer = tuple[Item, Prediction]
Skip = Callable[[Item, UnreadableImage], None]


def predictions(
    pipeline: Pipeline, graphs: Graphs, items: Iterable[Item], batch: int, threads: int, skip: Skip | None = None
) -> Generator[Answer, None, None]:
    """Each item with its candidates."""
    return answer_in_batches(lambda chunk: pipeline.answer(chunk, graphs), items, batch, threads, skip)


def answer_in_batches(
    answer: Callable[[list[Item]], Sequence[T]], items: Iterable[Item], batch: int, threads: int, skip: Skip | None
) -> Generator[tuple[Item, T], None, None]:
    """Each item with its answer, in order. An unreadable item goes to `skip`, or raises without one."""

    def pair(chunk: list[Item]) -> list[tuple[Item, T]]:
        try:
            return list(zip(chunk, answer(chunk), strict=True))
        except UnreadableImage as error:
            if skip is None:
                raise
            if len(chunk) > 1:
                return [found for item in chunk for found in pair([item])]
            skip(chunk[0], error)
            return []

    with closing(map_ahead(pair, _make_batches(items, batch), threads)) as batches:
        for answers in batches:
            yield from answers


def _make_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Huge images go alone, since a per-pixel answer is as large as its image."""
    for chunk in chunks(items, size):
        yield from chunks(chunk, max(1, _BATCH_PIXELS // max(1, *(item.width * item.height for item in chunk))))


@dataclass(frozen=True)
class Feed:
    """Files or a stream as the items that a model is to answer, and which of their frames are wanted."""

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
            return self.source.items(step, window or None, self.max_frames)
        if self.frame_step == 1 or not self.source.exists():
            return islice(pipeline.input_reader().items(self.source), self.max_frames)
        if not is_video(self.source):
            raise InputError(
                f"{self.source}: is no video or stream, so it has no frames to skip. Leave out --frame-step."
            )
        return islice(frame_items(self.source, self.frame_step), self.max_frames)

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
        with closing(items):
            for item in items:
                yield from answer([item])

    def raise_if_lost(self) -> None:
        """Call this once the results are kept: a stream that is lost for good is a failure, but they are not."""
        if self.stream and self.stream.loss:
            raise self.stream.loss

    def timing(self) -> dict[str, float]:
        """What the latest answer's record gains: when its frame arrived, if the source is live."""
        return {"time": round(self.stream.time, 3)} if self.stream and self.stream.is_live else {}


class Model(ABC):
    """What `otx.load` returns."""

    def __init__(self, spec: ModelSpec) -> None:
        self._has_warned_of_size = False
        self.spec = self._as_stored = spec
        self._params: dict[str, Any] = {}
        self._is_batching = False

    def configure(self, params: Mapping[str, object], source: str = "params") -> None:
        """Use the stored parameters with these in their place. Only those of inference, such as thresholds, matter."""
        if params != self._params:  # a task calls this for each chunk, and a pipeline remembers what it has warned of
            self.spec, self._params = self._as_stored.with_parameters(params, source), dict(params)

    def adopt_images(self, seen: SeenImages) -> None:
        """Take a list of its images that was made since it was stored."""
        self.spec, self._as_stored = (
            replace(each, metadata=replace(each.metadata, images=seen.to_json()))
            for each in (self.spec, self._as_stored)
        )

    @property
    def pipeline(self) -> Pipeline:
        return self.spec.pipeline

    @property
    def labels(self) -> list[str]:
        return self.pipeline.reported_labels()

    @abstractmethod
    def graphs(self, *, with_features: bool = False, throughput: bool = False) -> Graphs:
        """The runnable graphs. `with_features` asks for saliency and feature vectors, where the model has them."""

    @abstractmethod
    def explaining_graphs(self, method: str) -> Graphs:
        """Graphs whose `saliency_map` comes from one of `saliency.METHODS`."""

    @abstractmethod
    def batch_and_threads(self) -> tuple[int, int]:
        """How many items to give the pipeline at a time, and from how many threads."""

    def predict(self, image: Any, threshold: float | None = None, prompts: object = None) -> Any:
        """Answer for one image, or for several.

        Args:
            image: A path, a file's bytes, a PIL image or an RGB array; or a list of these, or a folder.
                An action model takes one video: its path, or its frames as a folder, a list or an array.
            threshold: Keep what scores at least this. Default: the model's own thresholds.
            prompts: For one image, laid out as an item's annotations in a prompts file.

        Returns:
            A `Result`, which is laid out as an item of predictions.json. For a list or a folder, a list of them.
        """
        check_threshold(threshold)
        check_prompts(self.pipeline, prompts is not None)
        reader = self.pipeline.input_reader()
        is_folder = isinstance(image, str | os.PathLike) and file_input(image).is_dir()
        if (is_folder or isinstance(image, list | tuple)) and not self.pipeline.window:
            if prompts is not None:
                raise InputError("Prompts belong to one image. Call `predict` for each.")
            items = reader.items(file_input(image)) if is_folder else map(reader.item_of, image)
            return [self.result(item, found, threshold) for item, found in self.candidates(items, threshold=threshold)]
        item = reader.item_of(image)
        if prompts is not None:
            item = replace(item, prompts=parse_prompts(prompts, item, self.pipeline.labels, "prompts"))
        return self.predict_item(item, threshold)

    def predict_item(self, item: Item, threshold: float | None = None, *, throughput: bool = False) -> Result:
        """Answer for one item: as soon as possible, or with `throughput` on a share of the cores."""
        return self.result(item, self.pipeline.answer([item], self.graphs(throughput=throughput))[0], threshold)

    def stream(
        self,
        source: str | os.PathLike[str] | int,
        threshold: float | None = None,
        *,
        frame_step: int = 1,
        reconnect: float = RECONNECT_SECONDS,
    ) -> Generator[Result, None, None]:
        """Yield a result for each frame or image, in bounded memory.

        Args:
            source: A video, a folder, a camera's number, or an rtsp:// or http:// address. Of a live source, the
                frames that come while the caller is busy are dropped, and each result has its frame's `time`.
            threshold: Keep what scores at least this. Default: the model's own thresholds.
            frame_step: Use one frame in this many.
            reconnect: For how many seconds to try again after losing a live source. Then it raises `OTXError`.
        """
        check_threshold(threshold)
        check_prompts(self.pipeline, False)
        feed = Feed(open_input(source, reconnect), frame_step)
        return self._stream_results(feed, feed.items(self.pipeline), threshold)

    def _stream_results(
        self, feed: Feed, items: Iterable[Item], threshold: float | None
    ) -> Generator[Result, None, None]:
        with closing(feed.answers(items, partial(self.candidates, threshold=threshold))) as answers:
            for item, found in answers:
                result = self.result(item, found, threshold)
                result.update(feed.timing())
                yield result
        feed.raise_if_lost()

    def result(self, item: Item, candidates: Prediction, threshold: float | None = None) -> Result:
        """What passes the thresholds."""
        pipeline = pipeline_for(candidates, self.pipeline)
        found = pipeline.apply_threshold(candidates, threshold)
        return Result(pipeline.record(item, found), self.pipeline, item, found)

    def candidates(
        self,
        items: Iterable[Item],
        *,
        with_features: bool = False,
        skip: Skip | None = None,
        threshold: float | None = None,
    ) -> Generator[Answer, None, None]:
        """Each item with its prediction. Only a plugin's own `infer` needs the `threshold` that is to follow."""
        # Until several items have come at once, a single one gets every core: that is how a stream's frames come.
        self._is_batching |= not (isinstance(items, Sized) and len(items) == 1)
        graphs = self.graphs(with_features=with_features, throughput=self._is_batching)
        batch, threads = self.batch_and_threads() if self._is_batching else (1, 0)
        return predictions(self.pipeline, graphs, map(self._warn_if_large, items), batch, threads, skip)

    def _warn_if_large(self, item: Item) -> Item:
        ratio = self.pipeline.oversize(item)
        if ratio >= _MUCH_LARGER and not self._has_warned_of_size:
            self._has_warned_of_size = True
            logger.warning(
                "%s: is %.0f times as wide as the training images, and is shrunk to fit. If it shows a wider scene, "
                "and not the same one in more detail, add `params --tiling_parameters.enable_tiling true`.",
                item.name,
                ratio,
            )
        return item

    def explanations(
        self, items: Iterable[Item], method: str, skip: Skip | None = None
    ) -> Generator[Answer, None, None]:
        """Each item with its decided prediction, which holds saliency."""
        if not self.pipeline.explainable:
            raise InputError(f"A {self.spec.template.task_type} model has no saliency maps. Use `predict`.")
        graphs = self.explaining_graphs(method)
        for item, found in predictions(self.pipeline, graphs, items, *self.batch_and_threads(), skip):
            if found.saliency is None:
                raise InputError(
                    "This model gives no saliency maps. Explain its weights.pth, or export it with --dump-features."
                )
            saliency = found.saliency if method == CLASS_WISE else found.saliency[:1]
            yield item, replace(self.pipeline.apply_threshold(found), saliency=saliency)

    def score(self, items: Sequence[Item], advance: Callable[[int], None] | None = None) -> dict[str, float]:
        """The task's metrics on labelled items, the main one first."""
        return self.pipeline.evaluator().score(items, self.scorable(items, advance))

    def scorable(self, items: Sequence[Item], advance: Callable[[int], None] | None = None) -> list[Prediction]:
        """Predictions, condensed to what the metrics need."""
        found = []
        for item, prediction in self.candidates(items):
            found.append(self.pipeline.evaluator().condense(item, prediction))
            if advance:
                advance(len(found))
        return found


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"The threshold must be from 0 to 1, not {threshold}.")
