"""What a dataset item needs from its media. A host may implement it over its own storage."""

from abc import ABC, abstractmethod

from otx.api.entities.annotation import Annotation
from otx.api.entities.shapes.shape import Array as Array


class IMedia2DEntity(ABC):
    @property
    @abstractmethod
    def numpy(self) -> Array:
        """RGB pixels, H x W x 3 uint8."""

    @property
    @abstractmethod
    def height(self) -> int: ...

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    def path(self) -> str | None:
        """The file, or None for pixels held in memory."""
        return None

    def roi_numpy(self, roi: Annotation | None = None) -> Array:
        """The pixels within the bounding box of the ROI."""
        return self.numpy if roi is None else roi.shape.crop_numpy_array(self.numpy)
