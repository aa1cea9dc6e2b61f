"""`Ok` and `Err`: an outcome as a value.

Both classes have the same methods, so any of them can be called on a `Result` without a check first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Literal, NoReturn, TypeAlias, TypeVar, final

import attrs

from .errors import ProcessingError

T_co = TypeVar("T_co", covariant=True)
E_co = TypeVar("E_co", covariant=True)
U = TypeVar("U")


@final
@attrs.frozen
class Ok(Generic[T_co]):
    """A success and its value."""

    value: T_co

    def is_ok(self) -> Literal[True]:
        return True

    def is_err(self) -> Literal[False]:
        return False

    def map(self, function: Callable[[T_co], U], /) -> Ok[U]:
        """Change the value of a success."""
        return Ok(function(self.value))

    def flat_map(self, function: Callable[[T_co], U], /) -> U:
        """Go on from a success with a step that returns a Result of its own."""
        return function(self.value)

    def map_error(self, function: Callable[..., object], /) -> Ok[T_co]:
        return self

    def catch_error(self, function: Callable[..., object], /) -> Ok[T_co]:
        return self

    def unwrap(self) -> T_co:
        return self.value

    def unwrap_or(self, default: object, /) -> T_co:
        return self.value

    def unwrap_or_else(self, function: Callable[..., object], /) -> T_co:
        return self.value

    def fold(self, ok: Callable[[T_co], U], err: Callable[..., object]) -> U:
        """Call `ok` with the value or `err` with the error."""
        return ok(self.value)

    match = fold


@final
@attrs.frozen
class Err(Generic[E_co]):
    """A failure and its reason, which can be any value."""

    error: E_co

    def is_ok(self) -> Literal[False]:
        return False

    def is_err(self) -> Literal[True]:
        return True

    def map(self, function: Callable[..., object], /) -> Err[E_co]:
        return self

    def flat_map(self, function: Callable[..., object], /) -> Err[E_co]:
        return self

    def map_error(self, function: Callable[[E_co], U], /) -> Err[U]:
        """Change the error of a failure."""
        return Err(function(self.error))

    def catch_error(self, function: Callable[[E_co], U], /) -> U:
        """Recover from a failure with a step that returns a Result of its own."""
        return function(self.error)

    def unwrap(self) -> NoReturn:
        """Raise the error, inside a `ProcessingError` if it is not an exception."""
        if isinstance(self.error, BaseException):
            raise self.error
        raise ProcessingError(str(self.error), self.error)

    def unwrap_or(self, default: U, /) -> U:
        return default

    def unwrap_or_else(self, function: Callable[[E_co], U], /) -> U:
        return function(self.error)

    def fold(self, ok: Callable[..., object], err: Callable[[E_co], U]) -> U:
        """Call `ok` with the value or `err` with the error."""
        return err(self.error)

    match = fold


Result: TypeAlias = Ok[T_co] | Err[E_co]
