"""Types with named fields: attrs classes, dataclasses, named tuples and TypedDicts."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import attrs

from ..problems import MAX_PROBLEMS, Misfit, Problem, TooDeep, storable
from .base import Describe, Form, Schema
from .containers import dump_pair, read_pair
from .scalars import Choice

_MISSING = "required field is missing"
_ABSENT = object()
# cattrs takes the hooks as keyword arguments, where a field named `converter` would clash with its own.
_PREFIX = "field_"


@attrs.frozen
class Field:
    key: str
    attribute: str
    form: Form
    required: bool
    in_init: bool = True


class Record(Form):
    plain: tuple[type, ...] = (Mapping,)

    def __init__(self, name: str, cls: type, fields: list[Field]) -> None:
        self.name = name
        self.cls = cls
        self.fields = {field.key: field for field in fields}
        self._known = frozenset(self.fields)

    def distance(self, data: Mapping[Any, Any]) -> tuple[int, int]:
        """How unlike this record the data looks: Literal fields that differ, then unknown keys."""
        wrong = sum(key in data and not _fits(form, data[key]) for key, form in self._literals)
        return wrong, len(data.keys() - self._known)

    @cached_property
    def _literals(self) -> list[tuple[str, Form]]:
        return [
            (key, field.form) for key, field in self.fields.items() if isinstance(field.form.core, Choice)
        ]

    def _unknown_fields(self, data: Mapping[Any, Any]) -> Iterator[Problem]:
        unused = [key for key in self.fields if key not in data]
        for key in islice((key for key in data if key not in self._known), MAX_PROBLEMS):
            nearest = difflib.get_close_matches(key[:100], unused, 1) if isinstance(key, str) else []
            yield (key,), "unknown field" + (f"; did you mean {nearest[0]!r}?" if nearest else "")

    def schema(self, describe: Describe) -> Schema:
        """Other properties are left open, as they are at the worker."""
        required = [key for key, field in self.fields.items() if field.required]
        return {
            "type": "object",
            "properties": {key: describe(field.form) for key, field in self.fields.items()},
            **({"required": required} if required else {}),
        }


def _fits(form: Form, value: Any) -> bool:
    try:
        form.read(value, False)
    except Misfit:
        return False
    return True


class TypedDictRecord(Record):
    native = (dict,)

    def read(self, value: Any, stored: bool) -> Any:
        converted = self._convert(value, read_pair, stored)
        if isinstance(value, dict) and len(converted) == len(value):
            for key, item in converted.items():
                if item is not value[key]:
                    return converted
            return value
        return converted

    def dump(self, value: Any) -> Any:
        return self._convert(value, dump_pair, None)

    def _convert(self, data: Any, convert: Callable[[Any, Any], Any], stored: bool | None) -> dict[str, Any]:
        if type(data) is not dict and not isinstance(data, Mapping):
            raise Misfit.expected(self.name, data)
        problems = [] if stored or self._known.issuperset(data) else list(self._unknown_fields(data))
        converted = {}
        for key, field in self.fields.items():
            if key in data:
                item, form = data[key], field.form
                try:
                    converted[key] = item if type(item) in form.verbatim else convert((form, item), stored)
                except Misfit as misfit:
                    problems += misfit.under(key)
            elif field.required:
                problems.append(((key,), _MISSING))
        if problems:
            raise Misfit(*problems)
        return converted


class ClassRecord(Record):
    """cattrs builds the instance, with each field's form as that field's hook."""

    def __init__(self, name: str, cls: type, fields: list[Field]) -> None:
        super().__init__(name, cls, fields)
        self.native = (cls,)
        self.by_reference = frozenset({cls})
        # Made at first need: a program that passes only instances never imports cattrs.
        self._structurers: dict[bool, Callable[[Any], Any]] = {}

    def read(self, value: Any, stored: bool) -> Any:
        if type(value) is not dict:
            if isinstance(value, self.cls):
                return value
            if not isinstance(value, Mapping):
                raise Misfit.expected(f"{self.name} or a dict of its fields", value)
            value = dict(value)
        structure = self._structurers.get(stored) or self._make_structurer(stored)
        problems = [] if stored or self._known.issuperset(value) else list(self._unknown_fields(value))
        try:
            instance = structure(value)
        except ExceptionGroup as group:
            problems += [problem for error in group.exceptions for problem in self._explain(error, value)]
        if problems:
            raise Misfit(*problems)
        return instance

    def _make_structurer(self, stored: bool) -> Callable[[Any], Any]:
        from cattrs import BaseConverter
        from cattrs.gen import make_dict_structure_fn_from_attrs, override

        def hook(field: Field) -> Any:
            read = field.form.read
            return override(rename=field.key, struct_hook=lambda value, _: read(value, stored))

        fields = {_PREFIX + key: field for key, field in self.fields.items()}
        # cattrs leaves an absent field to the class's own default, so any default marks it optional.
        signature = {
            name: attrs.field(default=attrs.NOTHING if field.required else None, kw_only=True)
            for name, field in fields.items()
        }
        attributes = attrs.fields(attrs.make_class("Signature", signature))
        self._structurers[stored] = structure = make_dict_structure_fn_from_attrs(
            [attribute.evolve(alias=fields[attribute.name].key) for attribute in attributes],
            self._constructor(),
            BaseConverter(),
            _cattrs_forbid_extra_keys=False,
            _cattrs_detailed_validation=True,
            _cattrs_use_linecache=False,
            **{name: hook(field) for name, field in fields.items()},
        )
        return structure

    def _constructor(self) -> Any:
        late = {key: field.attribute for key, field in self.fields.items() if not field.in_init}

        def construct(**given: Any) -> Any:
            instance = self.cls(**{key: value for key, value in given.items() if key not in late})
            for key in late.keys() & given.keys():
                object.__setattr__(instance, late[key], given[key])
            return instance

        # Given a generic class, cattrs would ask for the type arguments that the hooks already know.
        return construct if late or hasattr(self.cls, "__parameters__") else self.cls

    def _explain(self, error: Exception, data: dict[Any, Any]) -> list[Problem]:
        from cattrs import AttributeValidationNote

        if isinstance(error, RecursionError):
            raise TooDeep from None
        notes = getattr(error, "__notes__", ())
        path = tuple(n.name.removeprefix(_PREFIX) for n in notes if isinstance(n, AttributeValidationNote))
        if path and isinstance(error, Misfit):
            return error.under(path[0])
        if path and path[0] not in data:
            return [(path, _MISSING)]
        # The class's own validator refused. attrs' validators put their message first among other arguments.
        reason = error.args[0] if error.args and isinstance(error.args[0], str) else str(error)
        return [(path, storable(reason or type(error).__name__, 500))]

    def dump(self, value: Any) -> Any:
        if type(value) is not self.cls:
            if isinstance(value, self.cls):
                kind = type(value).__name__
                raise Misfit.here(f"{kind} would come back as {self.name}; name {kind} in the annotation")
            raise Misfit.expected(self.name, value)
        dumped = {}
        problems: list[Problem] = []
        for key, field in self.fields.items():
            if (item := getattr(value, field.attribute, _ABSENT)) is not _ABSENT:
                try:
                    dumped[key] = item if type(item) in field.form.verbatim else field.form.dump(item)
                except Misfit as misfit:
                    problems += misfit.under(key)
            elif field.required:
                problems.append(((key,), "the instance does not keep this field, so it cannot be stored"))
        if problems:
            raise Misfit(*problems)
        return dumped


class NamedTupleRecord(ClassRecord):
    """Stored by field name, and also read from a list in field order."""

    plain = (Mapping, list, tuple)

    def read(self, value: Any, stored: bool) -> Any:
        if type(value) in (list, tuple):
            if len(value) > len(self.fields):
                raise Misfit.here(f"expected {len(self.fields)} items, got {len(value)}")
            value = dict(zip(self.fields, value, strict=False))
        return super().read(value, stored)
