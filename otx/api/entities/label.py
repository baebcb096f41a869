"""A class that a model can learn."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from otx.api.entities.color import Color
from otx.api.entities.id import Identified, NamedEnum


class Domain(NamedEnum):
    """The kind of task that a label belongs to."""

    NULL = 1
    CLASSIFICATION = 2
    DETECTION = 3
    SEGMENTATION = 4
    ANOMALY_CLASSIFICATION = 5
    ANOMALY_DETECTION = 6
    ANOMALY_SEGMENTATION = 7
    INSTANCE_SEGMENTATION = 8
    ROTATED_DETECTION = 9
    ACTION_CLASSIFICATION = 10
    ACTION_DETECTION = 11
    VISUAL_PROMPTING = 12
    KEYPOINT_DETECTION = 13


class LabelEntity(Identified):
    """A label. One made without an id gets one when it first joins a `LabelGroup`."""

    def __init__(
        self,
        name: str,
        domain: Domain,
        color: Color | None = None,
        hotkey: str = "",
        creation_date: datetime | None = None,
        is_empty: bool = False,
        id: str | None = None,
        is_anomalous: bool = False,
    ) -> None:
        super().__init__("" if id is None else id)
        self.name = name
        self.domain = domain
        self.color = color or Color.random()
        self.hotkey = hotkey
        self.creation_date = creation_date or datetime.now(UTC)
        self.is_empty = is_empty
        self.is_anomalous = is_anomalous

    def _identity(self) -> tuple[object, ...]:
        return self.id_, self.name, self.color, self.hotkey, self.domain, self.is_anomalous

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, LabelEntity) and self._identity() == other._identity())

    def __hash__(self) -> int:
        return hash(self.name)  # not the id, which may be given while the label already keys a dict

    def __lt__(self, other: "LabelEntity") -> bool:
        return self.id_ < other.id_

    def __repr__(self) -> str:
        return f"LabelEntity({self.id_}, name={self.name}, domain={self.domain})"


def label_positions(labels: Sequence[LabelEntity]) -> Callable[[LabelEntity], int | None]:
    """A function giving a label's position: of the label itself, else of its exact name, else None.

    The name serves for data that was loaded apart from the model, whose labels have other ids and colours.
    """
    by_label = {label: position for position, label in enumerate(labels)}
    by_name = {label.name: position for label, position in reversed(by_label.items())}
    return lambda label: by_label.get(label, by_name.get(label.name))
