"""An image in a file or in memory."""

import os
from collections.abc import Callable
from typing import Any

from otx.api.entities.media import Array, IMedia2DEntity


class Image(IMedia2DEntity):
    """An RGB array, a function that returns one, or a file. Nothing decoded is kept."""

    def __init__(
        self,
        data: Array | Callable[[], Array] | None = None,
        file_path: str | os.PathLike[str] | None = None,
        size: tuple[int, int] | Callable[[], tuple[int, int] | None] | None = None,
    ) -> None:
        if (data is None) == (file_path is None):
            raise ValueError("An Image needs either data or file_path, and not both.")
        self._data: Any = data
        self._path = None if file_path is None else os.fspath(file_path)
        self._size = size

    def read(self) -> Array:
        """Upright RGB pixels at their own depth: uint8, or uint16 or float32 for a deep image."""
        from otx.api.utils.image_files import as_rgb, read_image  # loads OpenCV and Pillow

        if self._path is not None:
            return read_image(self._path)
        return as_rgb(self._data() if callable(self._data) else self._data)

    @property
    def numpy(self) -> Array:
        from otx.api.utils.image_files import for_display

        return for_display(self.read())

    @numpy.setter
    def numpy(self, value: Array) -> None:
        self._data, self._path, self._size = value, None, None

    @property
    def path(self) -> str | None:
        return self._path

    @property
    def height(self) -> int:
        return self._height_and_width()[0]

    @property
    def width(self) -> int:
        return self._height_and_width()[1]

    def _height_and_width(self) -> tuple[int, int]:
        size = self._size() if callable(self._size) else self._size
        if size is None:
            from otx.api.utils.image_files import image_size

            height, width = self.read().shape[:2] if self._path is None else image_size(self._path)
            size = height, width
        self._size = size
        return size

    def __repr__(self) -> str:
        return "Image(in memory)" if self._path is None else f"Image({self._path})"
