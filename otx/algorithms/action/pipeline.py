"""Action classification and detection: the image pipelines, shown a few frames where they would see one."""

import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from otx.algorithms.classification.metrics import rank_labels
from otx.algorithms.classification.pipeline import ClassificationExport, ClassificationPipeline
from otx.algorithms.detection.pipeline import DetectionExport, DetectionPipeline
from otx.api.configuration.helper import config_to_bytes
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.api.parameters import Dataclass, to_configurable
from otx.runtime.export_spec import ExportSpec
from otx.runtime.inputs import InputReader, list_videos, open_one_video, wrap_frames
from otx.runtime.items import Array, Arrays, Item, Prediction
from otx.runtime.media.images import ArraySource
from otx.runtime.media.video import Clip, FrameSequence, VideoSource
from otx.runtime.pipeline import Graphs, Pipeline
from otx.runtime.pseudo_labels import PseudoLabeller

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.action.parameters import ActionClassificationParameters, ActionDetectionParameters

_LARGEST_STEP = 8  # beyond this, objects move too far between frames to be followed
_DETECTION_STEP = 2
_WINDOWS_TO_AVERAGE = 3


@dataclass(frozen=True, kw_only=True)
class ClipPipeline(Pipeline):
    """The graph's input is 1 x 1 x 3 x T x H x W, as Model API wants it."""

    clip_length: int = 8
    frame_step: int = 1
    window_step: int = 0  # frames from one prediction to the next; 0 for a window's length

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.clip_length * self.frame_step

    def configured(self, settings: "ActionClassificationParameters | ActionDetectionParameters") -> Self:
        return replace(super().configured(settings), window_step=settings.postprocessing.window_step)

    def positions(self, clip: Clip, random: np.random.Generator | None = None) -> list[int]:
        """The frames around the key frame. At a clip's ends the last one repeats, so that motion keeps its speed."""
        steps = np.arange(self.clip_length) - self.clip_length // 2
        return np.clip(clip.key + steps * self.frame_step, clip.start, clip.stop - 1).tolist()

    def view(self, item: Item, random: np.random.Generator | None = None) -> Array:
        clip = clip_of(item)
        return self.pixels(item, clip.frames(self.positions(clip, random)))

    def stacked(self, views: Sequence[Array]) -> Arrays:
        return {"image": np.stack(views).transpose(0, 4, 1, 2, 3)[:, None]}

    def record(self, item: Item, found: Prediction) -> dict[str, object]:
        clip = clip_of(item)
        return super().record(item, found) | {"window": [clip.start, clip.stop - 1]}

    def pseudo_labeller(self) -> PseudoLabeller:
        return Pipeline.pseudo_labeller(self)

    def window_at(self, video_source: VideoSource, key: int) -> Clip:
        """The window whose middle is `key`, cut off at the ends of the video."""
        start = key - self.clip_length // 2 * self.frame_step
        return Clip(video_source, max(0, start), min(video_source.length, start + self.window), key)

    def input_reader(self) -> "ClipReader":
        return ClipReader(self)


class ClipReader(InputReader):
    """Reads videos and folders of frames, as windows."""

    def __init__(self, pipeline: ClipPipeline) -> None:
        self.pipeline = pipeline

    def items(self, path: Path) -> Iterator[Item]:
        listed = list_videos(path)  # now, so that a wrong input is refused at once
        return (item for name, video in listed for item in self._slide_window(name, video))

    def count(self, path: Path) -> int:
        return 0

    def item_of(self, image: object) -> Item:
        if isinstance(image, str | os.PathLike):
            return Clip.spanning(open_one_video(Path(image))).item(Path(image).name)
        return Clip.spanning(wrap_frames(image)).item("clip")

    def _slide_window(self, name: str, video: VideoSource | Item) -> Iterator[Item]:
        """The video is decoded once from start to end, and each window holds its own frames."""
        if isinstance(video, Item):  # it stands for a video that cannot be read
            yield video
            return
        count = max(1, round(video.length / (self.pipeline.window_step or self.pipeline.window)))
        clips = [self.pipeline.window_at(video, int((part + 0.5) * video.length / count)) for part in range(count)]
        needs = [{clip.key, *self.pipeline.positions(clip)} for clip in clips]
        wanted = sorted(set().union(*needs))
        decoded = zip(wanted, video.frames(wanted), strict=True)
        held: dict[int, ArraySource] = {}
        for number, (clip, needed) in enumerate(zip(clips, needs, strict=True)):
            while not needed <= held.keys():
                held |= {position: ArraySource(pixels) for position, pixels in islice(decoded, 1)}
            excerpt = FrameSequence({key: held[key] for key in needed}, video.height, video.width, video.length)
            yield replace(clip, video_source=excerpt).item(name)
            if number + 1 < count:
                held = {position: source for position, source in held.items() if position >= clips[number + 1].start}


class ClipExport(ExportSpec[Any]):
    dynamic_batch: ClassVar[bool] = False
    end_to_end_obstacle = "it needs several frames, and the graph takes one image"

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        timing = {"clip_length": self.pipeline.clip_length, "frame_step": self.pipeline.frame_step}
        return super().model_info(graph, schema) | timing

    def extra_files(self, settings: Dataclass) -> dict[str, bytes]:
        return {"config.json": config_to_bytes(to_configurable(settings, "Parameters"))} | super().extra_files(settings)

    def example_inputs(self) -> list[Item]:
        reader, frames = ClipReader(self.pipeline), range(self.pipeline.window)
        return [
            reader.item_of([np.roll(item.source.read(), 3 * frame, axis=1) for frame in frames])
            for item in super().example_inputs()
        ]


@dataclass(frozen=True, kw_only=True)
class ActionClassificationPipeline(ClipPipeline, ClassificationPipeline["ActionClassificationParameters"]):
    keeps_trained_head = False

    @classmethod
    def plan(
        cls, settings: "ActionClassificationParameters", schema: LabelSchemaEntity, items: Sequence[Item]
    ) -> dict[str, object]:
        length = settings.model.clip_length
        usual = statistics.median(clip_of(item).stop - clip_of(item).start for item in items)
        step = settings.model.frame_step or min(max(1, int(usual / length)), _LARGEST_STEP)
        return super().plan(settings, schema, items) | {"clip_length": length, "frame_step": step, "antialias": False}

    def positions(self, clip: Clip, random: np.random.Generator | None = None) -> list[int]:
        """A label holds for the whole clip, so any window of it will do: the middle one, or one at random."""
        spare = clip.stop - clip.start - 1 - (self.clip_length - 1) * self.frame_step
        first = clip.start + (spare // 2 if random is None else int(random.integers(min(0, spare), max(0, spare) + 1)))
        return np.clip(first + np.arange(self.clip_length) * self.frame_step, clip.start, clip.stop - 1).tolist()

    def window_at(self, video_source: VideoSource, key: int) -> Clip:
        start = max(0, min(key - self.window // 2, video_source.length - self.window))
        return Clip(video_source, start, min(video_source.length, start + self.window), key)

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        """A clip that is longer than a window gets the mean answer of windows that are spread over it."""
        found = []
        for item in items:
            clip = clip_of(item)
            count = min(max(1, round((clip.stop - clip.start) / self.window)), _WINDOWS_TO_AVERAGE)
            edges = np.linspace(clip.start, clip.stop, count + 1).astype(int).tolist()
            parts = [replace(item, source=Clip.spanning(clip.video_source, *edges[n : n + 2])) for n in range(count)]
            answers = super().predict(parts, graphs)
            mean = rank_labels(np.mean(np.array([answer.probabilities for answer in answers]), axis=0))
            found.append(replace(answers[count // 2], annotations=mean.annotations, probabilities=mean.probabilities))
        return found

    def export_spec(self) -> "ActionClassificationExport":
        return ActionClassificationExport(self)


class ActionClassificationExport(ClipExport, ClassificationExport):
    task_type, model_type = "action_classification", "Action Classification"


@dataclass(frozen=True, kw_only=True)
class ActionDetectionPipeline(ClipPipeline, DetectionPipeline["ActionDetectionParameters"]):
    """Boxes on the key frame, which is frame T // 2 of the input. The detection metrics are thus frame mAP."""

    @classmethod
    def plan(
        cls, settings: "ActionDetectionParameters", schema: LabelSchemaEntity, items: Sequence[Item]
    ) -> dict[str, object]:
        timing = {"clip_length": settings.model.clip_length, "frame_step": settings.model.frame_step or _DETECTION_STEP}
        return super().plan(settings, schema, items) | timing | {"antialias": False}

    def export_spec(self) -> "ActionDetectionExport":
        return ActionDetectionExport(self)


class ActionDetectionExport(ClipExport, DetectionExport):
    task_type, model_type = "action_detection", None


def clip_of(item: Item) -> Clip:
    if not isinstance(item.source, Clip):
        item.source.read()  # an unreadable video says here why it is
        raise InputError(f"{item.name}: is a single image, but an action needs a video or a folder of frames.")
    return item.source
