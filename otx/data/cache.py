"""Decoded images kept in memory, up to a limit."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from otx.runtime.inputs import JPEG_SUFFIXES
from otx.runtime.items import Array, Item, Source
from otx.runtime.media.images import ArraySource, FileSource, reduce_source
from otx.runtime.media.video import Clip


class ImageCache:
    """Keeps the first images that fit and never evicts.

    An epoch visits every image once, so evicting the least recently used would throw out each image before its next
    use. Keeping a fixed share hits on exactly that share.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.is_full = False
        self._pixels: dict[Source, Array] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return ImageCache, (0,)  # a copy in another process keeps nothing, so the limit holds for all together

    def wrap(self, items: Iterable[Item]) -> list[Item]:
        """The same items, read through this cache."""
        return [replace(item, source=self.cached(item.source)) for item in items]

    def cached(self, source: Source) -> Source:
        source = uncached(source)
        return source if isinstance(source, ArraySource | Clip) or not self.limit_bytes else CachedSource(source, self)

    def read(self, source: Source) -> Array:
        pixels = self._pixels.get(source)
        if pixels is not None:
            return pixels
        pixels = source.read()
        with self._lock:
            if self.used_bytes + pixels.nbytes > self.limit_bytes:
                self.is_full = True
            elif source not in self._pixels:
                # A view would keep its whole base alive, and a host's array must stay writable.
                pixels = pixels.view() if pixels.base is None else pixels.copy()
                pixels.flags.writeable = False
                self._pixels[source] = pixels
                self.used_bytes += pixels.nbytes
        return pixels

    def clear(self) -> None:
        with self._lock:
            self._pixels.clear()
            self.used_bytes, self.is_full = 0, False


@dataclass(frozen=True, slots=True)
class CachedSource:
    source: Source
    cache: ImageCache

    def read(self) -> Array:
        return self.cache.read(self.source)

    def reduce(self, times: int) -> "CachedSource":
        return CachedSource(reduce_source(self.source, times), self.cache)


def uncached(source: Source) -> Source:
    return source.source if isinstance(source, CachedSource) else source


def reduce_for_zoom(source: Source, zoom: float) -> Source:
    """For a JPEG file that will be shown at this zoom, the smallest size that decoding offers and that is enough."""
    if isinstance(source, CachedSource):
        return CachedSource(reduce_for_zoom(source.source, zoom), source.cache)
    if isinstance(source, FileSource) and str(source.path).lower().endswith(JPEG_SUFFIXES):
        return replace(source, reduction=next((times for times in (8, 4, 2) if times * zoom <= 1), 1))
    return source
