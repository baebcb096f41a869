"""Facts that a task or a host attaches to a dataset item."""

from dataclasses import dataclass
from typing import Any, Protocol

from otx.api.entities.id import NamedEnum


class IMetadata:
    """Anything with a name to look it up by."""

    name: str


class FloatType(NamedEnum):
    FLOAT = 1
    EMBEDDING_VALUE = 2
    ACTIVE_SCORE = 3


@dataclass
class FloatMetadata(IMetadata):
    name: str
    value: float
    float_type: FloatType = FloatType.FLOAT


@dataclass
class VideoMetadata(IMetadata):
    """Where a frame lies in its video."""

    video_id: str | int
    frame_idx: int
    is_empty_frame: bool

    def __post_init__(self) -> None:
        self.name = "video"


@dataclass
class MetadataItemEntity:
    data: Any
    model: Any = None  # a ModelEntity, whose module imports this one through its dataset


class _HasMetadata(Protocol):
    def get_metadata(self) -> list[MetadataItemEntity]: ...


def video_metadata(item: _HasMetadata) -> VideoMetadata | None:
    return next((each.data for each in item.get_metadata() if isinstance(each.data, VideoMetadata)), None)
