"""A picture as metadata."""

from dataclasses import dataclass

import numpy as np

from otx.api.entities.annotation import Annotation, AnnotationSceneEntity
from otx.api.entities.label import LabelEntity
from otx.api.entities.media import Array
from otx.api.entities.metadata import IMetadata
from otx.api.entities.shapes.rectangle import Rectangle


@dataclass(eq=False)
class ResultMediaEntity(IMetadata):
    """A map that a model drew over the ROI, such as a `saliency_map` or an `anomaly_map`."""

    name: str
    type: str
    annotation_scene: AnnotationSceneEntity
    numpy: Array
    roi: Annotation | None = None
    label: LabelEntity | None = None

    def __post_init__(self) -> None:
        self.roi = self.roi or Annotation(Rectangle.generate_full_box(), [])

    @property
    def height(self) -> int:
        return self.numpy.shape[0]

    @property
    def width(self) -> int:
        return self.numpy.shape[1]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ResultMediaEntity):
            return False
        same_subject = (self.name, self.type, self.label) == (other.name, other.type, other.label)
        return same_subject and np.array_equal(self.numpy, other.numpy)
