"""Checking data against a type, and turning it into plain data and back."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .problems import Misfit, TooDeep

if TYPE_CHECKING:
    from .forms.base import Form

T = TypeVar("T")

_REFUSALS = (Misfit, TooDeep, RecursionError)


class Shape:
    """One type's checks and conversions. Each method raises ValidationError for what does not fit."""

    __slots__ = ("_by_reference", "form")

    def __init__(self, form: Form) -> None:
        self.form = form
        self._by_reference = form.by_reference

    def check(self, value: Any) -> Any:
        """An instance as it is, or plain data as an instance. Unknown fields are errors."""
        if type(value) in self._by_reference:
            return value
        try:
            return self.form.read(value, False)
        except _REFUSALS as refusal:
            raise _error(refusal, f"not a valid {self.form.name}") from None

    def dump(self, value: Any) -> Any:
        """An instance or plain data, checked in depth, as plain data. Parts typed `Any` are the serde's."""
        if type(value) in self.form.verbatim:
            return value
        value = self.check(value)
        try:
            return self.form.dump(value)
        except _REFUSALS as refusal:
            raise _error(refusal, f"cannot be stored as {self.form.name}") from None

    def load(self, plain: Any) -> Any:
        """Stored data as an instance. Unknown fields are ignored, since newer code may have written it."""
        try:
            return self.form.read(plain, True)
        except _REFUSALS as refusal:
            raise _error(refusal, f"not a valid {self.form.name}") from None


def _error(refusal: BaseException, heading: str) -> Exception:
    return (refusal if isinstance(refusal, Misfit) else TooDeep.misfit()).as_error(heading)


def shape_of(annotation: Any) -> Shape | None:
    """The shape of a type, or None if anything fits it."""
    if annotation is Any:
        return None
    try:
        hash(annotation)
    except TypeError:
        return _build_shape(annotation)
    return _cached_shape(annotation)


def _build_shape(annotation: Any) -> Shape | None:
    from .forms.base import ANYTHING
    from .forms.build import form_of

    form = form_of(annotation)
    return None if form is ANYTHING else Shape(form)


_cached_shape = lru_cache(maxsize=1024, typed=True)(_build_shape)


@overload
def validate(annotation: type[T], data: object, /) -> T: ...
@overload
def validate(annotation: object, data: object, /) -> Any: ...
def validate(annotation: object, data: object, /) -> Any:
    """Return `data` as the type `annotation`, checked as `add` checks it, or raise ValidationError."""
    shape = shape_of(annotation)
    return data if shape is None else shape.check(data)
