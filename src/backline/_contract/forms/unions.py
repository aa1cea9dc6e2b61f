"""Unions: choosing the member that a value means, the same way before and after it is stored.

A value that already is of a member's type stays as it is. Otherwise the members that could read it
compete, records by how well their keys match. `dump` reads its own output back wherever members
compete. If another member would win, a class instance gets a "_type" key and anything else is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any

from ..problems import Misfit, describe
from .base import Describe, Form, Schema
from .records import ClassRecord, Record

TAG = "_type"


class Union(Form):
    def __init__(self, name: str, members: list[Form]) -> None:
        self.name = name
        self._declared = members
        self.native = tuple(cls for member in members for cls in member.native)
        self.plain = tuple(cls for member in members for cls in member.plain)
        self.by_reference = frozenset().union(*(member.by_reference for member in members))
        self.verbatim = frozenset().union(*(member.verbatim for member in members))
        self._readers: dict[type, list[Form]] = {}

    @cached_property
    def _members(self) -> list[Form]:
        """With unions behind aliases flattened. Late, because a recursive member is finished after this."""
        members: list[Form] = []
        for member in self._declared:
            members += member.core._members if isinstance(member.core, Union) else [member]
        return list(dict.fromkeys(members))

    @cached_property
    def _tags(self) -> dict[Form, str]:
        """A class is tagged with its name, and with its module's too if the name is shared."""
        classes = {m: m.core for m in self._members if isinstance(m.core, ClassRecord)}
        names = [record.name for record in classes.values()]
        return {
            member: record.name if names.count(record.name) == 1 else _full_name(record.cls)
            for member, record in classes.items()
        }

    @cached_property
    def _tag_is_reserved(self) -> bool:
        """Whether the key can only be a tag. Then one that names no member is an error, not data."""
        readers = [member.core for member in self._readers_of({})]
        return len(self._tags) > 1 and all(isinstance(r, Record) and TAG not in r.fields for r in readers)

    def _readers_of(self, value: Any) -> list[Form]:
        """The members that might take this value, those that it is an instance of first."""
        kind = type(value)
        if (readers := self._readers.get(kind)) is None:
            readers = [member for member in self._members if isinstance(value, member.native + member.plain)]
            readers.sort(key=lambda m: (kind not in m.native, not isinstance(value, m.native), *_rank(m)))
            self._readers[kind] = readers
        return readers

    def read(self, value: Any, stored: bool) -> Any:
        if type(value) in self.by_reference:
            return value
        readers = self._readers_of(value)
        if len(readers) == 1 and not (type(value) is dict and TAG in value):
            return readers[0].read(value, stored)
        return self._choose(value, stored)[1]

    def _choose(self, value: Any, stored: bool) -> tuple[Form, Any]:
        readers = self._readers_of(value)
        if isinstance(value, Mapping) and readers:
            if member := self._tagged(value):
                return member, member.read({k: v for k, v in value.items() if k != TAG}, stored)
            readers = _closest(readers, value)
        fits, misfits = [], []
        for member in readers:
            try:
                result = member.read(value, stored)
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            if result is value:
                return member, result
            fits.append((member, result))
        if not fits:
            raise self._best_complaint(value, misfits)
        self._refuse_a_tie([member for member, _ in fits])
        return fits[0]

    def _tagged(self, data: Mapping[Any, Any]) -> Form | None:
        if TAG not in data:
            return None
        for member, tag in self._tags.items():
            if tag == data[TAG] and TAG not in _keys(member):
                return member
        if self._tag_is_reserved:
            raise Misfit(*Misfit.expected(" or ".join(map(repr, self._tags.values())), data[TAG]).under(TAG))
        return None

    def _refuse_a_tie(self, fitting: list[Form]) -> None:
        if len(fitting) > 1 and all(member in self._tags for member in fitting[:2]):
            first, second = fitting[:2]
            if _size(first) == _size(second):
                one, other = self._tags[first], self._tags[second]
                raise Misfit.here(f'fits both {one} and {other}; pass an instance, or add "{TAG}": "{one}"')

    def _best_complaint(self, value: Any, misfits: list[Misfit]) -> Misfit:
        """That of the member which came closest, if any got as far as the value's parts."""
        inside = [misfit for misfit in misfits if misfit.problems[0][0] or len(misfits) == 1]
        return min(inside, key=lambda m: len(m.problems)) if inside else Misfit.expected(self.name, value)

    def dump(self, value: Any) -> Any:
        misfits = []
        for member in self._readers_of(value):
            try:
                plain = member.dump(value)
            except Misfit as misfit:
                misfits.append(misfit)
            else:
                return plain if len(self._readers_of(plain)) == 1 else self._marked(member, value, plain)
        raise self._best_complaint(value, misfits)

    def _marked(self, member: Form, value: Any, plain: Any) -> Any:
        """`plain`, in a shape that reads back as `value`."""
        if self._reads_back(member, value, plain):
            return plain
        if member in self._tags and TAG not in plain:
            tagged = {TAG: self._tags[member], **plain}
            if self._reads_back(member, value, tagged):
                return tagged
        raise Misfit.here(
            f"once stored, {describe(value)} could not be told from another member of {self.name}; "
            "keep only one of them, or wrap each in a class"
        )

    def _reads_back(self, member: Form, value: Any, plain: Any) -> bool:
        try:
            chosen, result = self._choose(plain, True)
        except Misfit:
            return False
        return chosen is member or (member not in self._tags and bool(result == value))

    def schema(self, describe: Describe) -> Schema:
        schemas: list[Schema] = []
        for member in self._declared:
            if (schema := describe(member)) not in schemas:
                schemas.append(schema)
        if not self._tag_is_reserved:
            return {"anyOf": schemas}
        tag = {"enum": list(self._tags.values()), "description": "Needed only if several classes fit."}
        return {"anyOf": schemas, "properties": {TAG: tag}}


def _rank(member: Form) -> tuple[bool, str]:
    """Paths come last, since any text is one.

    The written order cannot decide: Python caches `A | B` and `B | A` as one, so it varies by process.
    """
    return any(issubclass(cls, PurePath) for cls in member.native), member.name


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _keys(form: Form) -> Collection[str]:
    return form.core.fields if isinstance(form.core, Record) else ()


def _size(form: Form) -> float:
    return len(form.core.fields) if isinstance(form.core, Record) else float("inf")


def _closest(readers: list[Form], data: Mapping[Any, Any]) -> list[Form]:
    """Of the records, only those whose keys match best, smallest first; then the other readers.

    A worse match is no fallback: with unknown fields ignored, damaged data would pass as a smaller class.
    """
    distances = {m: m.core.distance(data) for m in readers if isinstance(m.core, Record)}
    least = min(distances.values(), default=None)
    return sorted((m for m in readers if distances.get(m, least) == least), key=_size)
