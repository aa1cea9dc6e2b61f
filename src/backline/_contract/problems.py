"""What is wrong with a value and where, gathered on the way out of a walk over it."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from .._model.errors import ValidationError

MAX_DEPTH = 100
MAX_PROBLEMS = 100
_NAMED_IN_MESSAGE = 3
_MAX_TEXT = 200

Problem = tuple[tuple[object, ...], str]


class Misfit(Exception):
    """The value does not fit. Paths are relative to it, so a value that fits pays nothing for them."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = problems[:MAX_PROBLEMS]

    @classmethod
    def here(cls, message: str) -> Misfit:
        return cls(((), message))

    @classmethod
    def expected(cls, wanted: str, value: object) -> Misfit:
        return cls.here(f"expected {wanted}, got {describe(value)}")

    def under(self, step: object) -> list[Problem]:
        return [((step, *path), message) for path, message in self.problems]

    def as_error(self, heading: str) -> ValidationError:
        errors = [{"path": ".".join(map(_step, path)), "message": text} for path, text in self.problems]
        named = [": ".join(filter(None, error.values())) for error in errors[:_NAMED_IN_MESSAGE]]
        if rest := len(errors) - len(named):
            named.append(f"and {'at least ' if len(errors) == MAX_PROBLEMS else ''}{rest} more")
        return ValidationError(f"{heading}: {'; '.join(named)}", {"errors": errors})


class TooDeep(BaseException):
    """Ends the whole walk: to go on past a cycle, gathering other problems, could take for ever.

    It is not an Exception because cattrs would catch that and try the next field.
    """

    @staticmethod
    def misfit() -> Misfit:
        return Misfit.here(f"nested more than {MAX_DEPTH} levels deep, or contains itself")


def convert_each(pairs: Iterable[tuple[Any, Any]], convert: Callable[[Any, Any], Any], how: Any) -> list[Any]:
    """`convert(item, how)` for each (step, item), or a Misfit with the problems of all of them."""
    converted = []
    problems: list[Problem] = []
    for step, item in pairs:
        try:
            converted.append(convert(item, how))
        except Misfit as misfit:
            problems += misfit.under(step)
            if len(problems) >= MAX_PROBLEMS:
                break
    if problems:
        raise Misfit(*problems)
    return converted


def describe(value: object) -> str:
    """The value's type, and the value itself if it is a scalar."""
    if value is None:
        return "None"
    kind = type(value).__name__
    return f"{kind} {short_repr(value)}" if isinstance(value, str | int | float) else kind


def short_repr(value: object, limit: int = 60) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = limit
    try:
        return storable(shortener.repr(value))
    except Exception:
        return f"<{type(value).__name__}>"


def storable(text: str, limit: int = 10_000) -> str:
    """The text, cut to a length and without the lone surrogates that UTF-8 cannot hold."""
    cut = text if len(text) <= limit else text[:limit] + "..."
    return cut.encode(errors="backslashreplace").decode()


def _step(step: object) -> str:
    return storable(step, _MAX_TEXT) if isinstance(step, str) and step.isprintable() else short_repr(step)
