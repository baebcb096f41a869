"""Entity media as sources of pixels, and sources as entity media."""

import os
from dataclasses import dataclass

from otx.api.entities.image import Image
from otx.api.entities.media import IMedia2DEntity
from otx.api.utils.image_files import as_rgb, read_header
from otx.data.cache import CachedSource
from otx.runtime.items import Array, Item, Source
from otx.runtime.media.images import FileSource


class SourceImage(Image):
    """The image of an item, which keeps the item's cache and orientation."""

    def __init__(self, item: Item) -> None:
        super().__init__(data=item.source.read, size=(item.height, item.width))
        self.source = item.source

    @property
    def is_replaced(self) -> bool:
        return not callable(self._data)

    def read(self) -> Array:
        pixels = super().read()
        return pixels if pixels.flags.writeable else pixels.copy()  # a host may draw on it; the cache must not change

    @property
    def path(self) -> str | None:
        source = self.source.source if isinstance(self.source, CachedSource) else self.source
        return os.fspath(source.path) if isinstance(source, FileSource) and not self.is_replaced else None


@dataclass(frozen=True, slots=True, eq=False)
class MediaSource:
    media: IMedia2DEntity

    def read(self) -> Array:
        return self.media.read() if isinstance(self.media, Image) else as_rgb(self.media.numpy)


@dataclass(frozen=True, slots=True)
class CroppedSource:
    source: Source
    bounds: tuple[int, int, int, int]

    def read(self) -> Array:
        x1, y1, x2, y2 = self.bounds
        return self.source.read()[y1:y2, x1:x2].copy()


def source_of(media: IMedia2DEntity) -> tuple[Source, int, int]:
    """The source of the whole image, with its height and width."""
    if isinstance(media, SourceImage) and not media.is_replaced:
        return media.source, media.height, media.width
    if type(media) is not Image or media.path is None:  # a subclass may read its file in its own way
        return MediaSource(media), media.height, media.width
    header, stated = read_header(media.path), (media.height, media.width)
    if stated != header.upright_size and stated == (header.height, header.width):
        return FileSource(media.path, upright=False), *stated
    return FileSource(media.path), *header.upright_size
