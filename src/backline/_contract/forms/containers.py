"""Lists, sets, tuples and mappings. One that already fits is passed on as it is."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from operator import is_
from typing import Any

from ..problems import Misfit, convert_each, describe, short_repr
from .base import ANYTHING, Describe, Form, Schema


def dump_with(value: Any, form: Form) -> Any:
    return form.dump(value)


def read_pair(pair: tuple[Form, Any], stored: bool) -> Any:
    return pair[0].read(pair[1], stored)


def dump_pair(pair: tuple[Form, Any], _: None) -> Any:
    return pair[0].dump(pair[1])


def unchanged(before: Iterable[Any], after: Iterable[Any]) -> bool:
    return all(map(is_, before, after))


class Items(Form):
    """Any number of one type. `declared` may be abstract; `concrete` is what plain data becomes."""

    def __init__(self, name: str, declared: type, concrete: type, item: Form) -> None:
        self.name = name
        self._concrete = concrete
        self._item = item
        self._sets = (set, frozenset) if concrete in (set, frozenset) else ()
        self.native = (declared,)
        self.plain = (list, tuple, *self._sets)

    def _require(self, value: Any, kinds: tuple[type, ...]) -> None:
        # Text is a sequence to Python, and never what was meant.
        if not isinstance(value, kinds) or isinstance(value, (str, bytes, dict)):
            raise Misfit.expected(self.name, value)

    def read(self, value: Any, stored: bool) -> Any:
        self._require(value, self.native + self.plain)
        items = value
        # To look into a mere iterable would use it up.
        if hasattr(value, "__len__") and not _all_of(self._item, self._item.by_reference, value):
            items = convert_each(enumerate(value), self._item.read, stored)
        if (items is value or unchanged(value, items)) and isinstance(value, self.native):
            return value
        try:
            return self._concrete(items)
        except TypeError as error:
            raise Misfit.here(f"a set cannot hold these items: {error}") from None

    def dump(self, value: Any) -> Any:
        # A set and a frozenset are equal, so either will do for the other.
        self._require(value, self.native + self._sets)
        if not hasattr(value, "__len__"):
            raise Misfit.here(f"{describe(value)} has no JSON form; make a list of it")
        if self._sets and self._item is ANYTHING and any(isinstance(item, tuple) for item in value):
            raise Misfit.here("a tuple in a set would come back as a list; annotate the set's items")
        if _all_of(self._item, self._item.verbatim, value):
            return list(value)
        return convert_each(enumerate(value), dump_with, self._item)

    def schema(self, describe: Describe) -> Schema:
        return {"type": "array", "items": describe(self._item)}


class FixedTuple(Form):
    native = (tuple,)
    plain = (list,)

    def __init__(self, name: str, items: list[Form]) -> None:
        self.name = name
        self._items = items

    def _pairs(self, value: Any, takes: tuple[type, ...]) -> Iterable[tuple[int, tuple[Form, Any]]]:
        if not isinstance(value, takes):
            raise Misfit.expected(self.name, value)
        items: Any = value
        if len(items) != len(self._items):
            raise Misfit.here(f"expected {len(self._items)} items, got {len(items)}")
        return enumerate(zip(self._items, items, strict=True))

    def read(self, value: Any, stored: bool) -> Any:
        items = convert_each(self._pairs(value, (tuple, list)), read_pair, stored)
        return value if isinstance(value, tuple) and unchanged(value, items) else tuple(items)

    def dump(self, value: Any) -> Any:
        return convert_each(self._pairs(value, (tuple,)), dump_pair, None)

    def schema(self, describe: Describe) -> Schema:
        items = {"items": [describe(item) for item in self._items]} if self._items else {}
        return {"type": "array", **items, "minItems": len(self._items), "maxItems": len(self._items)}


class Entries(Form):
    """A mapping. JSON keys are strings, so a key that is a number is stored as its JSON text."""

    plain = (Mapping,)

    def __init__(
        self, name: str, declared: type, concrete: Callable[[Any], Any], key: Form, item: Form
    ) -> None:
        self.name = name
        self.native = (declared,)
        self._concrete, self._key, self._item = concrete, key, item

    def read(self, value: Any, stored: bool) -> Any:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise Misfit.expected(self.name, value)
        entries = value
        key, item = self._key, self._item
        if not (_all_of(key, key.by_reference, value) and _all_of(item, item.by_reference, value.values())):
            entries = _convert_entries(value, self._read_entry, stored)
        if isinstance(value, self.native) and (
            entries is value or (unchanged(value, entries) and unchanged(value.values(), entries.values()))
        ):
            return value
        return self._concrete(entries)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, Mapping) or not isinstance(value, self.native):
            raise Misfit.expected(self.name, value)
        key, item = self._key, self._item
        if _all_of(key, key.verbatim & {str}, value) and _all_of(item, item.verbatim, value.values()):
            return dict(value)
        return _convert_entries(value, self._dump_entry, None)

    def _read_entry(self, entry: tuple[Any, Any], stored: bool) -> tuple[Any, Any]:
        return self._read_key(entry[0], stored), self._item.read(entry[1], stored)

    def _dump_entry(self, entry: tuple[Any, Any], _: None) -> tuple[Any, Any]:
        return self._dump_key(entry[0]), self._item.dump(entry[1])

    def _read_key(self, key: Any, stored: bool) -> Any:
        try:
            return self._key.read(key, stored)
        except Misfit as misfit:
            try:
                if (
                    isinstance(key, str)
                    and key[:1] not in '[{"'
                    and json.dumps(bare := json.loads(key)) == key
                ):
                    return self._key.read(bare, stored)
            except (ValueError, Misfit):
                pass
            raise Misfit.here(f"bad key: {misfit.problems[0][1]}") from None

    def _dump_key(self, key: Any) -> Any:
        plain = self._key.dump(key)
        if (plain is key and type(key) is str) or self._key is ANYTHING:
            return plain
        if isinstance(plain, list | dict):
            raise Misfit.here(f"a JSON key cannot be {describe(key)}; use a list of pairs")
        try:
            text = plain if isinstance(plain, str) else json.dumps(plain)
        except ValueError as error:
            raise Misfit.here(f"bad key: {error}") from None
        if (back := self._read_key(text, True)) != key:
            raise Misfit.here(f"the key {short_repr(key)} would come back as {short_repr(back)}")
        return text

    def schema(self, describe: Describe) -> Schema:
        return {"type": "object", "additionalProperties": describe(self._item)}


def _all_of(form: Form, kinds: frozenset[type], values: Iterable[Any]) -> bool:
    """Whether `form` has nothing to do for any of these values, found without a call for each."""
    return form is ANYTHING or kinds.issuperset(map(type, values))


def _convert_entries(mapping: Any, convert: Callable[[Any, Any], Any], how: Any) -> dict[Any, Any]:
    pairs = convert_each(zip(mapping, mapping.items(), strict=True), convert, how)
    try:
        entries = dict(pairs)
    except TypeError as error:
        raise Misfit.here(f"bad key: {error}") from None
    if len(entries) != len(pairs):
        raise Misfit.here("two keys are spellings of the same value; remove one")
    return entries
