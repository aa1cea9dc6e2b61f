"""Helpers for `Ok` and `Err`: guards, function forms of their methods, and tagged errors."""

from __future__ import annotations

import reprlib
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, overload

from ._model.result import Err, Ok, Result

if TYPE_CHECKING:
    from typing_extensions import TypeIs

__all__ = [
    "Err",
    "Ok",
    "Result",
    "ResultAggregateError",
    "ResultError",
    "TaggedError",
    "assert_result_error",
    "catch_error",
    "collect",
    "err",
    "flat_map",
    "fold",
    "is_err",
    "is_ok",
    "is_result_error",
    "map",
    "map_error",
    "match",
    "ok",
    "try_catch",
    "try_catch_async",
    "unwrap",
    "unwrap_or",
    "unwrap_or_else",
]

T = TypeVar("T")
U = TypeVar("U")
E = TypeVar("E")
F = TypeVar("F")


class ResultError(Protocol):
    """An exception that names its kind in `tag`."""

    @property
    def tag(self) -> str: ...


class TaggedError(Exception):
    """A base for errors that are told apart by `tag`, which is the class's name unless the class sets it."""

    tag: ClassVar[str] = "TaggedError"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "tag" not in vars(cls):
            cls.tag = cls.__name__


class ResultAggregateError(TaggedError, Generic[E]):
    """Several errors as one. Unlike an `ExceptionGroup` it holds any values."""

    def __init__(self, errors: Iterable[E]) -> None:
        self.errors = list(errors)
        super().__init__(self.errors)

    def __str__(self) -> str:
        return "; ".join(str(error) for error in self.errors)


def is_result_error(value: object) -> TypeIs[ResultError]:
    """True for an exception with a string `tag`."""
    return isinstance(value, Exception) and isinstance(getattr(value, "tag", None), str)


def assert_result_error(value: object) -> ResultError:
    """Return an exception with a string `tag`, and raise `TypeError` for anything else."""
    if not is_result_error(value):
        raise TypeError(f"{reprlib.repr(value)} is not an exception with a tag; derive it from TaggedError")
    return value


@overload
def ok() -> Ok[None]: ...
@overload
def ok(value: T) -> Ok[T]: ...
def ok(value: object = None) -> Ok[object]:
    return Ok(value)


def err(error: E) -> Err[E]:
    return Err(error)


def is_ok(result: Result[T, E]) -> TypeIs[Ok[T]]:
    return isinstance(result, Ok)


def is_err(result: Result[T, E]) -> TypeIs[Err[E]]:
    return isinstance(result, Err)


def map(result: Result[T, E], function: Callable[[T], U]) -> Result[U, E]:
    return result.map(function)


def flat_map(result: Result[T, E], function: Callable[[T], Result[U, F]]) -> Result[U, E | F]:
    return result.flat_map(function)


def map_error(result: Result[T, E], function: Callable[[E], F]) -> Result[T, F]:
    return result.map_error(function)


def catch_error(result: Result[T, E], function: Callable[[E], Result[U, F]]) -> Result[T | U, F]:
    return result.catch_error(function)


def unwrap(result: Result[T, object]) -> T:
    return result.unwrap()


def unwrap_or(result: Result[T, object], default: U) -> T | U:
    return result.unwrap_or(default)


def unwrap_or_else(result: Result[T, E], function: Callable[[E], U]) -> T | U:
    return result.unwrap_or_else(function)


def fold(result: Result[T, E], ok: Callable[[T], U], err: Callable[[E], F]) -> U | F:
    """Call `ok` with the value or `err` with the error."""
    return result.fold(ok, err)


match = fold


def collect(results: Iterable[Result[T, E]]) -> Result[list[T], ResultAggregateError[E]]:
    """Every value if all succeeded, or else every error."""
    values: list[T] = []
    errors: list[E] = []
    for result in results:
        result.fold(values.append, errors.append)
    return Err(ResultAggregateError(errors)) if errors else Ok(values)


@overload
def try_catch(function: Callable[[], T]) -> Result[T, Exception]: ...
@overload
def try_catch(function: Callable[[], T], on_error: Callable[[Exception], E]) -> Result[T, E]: ...
def try_catch(
    function: Callable[[], T], on_error: Callable[[Exception], object] | None = None
) -> Result[T, object]:
    """Call `function`. An `Exception` becomes an `Err`, by way of `on_error` if that is given."""
    try:
        return Ok(function())
    except Exception as error:
        return Err(on_error(error) if on_error else error)


@overload
async def try_catch_async(function: Callable[[], Awaitable[T]]) -> Result[T, Exception]: ...
@overload
async def try_catch_async(
    function: Callable[[], Awaitable[T]], on_error: Callable[[Exception], E]
) -> Result[T, E]: ...
async def try_catch_async(
    function: Callable[[], Awaitable[T]], on_error: Callable[[Exception], object] | None = None
) -> Result[T, object]:
    """`try_catch` for an async function. Cancellation passes through."""
    try:
        return Ok(await function())
    except Exception as error:
        return Err(on_error(error) if on_error else error)
