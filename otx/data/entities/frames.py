"""From a host's frames, each an entity with VideoMetadata as in OTX 1.6, to clips."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.metadata import video_metadata
from otx.api.errors import InputError
from otx.data.entities.media import source_of
from otx.runtime.items import Item
from otx.runtime.media.clips import Clip, FrameSequence


def clip_items(
    entities: Sequence[DatasetItemEntity], convert: Callable[[DatasetItemEntity, int], Item], whole_clips: bool
) -> list[Item | None]:
    """For each entity its clip, or None for an empty frame, which only serves its neighbours as context.

    With `whole_clips`, consecutive frames that have the same labels share one item. Otherwise each is a key frame.
    """
    items: list[Item | None] = [None] * len(entities)
    videos = defaultdict(list)
    for position, entity in enumerate(entities):
        frame = video_metadata(entity)
        if not (frame and frame.is_empty_frame):
            items[position] = item = convert(entity, position)
            if isinstance(source_of(entity.media)[0], Clip):  # from `load_dataset`: it brings its own frames
                if not isinstance(item.source, Clip):
                    raise InputError(f"{item.name} is a clip, which cannot have an ROI. Give its frames as items.")
                continue
        if frame is None:
            raise InputError(f"Item {position} has no VideoMetadata. An action task needs it on every frame.")
        videos[frame.video_id].append((frame.frame_idx, position))
    for video, frames in videos.items():
        positions = [position for _, position in sorted(frames)]
        own = [items[position] for position in positions]
        clips = _clips(str(video), own, [entities[position] for position in positions], whole_clips)
        for position, clip in zip(positions, clips, strict=True):
            items[position] = clip
    return items


def _clips(
    name: str, frames: Sequence[Item | None], entities: Sequence[DatasetItemEntity], whole_clips: bool
) -> list[Item | None]:
    first = next(filter(None, frames), None)
    if first is None:
        return list(frames)
    sources = [item.source if item else source_of(each.media)[0] for item, each in zip(frames, entities, strict=True)]
    video_source = FrameSequence.of(sources, first.height, first.width)

    def together(position: int) -> object:
        item = frames[position]
        return item and (item.truth.labels.tolist() if whole_clips else position)

    clips: list[Item | None] = []
    for _, members in groupby(range(len(frames)), together):
        run = list(members)
        item = frames[run[0]]
        if item and (item.height, item.width) != (first.height, first.width):
            raise InputError(f"The frames of the video '{name}' differ in size. Give each video one size and ROI.")
        clip = (
            Clip.spanning(video_source, run[0], run[-1] + 1)
            if whole_clips
            else Clip(video_source, 0, len(frames), run[0])
        )
        clips += [item and replace(item, source=clip, name=name, frame=clip.key)] * len(run)
    return clips
