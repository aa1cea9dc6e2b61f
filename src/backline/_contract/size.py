"""A quick lower bound on the size of a value's JSON, so that a huge one is refused before it is expanded."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import attrs

from .problems import MAX_DEPTH

_TEXTS = (str, bytes, bytearray)
_SCALARS = frozenset({int, float, bool, type(None)})


def least_size(value: Any, limit: int, known: dict[int, int] | None = None, levels: int = MAX_DEPTH) -> int:
    """It stops counting past `limit`. A part that appears many times is measured once, in `known`."""
    kind = type(value)
    if kind in _SCALARS or not levels:
        return 0
    parts = value.values() if kind is dict else _parts_of(value)
    if (size := len(parts)) > limit or (kind is not dict and isinstance(parts, _TEXTS)):
        return size
    for part in parts:
        kind = type(part)
        if kind is str:
            size += len(part)
        elif kind not in _SCALARS:
            known = {} if known is None else known
            if id(part) not in known:
                known[id(part)] = 0  # A cycle is the serializer's to refuse.
                known[id(part)] = least_size(part, limit, known, levels - 1)
            size += known[id(part)]
            if size > limit:
                break
    return size


def _parts_of(value: Any) -> Collection[Any]:
    if isinstance(value, (list, tuple, set, frozenset, str, bytes, bytearray)):
        return value
    if isinstance(value, dict):
        return value.values()
    kind = type(value)
    fields = (
        attrs.fields(kind)
        if attrs.has(kind)
        else dataclasses.fields(kind)
        if dataclasses.is_dataclass(kind)
        else ()
    )
    return [getattr(value, field.name, None) for field in fields if field.init]
