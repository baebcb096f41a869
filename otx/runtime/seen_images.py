"""Which images a model has learned and was validated on. Its metadata keeps short hashes of each."""

import base64
import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Self

from otx.runtime.items import Item

_ID_BYTES = 8


def image_id(item: Item) -> bytes:
    """The same for every copy of an image, whatever its name."""
    if not item.digest:
        raise ValueError(f"{item.name} has no digest yet")
    return _shorten(item.digest)


def _shorten(digest: bytes) -> bytes:
    return hashlib.sha256(digest).digest()[:_ID_BYTES]


def _all_ids(items: Iterable[Item]) -> frozenset[bytes]:
    return frozenset(_shorten(digest) for item in items for digest in (item.digest, item.pixel_digest) if digest)


def image_ids(items: Iterable[Item]) -> frozenset[bytes]:
    return frozenset(map(image_id, items))


@dataclass(frozen=True)
class SeenImages:
    """An image is in at most one of the three sets, by its file and by its pixels. Older models have only the first."""

    learned: frozenset[bytes] = frozenset()
    validated: frozenset[bytes] = frozenset()  # these chose the epoch and the thresholds
    set_aside: frozenset[bytes] = frozenset()  # for testing, by `test_fraction`

    def extended(
        self, learned: Iterable[Item] = (), validated: Iterable[Item] = (), set_aside: Iterable[Item] = ()
    ) -> Self:
        return self | type(self)(_all_ids(learned), _all_ids(validated), _all_ids(set_aside))

    def with_copies(self, items: Collection[Item]) -> Self:
        """With the `image_id` of each item that is another file of a listed image."""
        sets = self.learned, self.validated, self.set_aside
        return self.extended(*([item for item in items if _shorten(item.pixel_digest) in ids] for ids in sets))

    @property
    def ids(self) -> frozenset[bytes]:
        return self.learned | self.validated | self.set_aside

    def __or__(self, other: Self) -> Self:
        learned = self.learned | other.learned
        validated = (self.validated | other.validated) - learned
        return type(self)(learned, validated, (self.set_aside | other.set_aside) - learned - validated)

    def to_json(self) -> dict[str, str]:
        return {
            each.name: base64.b64encode(b"".join(sorted(getattr(self, each.name)))).decode() for each in fields(self)
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, str]) -> Self:
        def ids(text: str) -> frozenset[bytes]:
            joined = base64.b64decode(text, validate=True)
            return frozenset(joined[start : start + _ID_BYTES] for start in range(0, len(joined), _ID_BYTES))

        return cls(**{name: ids(text) for name, text in stored.items()})
