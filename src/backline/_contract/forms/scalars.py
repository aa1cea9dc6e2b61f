"""Types that JSON holds as one null, boolean, number or string."""

from __future__ import annotations

import base64
import enum
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from math import isfinite
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID

from ..problems import Misfit, short_repr
from ..serde import builtin_scalar
from .base import Describe, Form, Schema

_JSON_SCALARS = (str, int, float, bool, type(None))
_CHOICES_SHOWN = 10


class Primitive(Form):
    def __init__(self, cls: type, json_type: str) -> None:
        self.name = "None" if cls is type(None) else cls.__name__
        self.native = (cls,)
        self.by_reference = frozenset({cls})
        self.verbatim = self.by_reference - {float}
        self._cls = cls
        self._json_type = json_type

    def read(self, value: Any, stored: bool) -> Any:
        if type(value) is self._cls or (isinstance(value, self._cls) and not isinstance(value, bool)):
            return value
        raise Misfit.expected(self.name, value)

    def dump(self, value: Any) -> Any:
        return value if type(value) is self._cls else builtin_scalar(self.read(value, False))

    def schema(self, describe: Describe) -> Schema:
        return {"type": self._json_type}


class Float(Primitive):
    plain = (int,)

    def read(self, value: Any, stored: bool) -> Any:
        if isinstance(value, float):
            return value
        if not isinstance(value, int) or isinstance(value, bool):
            raise Misfit.expected("float", value)
        if value.bit_length() > 1023 or float(value) != value:
            raise Misfit.here(f"a float cannot hold {short_repr(value)} exactly")
        return float(value)

    def dump(self, value: Any) -> Any:
        number = float(self.read(value, False))
        if not isfinite(number):
            raise Misfit.here(f"JSON has no {number}; use None or text")
        return number


class Text(Form):
    """A class whose plain form is a string."""

    plain = (str,)

    def __init__(
        self, cls: type, spelling: str, parse: Callable[[str], Any], show: Callable[[Any], str], **schema: str
    ) -> None:
        self.name = cls.__name__
        self.native = (cls,)
        self.by_reference = frozenset({cls})
        self._spelling, self._parse, self._show, self._schema = spelling, parse, show, schema

    def _holds(self, value: object) -> bool:
        # A datetime is a date to Python, but would lose its time.
        return isinstance(value, self.native) and not (isinstance(value, datetime) and date in self.native)

    def read(self, value: Any, stored: bool) -> Any:
        if self._holds(value):
            return value
        if isinstance(value, str):
            try:
                return self._parse(value)
            except (ValueError, ArithmeticError):
                pass
        raise Misfit.expected(f"{self.name} or {self._spelling}", value)

    def dump(self, value: Any) -> Any:
        if not self._holds(value):
            raise Misfit.expected(self.name, value)
        return self._show(value)

    def schema(self, describe: Describe) -> Schema:
        return {"type": "string", **self._schema}


class Choice(Form):
    """A Literal or an enum: one of a fixed set of values, each with a plain spelling."""

    def __init__(self, name: str, choices: Iterable[Any]) -> None:
        self.name = name
        spelt = [(choice, _spelling(choice)) for choice in choices]
        # Keys include the type, because 1, 1.0 and True are equal.
        self._dumped = {(type(choice), choice): plain for choice, plain in spelt}
        self._read = {(type(plain), plain): choice for choice, plain in spelt}
        self._read.update({key: key[1] for key in self._dumped})
        self.native = tuple({kind for kind, _ in self._dumped})
        self.plain = tuple({kind for kind, _ in self._read})

    def read(self, value: Any, stored: bool) -> Any:
        try:
            return self._read[type(value), value]
        except (KeyError, TypeError):
            shown = [short_repr(plain) for plain in self._dumped.values()]
            shown[_CHOICES_SHOWN:] = ["..."] if shown[_CHOICES_SHOWN:] else []
            raise Misfit.expected(f"one of {', '.join(shown)}", value) from None

    def dump(self, value: Any) -> Any:
        try:
            plain = self._dumped[type(value), value]
        except (KeyError, TypeError):
            raise Misfit.expected(self.name, value) from None
        if self._read[type(plain), plain] != value:
            raise Misfit.here(f"{short_repr(value)} would come back as {short_repr(plain)}")
        return plain

    def schema(self, describe: Describe) -> Schema:
        return {"enum": list({(type(plain), plain): plain for plain in self._dumped.values()}.values())}


class Enumeration(Choice):
    def __init__(self, cls: type[enum.Enum]) -> None:
        super().__init__(cls.__name__, cls)
        self.by_reference = frozenset({cls})


def _spelling(choice: Any) -> Any:
    if isinstance(choice, enum.Enum):
        by_value = all(_is_json_scalar(member.value) for member in type(choice))
        return choice.value if by_value else choice.name
    return _to_base64(choice) if isinstance(choice, bytes) else choice


def _is_json_scalar(value: Any) -> bool:
    return type(value) in _JSON_SCALARS and (type(value) is not float or isfinite(value))


class Flags(Form):
    """An `enum.Flag`, whose members combine, as its integer."""

    plain = (int,)

    def __init__(self, cls: type[enum.Flag]) -> None:
        self.name = cls.__name__
        self.native = (cls,)
        self._cls = cls

    def read(self, value: Any, stored: bool) -> Any:
        if type(value) in (int, self._cls):
            try:
                return self._cls(value)
            except ValueError:
                pass
        raise Misfit.expected(f"a combination of {self.name} flags", value)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, self._cls):
            raise Misfit.expected(self.name, value)
        return value.value

    def schema(self, describe: Describe) -> Schema:
        return {"type": "integer"}


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _binary(cls: type) -> Text:
    def parse(text: str) -> Any:
        return cls(base64.b64decode(text, validate=True))

    return Text(cls, "base64 text", parse, _to_base64, contentEncoding="base64")


def _from_duration(text: str) -> timedelta:
    import msgspec

    return msgspec.convert(text, timedelta)


def _to_duration(length: timedelta) -> str:
    import msgspec

    return str(msgspec.to_builtins(timedelta(length.days, length.seconds, length.microseconds)))


def _from_date_and_time(text: str) -> datetime:
    if len(text) <= len("2000-01-01"):
        raise ValueError("midnight would be a guess")
    return datetime.fromisoformat(text)


def _iso(cls: Any, json_format: str) -> Text:
    return Text(cls, "ISO 8601 text", cls.fromisoformat, cls.isoformat, format=json_format)


_FORMS = [
    Primitive(type(None), "null"),
    Primitive(bool, "boolean"),
    Primitive(int, "integer"),
    Primitive(str, "string"),
    Float(float, "number"),
    _binary(bytes),
    _binary(bytearray),
    Text(datetime, "ISO 8601 text with a time", _from_date_and_time, datetime.isoformat, format="date-time"),
    _iso(date, "date"),
    _iso(time, "time"),
    Text(timedelta, "an ISO 8601 duration such as 'PT90S'", _from_duration, _to_duration, format="duration"),
    Text(UUID, "its hexadecimal text", UUID, str, format="uuid"),
    Text(Decimal, "a number as text", Decimal, str, format="decimal"),
    *(Text(cls, "text", cls, str) for cls in (Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath)),
]
SCALARS: dict[type, Form] = {form.native[0]: form for form in _FORMS}
