"""A label as it is attached to a shape."""

from dataclasses import dataclass

from otx.api.entities.color import Color
from otx.api.entities.id import ID
from otx.api.entities.label import Domain, LabelEntity


@dataclass(slots=True, unsafe_hash=True)
class ScoredLabel:
    label: LabelEntity
    probability: float = 0.0
    label_source: object = None

    def get_label(self) -> LabelEntity:
        return self.label

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def id_(self) -> ID:
        return self.label.id_

    id = id_

    @property
    def color(self) -> Color:
        return self.label.color

    @property
    def domain(self) -> Domain:
        return self.label.domain

    @property
    def is_empty(self) -> bool:
        return self.label.is_empty

    @property
    def hotkey(self) -> str:
        return self.label.hotkey
