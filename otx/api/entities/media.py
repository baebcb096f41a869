"""What a dataset item needs from its media. A host may implement it over its own storage."""

from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from otx.api.entities.annotation import Annotation

Array = NDArray[Any]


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
        pixels = self.numpy
        if roi is None:
            return pixels
        x1, y1, x2, y2 = roi.shape.pixel_bounds(width=pixels.shape[1], height=pixels.shape[0])
        return pixels[y1:y2, x1:x2]
