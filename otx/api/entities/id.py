"""Identifiers of entities."""

import itertools
import os
import time
from enum import Enum
from typing import Self


class ID(str):
    """Any value as its text, stripped and in lower case."""

    __slots__ = ()

    def __new__(cls, representation: object = None) -> Self:
        return super().__new__(cls, "" if representation is None else str(representation).strip().lower())

    @property
    def representation(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"ID({self})"


def _restart_serials() -> None:
    global _serials
    # 96 bits: a leading hex letter, so that an id never sorts as a number, then the time, then a random counter.
    _serials = itertools.count(0xA << 92 | (int(time.time()) & 0xFFFFFFFF) << 60 | int.from_bytes(os.urandom(7)))


_serials: "itertools.count[int]"
_restart_serials()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_serials)


def new_id() -> ID:
    """24 hex digits that sort after every id generated earlier in this process."""
    return ID(f"{next(_serials):024x}")


class NamedEnum(Enum):
    """A member's text is its bare name."""

    def __str__(self) -> str:
        return self.name


class Identified:
    """Has an `id_`, also called `id`. A generated one stays a number until it is read."""

    __slots__ = ("_id",)

    def __init__(self, id: str | None = None) -> None:
        self._id: ID | int = next(_serials) if id is None else ID(id)

    @property
    def id_(self) -> ID:
        if isinstance(self._id, int):
            self._id = ID(f"{self._id:024x}")
        return self._id

    @id_.setter
    def id_(self, value: str) -> None:
        self._id = ID(value)

    id = id_
