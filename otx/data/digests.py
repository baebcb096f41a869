"""Hashes of images' content, by which copies are known."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from otx.data.cache import uncached
from otx.runtime.items import Item, Source
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import FileSource
from otx.runtime.media.video import Clip


def file_digest(path: Path | str) -> bytes:
    digest = hashlib.sha256()  # hashlib.file_digest spends longer on its buffer than on a small file
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.digest()


def source_digest(source: Source) -> bytes:
    """Of a file's bytes, or else of the pixels."""
    if isinstance(source := uncached(source), FileSource):
        return file_digest(source.path)
    if isinstance(source, Clip):
        span = f"{source.start} {source.stop} {source.key}".encode()
        if source.video_source.digest:
            return source.video_source.digest + span
        return hashlib.sha256(source.frames([source.start, source.key, source.stop - 1]).tobytes()).digest() + span
    return hash_pixels(source)


def with_digests(items: Iterable[Item]) -> list[Item]:
    """The items with the digests of their files and of their pixels, which takes a decoding of each that lacks one."""
    # A host's own media is read here, in its thread.
    hashed = (item if item.digest else replace(item, digest=source_digest(item.source)) for item in items)
    return list(map_ahead(_add_pixel_digest, hashed, min(usable_cpus(), 8)))


def _add_pixel_digest(item: Item) -> Item:
    if item.pixel_digest:
        return item
    is_file = isinstance(uncached(item.source), FileSource)
    return replace(item, pixel_digest=hash_pixels(item.source) if is_file else item.digest)


def hash_pixels(source: Source) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(source.read()).data).digest()
